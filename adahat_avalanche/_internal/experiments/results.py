"""The stored form of a run: `result.json`, plain data that can be read without torch."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from adahat_avalanche._internal.diagnostics.records import Diagnostics
from adahat_avalanche._internal.experiments.catalog import METHODS, REFERENCES
from adahat_avalanche._internal.experiments.settings import PROTOCOL, Settings, describe
from adahat_avalanche._internal.files import atomic_write
from adahat_avalanche._internal.scores import average_accuracy
from adahat_avalanche._internal.validation import FRACTIONS

FORMAT_VERSION = 1
FILE_NAME = "result.json"

# Fields that releases up to 0.4 lack. They are stored only if they hold something.
_OPTIONAL = ("model_bytes", "training_seconds", "epochs")


@dataclass
class Result:
    """A run, as far as it has come. Tasks count from 0, and accuracies are fractions.

    Attributes:
        settings: Every setting, `benchmark`, `method`, `seed` and `tasks` among them.
        versions: The versions of Python and of the libraries.
        threads: The number of CPU threads, on which the last digits depend.
        accuracy: Row `n` lists the accuracy on tasks `0..n` after training task `n`. A reference has a
            single row, with one entry for each task.
        seconds: The time that each task took, with the tests that followed it.
        steps: The number of training steps since the run began, at the end of each task.
        masks: For each task and gate, one "0" or "1" per unit. Empty for a method without gates, as are
            `rates` and `capacity`.
        rates: For each weight, the adjustment rates at the run's latest step, on an evenly spaced grid of
            its rows (outputs) and columns (inputs).
        capacity: Pairs of a training step and Eq. 14 at that step, a few for each task.
        model_bytes: After each task, the size of all that the model needs to predict, given the task's label.
        training_seconds: The time that each task took, without the tests.
        epochs: Of a logged run, each one's `task`, `epoch`, last `step`, mean `loss` and `accuracy`.
        references: Each task's accuracy under "joint", "independent" and "random", where these are known.
            They are runs of their own, so they are not stored here; `load_results` fills them in.
        diagnostics: How the tasks were forgotten, if the run was made with `diagnose`.
    """

    settings: Settings
    versions: dict[str, str] = field(default_factory=dict)
    threads: int = 1
    accuracy: list[list[float]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    masks: list[dict[str, str]] = field(default_factory=list)
    rates: dict[str, list[list[float]]] = field(default_factory=dict)
    capacity: list[list[float]] = field(default_factory=list)
    references: dict[str, list[float]] = field(default_factory=dict)
    diagnostics: Diagnostics | None = None
    model_bytes: list[int] = field(default_factory=list)
    training_seconds: list[float] = field(default_factory=list, compare=False)
    epochs: list[dict[str, float]] = field(default_factory=list)

    @property
    def method(self) -> str:
        return self.settings["method"]

    @property
    def finished(self) -> bool:
        return bool(self.accuracy) and len(self.accuracy[-1]) == self.settings["tasks"]

    def cumulative_masks(self) -> dict[str, NDArray[np.bool_]]:
        """For each gate, a tasks × units array: row `n` marks the units that any of tasks `0..n` uses."""
        return {
            gate: np.logical_or.accumulate([[bit == "1" for bit in masks[gate]] for masks in self.masks])
            for gate in (self.masks[0] if self.masks else ())
        }

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write `directory/result.json` atomically, one field to a line."""
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        del stored["references"]
        if self.diagnostics is None:
            del stored["diagnostics"]
        stored = {name: value for name, value in stored.items() if value or name not in _OPTIONAL}
        lines = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in stored.items())
        with atomic_write(Path(directory, FILE_NAME)) as file:
            file.write(f"{{\n{lines}\n}}\n".encode())

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Result:
        """Read `directory/result.json`. Fields that a later release has added are passed over."""
        path = Path(directory, FILE_NAME).expanduser()
        try:
            stored = json.loads(path.read_bytes())
            version = stored["format_version"]
            if version <= FORMAT_VERSION:
                return cls._from_stored(stored)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path} is damaged or is not a result of ours ({type(error).__name__}: {error}). "
                "Restore it, or move it away to train that run again."
            ) from error
        raise ValueError(
            f"{path} has format version {version}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade adahat-avalanche."
        )

    @classmethod
    def _from_stored(cls, stored: dict) -> Result:
        for name in ("benchmark", "method", "seed", "tasks"):
            if name not in stored["settings"]:
                raise KeyError(name)
        stored = {name: [] for name in _OPTIONAL} | stored
        required = [name for name in cls.__dataclass_fields__ if name not in ("references", "diagnostics")]
        result = cls(**{name: stored[name] for name in required})
        _migrate(result.settings)
        for name, blank in vars(cls({})).items():
            if type(getattr(result, name)) is not type(blank):
                raise TypeError(f"{name} must be of type {type(blank).__name__}")
        if type(result.settings["tasks"]) is not int:
            raise TypeError("tasks must be a whole number")
        for row in result.accuracy:
            FRACTIONS.check("accuracy", row)
        if result.accuracy and result.method not in REFERENCES:
            average_accuracy(result.accuracy)  # Refuses what is no accuracy matrix.
        if stored.get("diagnostics") is not None:
            result.diagnostics = Diagnostics.from_dict(stored["diagnostics"])
            if result.finished and len(result.diagnostics.linear_probe) != result.settings["tasks"]:
                raise ValueError("diagnostics must cover every task")
        return result


