"""Methods by seeds by settings: plan the runs, reuse those that are stored, and make the rest."""

import math
import os
import traceback
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import loky
import numpy as np

from adahat_avalanche._internal.devices import usable_device
from adahat_avalanche._internal.experiments.benchmarks import Benchmark
from adahat_avalanche._internal.experiments.catalog import (
    DEFAULT_BENCHMARK,
    DEFAULT_COMPARISON,
    DEFAULT_SEEDS,
    REFERENCES,
)
from adahat_avalanche._internal.experiments.reporting.report import write_report
from adahat_avalanche._internal.experiments.results import Result, with_references
from adahat_avalanche._internal.experiments.running import workers
from adahat_avalanche._internal.experiments.running.jobs import Job, find_benchmark, find_method
from adahat_avalanche._internal.experiments.running.logs import write_missing_logs
from adahat_avalanche._internal.experiments.running.resources import DiskFullError, shortages_explained
from adahat_avalanche._internal.experiments.running.runs import execute, remove_checkpoints
from adahat_avalanche._internal.experiments.running.stored import (
    LOCK_NAME,
    make_room,
    note_sources,
    stored_result,
)
from adahat_avalanche._internal.experiments.running.training import StrategyBuilder
from adahat_avalanche._internal.experiments.settings import MOST_RUNS, PROTOCOL, SWEEP_LIMITS
from adahat_avalanche._internal.validation import BOOLEAN

Methods = Sequence[str | StrategyBuilder] | Mapping[str, str | StrategyBuilder]


class RunsFailedError(RuntimeError):
    """Some of a comparison's runs failed. The others were finished and stored.

    Attributes:
        failures: Each failed run's folder, and its error.
        results: The runs that finished.
    """

    def __init__(self, failures: dict[Path, Exception], results: list[Result]) -> None:
        lines = [
            f"{folder}: {type(error).__name__}: {' '.join(str(error).split())}"
            for folder, error in failures.items()
        ]
        heading = f"{len(failures)} of the runs failed. Each one's folder has the traceback, in error.txt."
        super().__init__("\n".join([heading, *lines]))
        self.failures = failures
        self.results = results


def compare(
    benchmark: str | os.PathLike[str] | Benchmark = DEFAULT_BENCHMARK,
    methods: Methods = DEFAULT_COMPARISON,
    *,
    out: str | os.PathLike[str],
    seeds: int | Sequence[int] = DEFAULT_SEEDS,
    references: bool = True,
    diagnose: bool = False,
    data: str | os.PathLike[str] | None = None,
    log: str | Sequence[str] = (),
    report: bool = True,
    jobs: int | None = None,
    threads: int = 1,
    scheduler: str | None = None,
    **settings: Any,
) -> list[Result]:
    """Run each method with each seed, as `adahat compare` does, write the report, and return the results.

    Args:
        benchmark: A built-in benchmark's name, a folder of images, or a `Benchmark` or its `module:name`.
        methods: Built-in names, and functions that build a strategy from `Naive`'s arguments, or their
            `module:name`. A dictionary gives the functions their names.
        out: The folder for the results. Runs that are finished there are not made again.
        seeds: The seeds, or how many, counted from 0.
        references: Also train the joint and independent models, which FR and FWT need.
        diagnose: Also record each run's diagnostics. Such runs have folders of their own.
        data: The folder that holds the benchmark's files, or gets them. By default, Avalanche's.
        log: Any of "tensorboard", "csv" and "wandb". Each gets a folder in each run's.
        report: Write the tables and the page of figures to `out`.
        jobs: The number of local runs at a time. By default, as many as the cores allow, or one on a GPU.
        threads: The CPU threads of each run.
        scheduler: The address of a Dask scheduler, whose workers then make the runs.
        settings: Changes to the defaults, each for the methods that have it. A list sweeps its values.

    Raises:
        RunsFailedError: If a run fails, once all the others have finished.
    """
    planned = plan(find_benchmark(benchmark, data), methods, seeds, references, settings, diagnose, log)
    BOOLEAN.check("report", report)
    try:
        results = sweep(planned, Path(out), jobs, threads, scheduler)
    except RunsFailedError as error:
        if report and error.results:
            write_report(out)
        raise
    if report:
        write_report(out)
    return results


