"""One run: train on the tasks in turn, test after each, and store enough to go on after an interruption."""

import os
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks import CLScenario
from avalanche.distributed import DistributedHelper

from adahat_avalanche._internal.diagnostics.records import Diagnostics
from adahat_avalanche._internal.experiments.baselines import Baseline
from adahat_avalanche._internal.experiments.benchmarks import Benchmark, first_tasks
from adahat_avalanche._internal.experiments.catalog import DEFAULT_BENCHMARK, DEFAULT_METHOD, METHODS
from adahat_avalanche._internal.experiments.results import FILE_NAME, Result
from adahat_avalanche._internal.experiments.running.jobs import Job, Network, find_benchmark, find_method
from adahat_avalanche._internal.experiments.running.logs import open_logs, write_missing_logs
from adahat_avalanche._internal.experiments.running.recording import (
    EpochRecorder,
    GateRecorder,
    diagnostic_plugins,
    model_bytes,
    steps_of_task,
)
from adahat_avalanche._internal.experiments.running.references import (
    independent_accuracy,
    joint_accuracy,
    random_accuracy,
)
from adahat_avalanche._internal.experiments.running.resources import shortages_explained
from adahat_avalanche._internal.experiments.running.stored import (
    alone_in,
    checkpoint_of,
    note_sources,
    stored_result,
)
from adahat_avalanche._internal.experiments.running.training import (
    Learner,
    StrategyBuilder,
    cpu_threads,
    repeatable,
)
from adahat_avalanche._internal.experiments.settings import DEFAULTS, SETUP, Settings, describe
from adahat_avalanche._internal.gated_strategy import GatedStrategy
from adahat_avalanche._internal.plugins.distributable import DistributablePlugin
from adahat_avalanche._internal.processes import first_process_first

# Called after each step with the task, the steps made in it, and the steps planned for it.
Progress = Callable[[int, int, int], None]

_LIBRARIES = ("adahat-avalanche", "avalanche-lib", "numpy", "scikit-learn", "torch", "torchvision")


def run(
    benchmark: str | os.PathLike[str] | Benchmark = DEFAULT_BENCHMARK,
    method: str | StrategyBuilder = DEFAULT_METHOD,
    *,
    out: str | os.PathLike[str] | None = None,
    diagnose: bool = False,
    data: str | os.PathLike[str] | None = None,
    log: str | Sequence[str] = (),
    **settings: Any,
) -> Result:
    """Train one method on one benchmark, as `adahat run` does.

    Args:
        benchmark: A built-in benchmark's name, a folder of images, or a `Benchmark` or its `module:name`.
        method: A built-in method's name, or any function that builds a strategy from `Naive`'s arguments,
            or its `module:name`.
        out: The folder for `result.json` and a checkpoint. A run that is already there is continued.
        diagnose: Also record learning speed, the stability gap and linear probes, in `diagnostics`.
        data: The folder that holds the benchmark's files, or gets them. By default, Avalanche's.
        log: Any of "tensorboard", "csv" and "wandb". Each gets a folder in `out`.
        settings: Changes to the defaults, such as `tasks=5, seed=1, alpha=1e-7`.
    """
    job = Job.of(find_benchmark(benchmark, data), *find_method(method)).changed(settings)
    if log and out is None:
        raise ValueError("Logs are kept in the run's folder. Name one as out.")
    return execute(job.diagnosed(diagnose).logged(log), None if out is None else Path(out))


def execute(job: Job, out: Path | None, progress: Progress | None = None) -> Result:
    if out is None:
        return _complete(job, _new_result(job), None, progress)
    out, writes = out.expanduser(), DistributedHelper.is_main_process
    job = job if writes else job.logged(())
    with shortages_explained(out), alone_in(out) if writes else nullcontext():
        result = stored_result(job, out) or _new_result(job)
        if writes:
            note_sources(job, out)
        job = job.diagnosed(result.diagnostics is not None)  # A run that began with them goes on with them.
        if not result.finished:
            return _complete(job, result, out, progress)
        write_missing_logs(job.logs, out, result)
        return result


def remove_checkpoints(out: Path, but: Path | None = None) -> None:
    """Delete a run's checkpoints, and the halves of files that a killed process was writing."""
    for pattern in ("checkpoint-after-*.pt", ".checkpoint-after-*.partial", f".{FILE_NAME}.*.partial"):
        for path in out.glob(pattern):
            if path != but:
                path.unlink()