def _migrate(settings: Settings) -> None:
    """Add the settings that an earlier release lacked, at the values that its runs had in effect."""
    settings.setdefault("scenario", "task")  # Version 0.1 knew no other.
    # Up to 0.4 nothing was tapered. Under a name of the user's, RationedHAT is known by its settings.
    if settings["method"] == "rationed-hat" or {"expected_tasks", "plasticity", "s_max"} <= settings.keys():
        settings.setdefault("taper", False)


def load_results(directory: str | os.PathLike[str]) -> list[Result]:
    """The finished runs in and below `directory`, each with the references that are stored there for it."""
    stored = [Result.load(path.parent) for path in sorted(Path(directory).expanduser().rglob(FILE_NAME))]
    # A run that is stored twice, by `run` and by `compare` for instance, is one seed and not two.
    distinct: dict[frozenset, Result] = {}
    for result in (result for result in stored if result.finished):
        key = frozenset(setting for setting in result.settings.items() if setting[1] is not None)
        if key not in distinct or (result.diagnostics and not distinct[key].diagnostics):
            distinct[key] = result
    results = with_references(distinct.values())
    if not results:
        remedy = (
            "Repeat the command that began them"
            if stored
            else "Name the --out folder of `adahat run` or `adahat compare`"
        )
        raise ValueError(f"{directory} holds no finished run{' yet' if stored else ''}. {remedy}.")
    return results


def with_references(finished: Iterable[Result]) -> list[Result]:
    """Hand each reference to the runs that share its protocol, and return the runs alone."""
    finished = list(finished)
    runs = [result for result in finished if result.method not in REFERENCES]
    for reference in (result for result in finished if result.method in REFERENCES):
        for run in runs:
            if all(run.settings.get(name) == reference.settings.get(name) for name in PROTOCOL):
                run.references[reference.method] = reference.accuracy[-1]
    return runs


def group_by_variant(results: Sequence[Result]) -> dict[str, list[Result]]:
    """The runs that differ in their seed alone, under a label such as "adahat" or "adahat alpha=1e-07".

    A label names the settings that tell its runs from the others. Built-in methods come first, in a fixed
    order, and a swept setting's values rise.
    """
    rank = {method: place for place, method in enumerate(METHODS)}
    shared = [name for name in PROTOCOL if len({run.settings.get(name) for run in results}) > 1]
    groups: dict[str, list[Result]] = {}
    for method in sorted({run.method for run in results}, key=lambda name: (rank.get(name, len(rank)), name)):
        runs = [run for run in results if run.method == method]
        telling = sorted(
            {*shared, *_varying(runs, {name for run in runs for name in run.settings})} - {"seed"}
        )
        for run in sorted(runs, key=lambda run: [_order(run, name) for name in [*telling, "seed"]]):
            label = " ".join([method, *describe({name: run.settings.get(name) for name in telling})])
            groups.setdefault(label, []).append(run)
    return groups


def _varying(results: Sequence[Result], names: Iterable[str]) -> list[str]:
    return [name for name in names if len({r.settings[name] for r in results if name in r.settings}) > 1]


def _order(result: Result, name: str) -> tuple[float, str]:
    value = result.settings.get(name)
    return (value, "") if isinstance(value, int | float) else (float("inf"), str(value))