def plan(
    benchmark: str | Benchmark,
    methods: Methods,
    seeds: int | Sequence[int],
    references: bool,
    settings: dict[str, Any],
    diagnose: bool = False,
    log: str | Sequence[str] = (),
) -> list[Job]:
    """The jobs of a comparison, each once. The arguments are `compare`'s."""
    benchmark = find_benchmark(benchmark)
    if "seed" in settings:
        raise ValueError("A comparison takes its seeds from seeds, not from the setting seed.")
    if isinstance(methods, Mapping):
        named = [find_method(method, name) for name, method in methods.items()]
    else:
        named = [find_method(method) for method in methods]
    if len(set(named)) != len(dict(named)):
        raise ValueError("Two different methods have one name. Name them with a dictionary.")
    templates = [Job.of(benchmark, name, build).diagnosed(diagnose).logged(log) for name, build in named]

    # The seed changes slowest, so that a worker's next run can keep the tasks that it has built.
    grid = {"seed": range(seeds) if isinstance(seeds, int) else seeds}
    grid |= {name: _swept(value) for name, value in settings.items()}
    for name, values in {"methods": templates, **grid}.items():
        if len(values) == 0:
            raise ValueError(f"There is nothing to run: give at least one value for {name}.")
    SWEEP_LIMITS["seeds"].check("seeds", len(grid["seed"]))
    if (count := len(templates) * math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise ValueError(
            f"Methods × seeds × settings make {count} runs, and a comparison takes at most {MOST_RUNS}. "
            "Sweep fewer values at a time."
        )
    for name in settings:
        if not any(name in template.settings for template in templates):
            known = sorted(
                {name for job in templates for name in job.settings} - {"benchmark", "method", "seed"}
            )
            raise ValueError(f"None of these methods has a setting {name!r}. They have: {', '.join(known)}.")

    planned: dict[Path, Job] = {}
    for values in product(*grid.values()):
        changes = dict(zip(grid, values, strict=True))
        batch = [job.changed(_among(changes, job.settings)) for job in templates]
        for job, name in product(list(batch), REFERENCES if references else ()):
            batch.append(Job.of(benchmark, name, None).changed(_among(job.settings, PROTOCOL)))
        planned |= {job.folder: job for job in batch}
    return list(planned.values())


def sweep(
    planned: list[Job],
    out: Path,
    jobs: int | None = None,
    threads: int = 1,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Result]:
    """Make the planned runs that `out` does not hold yet, and return them all."""
    jobs = SWEEP_LIMITS["jobs"].check("jobs", jobs)
    threads = SWEEP_LIMITS["threads"].check("threads", threads)
    out = out.expanduser()
    for job in planned:
        make_room(job, out)
    folders = [out / job.folder for job in planned]
    stored = map(stored_result, planned, folders, strict=True)
    results = {key: result for key, result in enumerate(stored) if result and result.finished}
    pending = [key for key in range(len(planned)) if key not in results]
    failures: dict[Path, Exception] = {}

    # A cluster's workers may not see our disk, so they store nothing.
    calls = {
        key: partial(execute, planned[key], None if scheduler else folders[key].absolute()) for key in pending
    }
    outcomes = _outcomes(calls, planned, jobs, threads, scheduler)
    progress(len(results), len(planned))
    with shortages_explained(out):
        for key, result in results.items():
            note_sources(planned[key], folders[key])
            write_missing_logs(planned[key].logs, folders[key], result)
        for key, outcome in outcomes:
            if isinstance(outcome, DiskFullError):
                raise outcome
            _store(outcome, folders[key])
            if isinstance(outcome, Exception):
                failures[folders[key]] = outcome
            else:
                results[key] = outcome
                note_sources(planned[key], folders[key])
                write_missing_logs(planned[key].logs, folders[key], outcome)  # Both, for a cluster's run.
            progress(len(results) + len(failures), len(planned))

    finished = with_references(results[key] for key in sorted(results))
    if failures:
        raise RunsFailedError(failures, finished) from next(iter(failures.values()))
    return finished


def _swept(value: Any) -> Any:
    return value if isinstance(value, range) or np.ndim(value) else [value]  # NumPy would list a range.


def _among(settings: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in names}


def _outcomes(
    calls: workers.Calls, planned: list[Job], jobs: int | None, threads: int, scheduler: str | None
) -> Iterator[tuple[int, Result | Exception]]:
    if not calls:
        return iter(())
    if scheduler:
        return workers.on_dask(calls, threads, scheduler)
    for device in {planned[key].settings["device"] for key in calls}:
        usable_device(device)
    planned[0].benchmark.download()
    if jobs is None:
        on_cpu = all(job.settings["device"] == "cpu" for job in planned)
        jobs = loky.cpu_count(only_physical_cores=True) // threads if on_cpu else 1
    if min(jobs, len(calls)) <= 1:
        return workers.in_this_process(calls, threads)
    return workers.in_local_processes(calls, threads, min(jobs, len(calls)))


def _store(outcome: Result | Exception, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(outcome, Exception):
        (folder / "error.txt").write_text("".join(traceback.format_exception(outcome)), encoding="utf-8")
    else:
        outcome.save(folder)
        for leftover in ("error.txt", LOCK_NAME):
            (folder / leftover).unlink(missing_ok=True)
        remove_checkpoints(folder)
