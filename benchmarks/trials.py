"""Measurements that are made once, side by side if there are workers, and stored in benchmarks/results."""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from adahat_avalanche import batches
from adahat_avalanche._internal.experiments.running.training import repeatable
from adahat_avalanche._internal.experiments.running.workers import in_local_processes, in_this_process
from adahat_avalanche._internal.experiments.settings import Settings

RESULTS = Path(__file__).parent / "results"
Scores = dict[str, Any]
Trial = partial[Scores]
"""A function and its keyword arguments, which together name the result."""
Grid = Mapping[str, Iterable[Any]]


@dataclass
class Contest:
    """A trial whose settings are those of `grid` that score best `by` one of its scores, when `held_out`."""

    trial: Trial
    grid: Grid
    held_out: Settings
    by: str = "without"

    def candidates(self) -> list[tuple[Settings, Trial]]:
        return [(c, partial(self.trial, **c, **self.held_out)) for c in combinations(self.grid) if c]


class Trials:
    """Each result is a line of one file. Delete the lines that a change to the code has outdated."""

    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        self.file, self.jobs = arguments.out / name / f"{arguments.device}.jsonl", arguments.jobs
        lines = map(json.loads, self.file.read_text().splitlines() if self.file.exists() else [])
        self.stored = {line["trial"]: line["scores"] for line in lines}

    def __getitem__(self, trial: Trial) -> Scores:
        return self.stored[_key(trial)]

    def run(self, trials: Iterable[Trial]) -> None:
        """Make those that are not stored. One that fails does not stop the others."""
        missing = list({_key(t): t for t in trials if _key(t) not in self.stored}.values())
        calls = {place: partial(_timed, trial) for place, trial in enumerate(missing)}
        side_by_side = partial(in_local_processes, processes=self.jobs)
        failures = []
        for place, outcome in (side_by_side if self.jobs > 1 else in_this_process)(calls, 1):
            print(key := _key(missing[place]), outcome, file=sys.stderr, flush=True)
            if isinstance(outcome, Exception):
                failures.append(outcome)
                continue
            self.stored[key] = outcome
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("a") as file:
                print(
                    json.dumps({"trial": key, "version": version("adahat-avalanche"), "scores": outcome}),
                    file=file,
                )
        if failures:
            raise ExceptionGroup("Some trials failed. The others are stored.", failures)

    def decide(self, contests: list[Contest]) -> list[tuple[Settings, Scores]]:
        """Each contest's chosen settings, and its scores with them."""

        def best(contest: Contest) -> Settings:
            scored = [(fmean(self[trial][contest.by]), c) for c, trial in contest.candidates()]
            return max(scored, key=lambda pair: pair[0], default=(0, {}))[1]

        untuned = [contest.trial for contest in contests if not contest.grid]
        self.run(untuned + [trial for contest in contests for _, trial in contest.candidates()])
        chosen = [partial(contest.trial, **best(contest)) for contest in contests]
        self.run(chosen)
        return [(best(contest), self[trial]) for contest, trial in zip(contests, chosen, strict=True)]


def parser_of(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="how many trials run side by side")
    parser.add_argument("--out", type=Path, default=RESULTS, help="where results are stored")
    return parser


def combinations(grid: Grid) -> Iterator[Settings]:
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


@torch.no_grad()
def outputs(net: Callable[[Tensor], Tensor], experience: Any, device: Any) -> tuple[Tensor, Tensor]:
    """What `net` makes of an experience's examples, and their classes, on the CPU."""
    pairs = [
        (net(x.to(device)).float().cpu(), y.cpu()) for x, y, _ in batches(experience.dataset.eval(), 250)
    ]
    scores, classes = map(torch.cat, zip(*pairs, strict=True))
    return scores, classes


def accuracy(scores: Tensor, classes: Tensor) -> float:
    return round((scores.argmax(1) == classes).float().mean().item(), 5)


def within_task(scores: Tensor, y: Tensor) -> float:
    """The accuracy among a task's own classes, which are neighbours."""
    return accuracy(scores[:, y.min() : y.max() + 1], y - y.min())


def percent(accuracies: Iterable[float]) -> str:
    return f"{100 * fmean(listed):.1f}" if (listed := list(accuracies)) else ""


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _key(trial: Trial) -> str:
    return ",".join([trial.func.__name__, *(f"{k}={v}" for k, v in sorted(trial.keywords.items()))])


def _timed(trial: Trial) -> Scores:
    start = time.process_time()
    with repeatable(), warnings.catch_warnings(action="ignore"):
        return trial() | {"cpu_seconds": round(time.process_time() - start, 1)}
