"""Task 250 against task 2, on the paper's MLP. The tasks are short, so that fixed costs show."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import psutil

from adahat_avalanche import AdaHAT, RationedHAT
from adahat_avalanche.experiments.networks import paper_mlp
from timing.networks import Stopwatch, build, random_tasks
from timing.turns import show

_TASKS, _ROUNDS, _BATCH_SIZE, _STEPS = 250, 25, 128, 16
_new = partial(build, network=partial(paper_mlp, 28 * 28), batch_size=_BATCH_SIZE)


def _experiences() -> list[Any]:
    return list(random_tasks(_TASKS + _ROUNDS, _STEPS * _BATCH_SIZE, 1, 28, 28).train_stream)


def _start_step_and_end(strategy: Any, experience: Any) -> tuple[float, float, float]:
    """All that `train` does before its first step, its median step, and all that it does after the last."""
    strategy.plugins.append(watch := Stopwatch())
    called = time.perf_counter()
    strategy.train(experience)
    returned = time.perf_counter()
    strategy.plugins.remove(watch)
    return (
        watch.steps[0][0] - called,
        median(end - start for start, end in watch.steps),
        returned - watch.steps[-1][1],
    )


def times() -> None:
    """Medians over the tasks from 250 on, each timed in turn with the second task of a new strategy."""
    experiences = _experiences()
    for kind in (AdaHAT, RationedHAT):
        old, late, early = _new(kind), [], []
        old.train(experiences[: _TASKS - 1])
        for experience in experiences[_TASKS:]:
            (young := _new(kind)).train(experiences[0])
            early.append(_start_step_and_end(young, experiences[1]))
            late.append(_start_step_and_end(old, experience))
        for place, part in enumerate(["start", "step", "end"]):
            at_250, at_2 = (median(timed[place] for timed in rounds) for rounds in (late, early))
            show(f"`{kind.__name__}`, {part} of task {_TASKS}", at_250, "task 2", at_2)


def memory() -> None:
    for kind in (AdaHAT, RationedHAT):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            grown, state = process.submit(_growth, kind).result()
        print(f"{kind.__name__}: the process grows by {grown / 1000:.1f} kB a task, ", end="")
        print(f"whose tensors are {state / 1000:.1f} kB")


def _growth(kind: type) -> tuple[float, int]:
    """Resident bytes per task from task 50 on, by when the allocator's pools have filled."""
    strategy, resident = _new(kind), []
    for experience in _experiences()[:_TASKS]:
        strategy.train(experience)
        resident.append(psutil.Process().memory_info().rss)
    return (median(resident[-20:]) - median(resident[50:70])) / (
        _TASKS - 70
    ), strategy.model.summary().task_bytes
