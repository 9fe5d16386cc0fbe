"""From names and changed settings to a job: everything that one run needs, in a form that a worker takes."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from urllib.parse import quote

from avalanche.benchmarks import CLScenario
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from adahat_avalanche._internal.experiments import own_code, sources
from adahat_avalanche._internal.experiments.backbones import on_backbone
from adahat_avalanche._internal.experiments.baselines import REGULARISATION
from adahat_avalanche._internal.experiments.benchmarks import (
    Benchmark,
    first_tasks,
    hold_out,
    with_fewer_examples,
)
from adahat_avalanche._internal.experiments.catalog import (
    BASELINES,
    BENCHMARKS,
    LOGS,
    METHODS,
    REFERENCES,
    is_folder,
    unknown_benchmark,
    unknown_method,
)
from adahat_avalanche._internal.experiments.image_folder import folder_benchmark
from adahat_avalanche._internal.experiments.running.scenarios import with_one_head, without_task_labels
from adahat_avalanche._internal.experiments.running.training import StrategyBuilder, strategy_keywords
from adahat_avalanche._internal.experiments.settings import DEFAULTS, Settings, changed, describe
from adahat_avalanche._internal.gated_strategy import GatedStrategy
from adahat_avalanche._internal.randomness import reseed
from adahat_avalanche._internal.validation import BOOLEAN, one_of

Network = Callable[[], nn.Module]

_REQUIRED = inspect.Parameter.empty
_NOT_OWN_SETTINGS = {*inspect.signature(SupervisedTemplate.__init__).parameters, *DEFAULTS}
_NOT_OWN_SETTINGS |= {"method", "rule", "infer_tasks"}


@dataclass(frozen=True)
class Job:
    """A run that is yet to be made. `build` makes its strategy, and is None for a reference.

    `diagnose` and `logs` are no settings, because they do not change what is learned. `checksums` are of the
    user's files that do.
    """

    benchmark: Benchmark
    build: StrategyBuilder | None
    settings: Settings
    defaults: Settings
    diagnose: bool = False
    logs: tuple[str, ...] = ()
    checksums: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, benchmark: Benchmark, method: str, build: StrategyBuilder | None) -> Job:
        """The job with every setting at its default for this benchmark and method."""
        defaults = {"benchmark": benchmark.name, "method": method, **DEFAULTS}
        defaults |= {"network": benchmark.network} if isinstance(benchmark.network, str) else {}
        defaults |= REGULARISATION if method in BASELINES else {}
        defaults |= _own_settings(build) if build else {}
        defaults = changed(defaults, {**benchmark.settings, **benchmark.tuned.get(method, {})})
        return cls(benchmark, build, defaults, defaults)

    def changed(self, changes: Mapping[str, Any]) -> Job:
        settings = changed(self.settings, changes)
        for name, value in settings.items():
            if value is _REQUIRED:
                raise ValueError(f"{settings['method']} has no default for {name}. Give it as a setting.")
        # Your own network is imported here, since a worker may lack its file.
        network = _find_network(settings["network"] or self.benchmark.network)
        benchmark = replace(self.benchmark, network=network)
        if self.build:
            _check_keywords(self.build, settings)
        return replace(
            self, settings=settings, benchmark=benchmark, checksums=_checksums(benchmark, self.build)
        )

    def diagnosed(self, diagnose: bool) -> Job:
        return replace(self, diagnose=BOOLEAN.check("diagnose", diagnose))

    def logged(self, logs: str | Sequence[str]) -> Job:
        kinds = [one_of(*LOGS).check("log", kind) for kind in ([logs] if isinstance(logs, str) else logs)]
        return replace(self, logs=tuple(dict.fromkeys(kinds)))

    @property
    def folder(self) -> Path:
        """Its place in a sweep, named for what is not at its default: `adahat,alpha=1e-07/seed-0`."""
        special = {name: value for name, value in self.settings.items() if value != self.defaults[name]}
        special.pop("seed", None)
        variant = ",".join([self.settings["method"], *describe(special), *["diagnosed"] * self.diagnose])
        return Path(quote(variant, safe=",=+ "), f"seed-{self.settings['seed']}")

    def tasks_and_network(self) -> tuple[CLScenario, Network]:
        """The Avalanche benchmark under these settings, and what builds its network. It reseeds."""
        settings = self.settings
        reseed(settings["seed"])  # For a scenario that draws from the global generators.
        tasks = self.benchmark.scenario(settings["tasks"], settings["seed"])
        if settings["validation"]:
            tasks = hold_out(tasks, settings["validation"])
        if settings["per_class"]:
            tasks = with_fewer_examples(tasks, settings["per_class"])
        tasks, network = self._with_network(tasks)
        if settings["scenario"] == "task":
            return tasks, network
        tasks = without_task_labels(tasks, settings["scenario"])
        return tasks, partial(with_one_head, network, first_tasks(tasks, settings["tasks"])[0])

    def _with_network(self, tasks: CLScenario) -> tuple[CLScenario, Network]:
        network, image_size = self.benchmark.network, self.settings["image_size"]
        if isinstance(network, str):
            return on_backbone(network, tasks, self.benchmark.normalisation, image_size)
        if image_size not in (None, self.defaults["image_size"]):
            raise ValueError("image_size is for a pretrained network. Name one as the setting network.")
        return tasks, network

    def build_strategy(self, **arguments: Any) -> SupervisedTemplate:
        assert self.build is not None
        own = _own_settings(self.build)
        changes = {name: self.settings[name] for name in own if self.settings[name] != own[name]}
        if isinstance(self.build, type) and issubclass(self.build, GatedStrategy):
            changes["infer_tasks"] = self.settings["scenario"] != "task"
        strategy = self.build(**arguments, **changes)
        if not hasattr(strategy, "plugins"):
            raise ValueError(
                f"{self.settings['method']} returned {type(strategy).__name__}. Return an Avalanche strategy."
            )
        return strategy


def find_benchmark(
    benchmark: str | os.PathLike[str] | Benchmark, data: str | os.PathLike[str] | None = None
) -> Benchmark:
    """By a built-in name, as `module:name`, or from a folder of images, in that order."""
    if data is not None:
        return find_benchmark(benchmark).reading(data)
    found: Any = benchmark
    if isinstance(benchmark, str) and benchmark in BENCHMARKS:
        found = resolve_name(BENCHMARKS[benchmark])
    elif isinstance(benchmark, str) and own_code.is_import_path(benchmark):
        found = own_code.load(benchmark)
    elif isinstance(benchmark, str | os.PathLike):
        if not is_folder(benchmark):
            raise ValueError(unknown_benchmark(benchmark))
        found = folder_benchmark(Path(benchmark).expanduser())
    if not isinstance(found, Benchmark):
        raise (TypeError if found is benchmark else ValueError)(
            f"benchmark must be a name or a Benchmark, not {type(found).__name__}. Wrap an Avalanche "
            "benchmark: Benchmark(name, scenario=lambda tasks, seed: ..., network=lambda: ...)."
        )
    return found


def find_method(method: str | StrategyBuilder, name: str | None = None) -> tuple[str, StrategyBuilder]:
    """A method's name and the function that builds its strategy."""
    if isinstance(method, str) and own_code.is_import_path(method):
        return find_method(_own_function(method, "builds a strategy"), name or own_code.short_name(method))
    if isinstance(method, str):
        if method not in METHODS:
            raise ValueError(unknown_method(method))
        if name not in (None, method):
            raise ValueError(
                f"The built-in method {method} cannot be renamed to {name}. Use {method!r} as its key."
            )
        return method, resolve_name(METHODS[method])
    name = name or getattr(method, "__name__", "")
    if not name or name == "<lambda>" or name in (*METHODS, *REFERENCES):
        raise ValueError(
            f"Results are stored under a method's name, and {name!r} is missing or is a built-in one. Define "
            "a function with a name of its own, or give compare a dictionary: methods={'mine': ...}."
        )
    return name, method


