"""Stored runs, their scores, and the cells that show them."""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from adahat_avalanche import Result
from adahat_avalanche._internal import scores

RESULTS = Path(__file__).parents[1] / "results"

# The releases that trained the runs of the table that is being made.
versions_read: set[str] = set()


def runs(folder: str, **settings: Any) -> list[Result]:
    """The finished runs in and below benchmarks/results/`folder` that have these settings."""
    found = [run for run in _stored(folder) if settings.items() <= run.settings.items()]
    if not found:
        raise LookupError(f"{RESULTS / folder} holds no finished run with the settings {settings}.")
    versions_read.update(run.versions["adahat-avalanche"] for run in found)
    return found


@cache
def _stored(folder: str) -> list[Result]:
    stored = (Result.load(path.parent) for path in sorted((RESULTS / folder).rglob("result.json")))
    return [run for run in stored if run.finished]


def trials(study: str, function: str, **keywords: Any) -> list[tuple[dict[str, str], dict[str, Any]]]:
    """The keywords and scores of each stored trial of `function` that has these. None stands for no value."""
    found = []
    for line in map(json.loads, (RESULTS / study / "cpu.jsonl").read_text().splitlines()):
        name, *pairs = line["trial"].split(",")
        its = dict(pair.split("=") for pair in pairs)
        if name == function and all(its.get(k) == (v and str(v)) for k, v in keywords.items()):
            versions_read.add(line["version"])
            found.append((its, line["scores"]))
    return found


def percent(fractions: Iterable[float], digits: int = 2) -> str:
    """Their mean and, if there are several, their standard deviation."""
    values = [100 * fraction for fraction in fractions]
    if not any(values):
        return "0"
    return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def aa(seeds: list[Result], tasks: int | None = None, digits: int = 2) -> str:
    """Average accuracy at the end, or after this many tasks."""
    return percent((fmean(run.accuracy[:tasks][-1]) for run in seeds), digits)


def bwt(seeds: list[Result]) -> str:
    return percent(scores.backward_transfer(run.accuracy) for run in seeds)


def bold(cell: str) -> str:
    mean, sign, spread = cell.partition(" ± ")
    return f"**{mean}**{sign}{spread}"
