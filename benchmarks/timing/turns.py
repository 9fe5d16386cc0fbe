"""Contenders take turns, so that a machine whose speed drifts slows them all alike."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from statistics import median


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def totals(*contenders: Iterable[float]) -> list[float]:
    """The sum for each contender, which does one share of its work at a time and yields the seconds."""
    with silence():
        return [sum(shares) for shares in zip(*zip(*contenders, strict=True), strict=True)]


def medians(*contenders: Callable[[], object], rounds: int) -> list[float]:
    turns = [[seconds(work) for work in contenders] for _ in range(rounds)]
    return [median(times) for times in zip(*turns, strict=True)]


@contextmanager
def silence() -> Iterator[None]:
    """Progress bars are still drawn, but to nowhere."""
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        yield


def show(work: str, time: float, other: str, its_time: float, faster: bool = False) -> None:
    """A row of a table, with the ratio of the times, or with how many times `faster` the work is."""
    ratio = f"{its_time / time:.1f}x faster" if faster else f"{time / its_time:.2f}x"
    print(f"| {work} | {_duration(time)} | {other} | {_duration(its_time)} | {ratio} |", flush=True)


def _duration(time: float) -> str:
    return f"{time:.1f} s" if time >= 1 else f"{1000 * time:.{1 + (time < 0.01)}f} ms"