def _new_result(job: Job) -> Result:
    versions = {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}}
    diagnostics = Diagnostics([], [], []) if job.diagnose else None
    return Result(job.settings, versions, torch.get_num_threads(), diagnostics=diagnostics)


def _complete(job: Job, result: Result, out: Path | None, progress: Progress | None) -> Result:
    with first_process_first():
        job.benchmark.download()
    with (
        repeatable(),
        cpu_threads(result.threads),
    ):  # Rounding depends on them, so a resumed run keeps its own.
        scenario, network = job.tasks_and_network()
        if job.build is None:
            return _measure_reference(job, scenario, network, result, out)
        return _train(job, scenario, network, result, out, progress)


def _measure_reference(
    job: Job, scenario: CLScenario, network: Network, result: Result, out: Path | None
) -> Result:
    started = time.perf_counter()
    if result.method == "random":
        accuracy = random_accuracy(scenario, job.settings["tasks"])
    else:
        measure = joint_accuracy if result.method == "joint" else independent_accuracy
        training = {name: job.settings[name] for name in DEFAULTS if name not in SETUP}
        accuracy = measure(scenario, network, **training)
    result.accuracy, result.seconds = [accuracy], [round(time.perf_counter() - started, 2)]
    if out:
        result.save(out)
    return result


def _train(
    job: Job,
    scenario: CLScenario,
    network: Network,
    result: Result,
    out: Path | None,
    progress: Progress | None,
) -> Result:
    train, test = first_tasks(scenario, job.settings["tasks"])
    learner = Learner(job.build_strategy, network, job.settings)
    strategy = learner.strategy
    strategy.plugins.append(_Signature(job.settings | {"diagnose": job.diagnose}))
    head = getattr(strategy, "probed_head", None)
    diagnostics = diagnostic_plugins(train, test, job.settings["seed"], head) if job.diagnose else {}
    strategy.plugins[:0] = diagnostics.values()  # First, since a plugin may reset the model as a task begins.
    # Another's strategy may keep state that we cannot see, as DER++ does, so its run starts again instead.
    resumable = result.method in METHODS and hasattr(strategy, "save")
    if out and resumable and checkpoint_of(out, result).exists():
        _load(strategy, checkpoint_of(out, result), train[: len(result.accuracy)])
    else:
        result = _new_result(job)
    if isinstance(strategy, GatedStrategy):
        strategy.plugins.append(GateRecorder(result))
    if progress:
        strategy.plugins.append(_Reporter(progress))

    with open_logs(job.logs if out else (), out or Path(), result) as update_logs:
        if job.logs:
            strategy.plugins.append(EpochRecorder(result, update_logs))
        for task in range(len(result.accuracy), len(train)):
            started = time.perf_counter()
            learner.train(task, train[task])
            if len(result.training_seconds) == task:
                result.training_seconds.append(round(time.perf_counter() - started, 3))
            result.accuracy.append(learner.test(test[: task + 1]))
            if diagnostics and result.finished:
                measured = {name: plugin.measure(strategy) for name, plugin in diagnostics.items()}
                result.diagnostics = Diagnostics(**measured)
            result.seconds.append(round(time.perf_counter() - started, 2))
            if len(result.model_bytes) == task:
                result.model_bytes.append(model_bytes(strategy.model))
            result.steps.append(strategy.clock.train_iterations)
            update_logs()
            if out and DistributedHelper.is_main_process:
                # In this order, result.json has its checkpoint at whatever moment the process dies.
                if resumable:
                    strategy.save(checkpoint_of(out, result))
                result.save(out)
                remove_checkpoints(out, but=checkpoint_of(out, result))
    return result


def _load(strategy: Any, path: Path, finished: list[Any]) -> None:
    try:
        if isinstance(strategy, Baseline):
            strategy.load(path, finished)
        else:
            strategy.load(path)
    except ValueError as error:
        raise ValueError(f"{error} Or delete it, and the run starts from its first task.") from error


class _Signature(DistributablePlugin):
    """Puts a run's settings in its checkpoints, so that another run's is not taken for its own."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def state_dict(self) -> Settings:
        return self.settings

    def load_state_dict(self, stored: Settings) -> None:
        stored = {"diagnose": False} | stored
        if other := {name: value for name, value in stored.items() if value != self.settings.get(name)}:
            raise ValueError(
                f"The checkpoint is of another run ({', '.join(describe(other))}). Restore this run's."
            )


class _Reporter(DistributablePlugin):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self.progress = progress

    def after_training_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.progress(strategy.clock.train_exp_counter, *steps_of_task(strategy))