def _check_keywords(build: StrategyBuilder, settings: Settings) -> None:
    """Leaving one out would not do: the method would silently train under other settings than its rivals."""
    parameters = inspect.signature(build).parameters.values()
    given = list(strategy_keywords(settings))
    missing = [name for name in given if name not in _defaults(build)]
    if missing and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise ValueError(
            f"{settings['method']} does not take {', '.join(missing)}. End its parameters with **arguments, "
            "and pass those on to the strategy."
        )


def _checksums(benchmark: Benchmark, build: StrategyBuilder | None) -> dict[str, str]:
    functions = [getattr(part, "func", part) for part in (build, benchmark.scenario, benchmark.network)]
    modules = [getattr(function, "__module__", None) or "" for function in functions]
    # The user may have put a method or a benchmark together from a library's functions alone.
    modules += own_code.modules_holding(
        lambda value: (
            (isinstance(value, partial) and (value is build or value is benchmark.network))
            or (isinstance(value, Benchmark) and value.name == benchmark.name)
        )
    )
    model = sources.model_checksums(benchmark.network) if isinstance(benchmark.network, str) else {}
    return sources.code_checksums(modules) | model


def _find_network(network: Network | str) -> Network | str:
    if not (isinstance(network, str) and own_code.is_import_path(network)):
        return network
    build = _own_function(network, "returns a fresh network")
    if required := [name for name, default in _defaults(build).items() if default is _REQUIRED]:
        raise ValueError(
            f"{network} needs {', '.join(required)}, and a network is built without arguments. Give "
            "defaults, or name a function that passes them."
        )
    return build


def _own_function(import_path: str, job: str) -> Callable[..., Any]:
    function = own_code.load(import_path)
    if not callable(function) or isinstance(function, nn.Module):
        raise ValueError(
            f"{import_path} is of type {type(function).__name__}. Name a function or class that {job}."
        )
    return function


def _own_settings(build: StrategyBuilder) -> Settings:
    """The arguments that `build` has beyond `Naive`'s, if their defaults can be stored or they have none."""
    declared: Settings = {}
    unwrapped = build.func if isinstance(build, partial) else build
    for base in reversed(getattr(unwrapped, "__mro__", ())):  # A class may pass **kwargs on to its bases.
        if SupervisedTemplate in base.__mro__:
            inherited = _defaults(base.__init__)
            declared |= {name: value for name, value in inherited.items() if value is not _REQUIRED}
    declared |= _defaults(build)
    if declared.get("pretrained", False) is None:  # As a setting it is a switch, and off leaves the default.
        declared["pretrained"] = False
    return {
        name: value
        for name, value in declared.items()
        if name not in _NOT_OWN_SETTINGS
        and (value is _REQUIRED or isinstance(value, int | float | str | None))
    }


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}
