"""Task 250 against task 2, on the paper's MLP. Each task is stopped after a few steps."""

import ctypes
import gc
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import psutil
from avalanche.training import Naive

from adahat_avalanche import AdaHAT, GatedModel, RationedHAT, SparseHAT
from adahat_avalanche._internal.experiments.networks import paper_mlp
from adahat_avalanche._internal.experiments.permuted_mnist import permuted_mnist
from timing.networks import Stopwatch, build, random_tasks
from timing.turns import show
from timing.whole_runs import BATCH_SIZE, with_fast_data

_TASKS, _ROUNDS, _STEPS = 250, 40, 16
_new = partial(build, network=partial(paper_mlp, 28 * 28), batch_size=BATCH_SIZE)


class _FewSteps(Stopwatch):
    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        super().after_training_iteration(strategy)
        if len(self.steps) == _STEPS:
            strategy.stop_training()


def _tiny_tasks() -> list[Any]:
    return list(random_tasks(_TASKS + 2 * _ROUNDS, _STEPS * BATCH_SIZE, 1, 28, 28).train_stream)


def _start_step_and_end(strategy: Any, experience: Any) -> tuple[float, float, float]:
    """All that `train` does before its first step, its median step, and all that it does after the last."""
    strategy.plugins.append(watch := _FewSteps())
    called = time.perf_counter()
    strategy.train(experience)
    returned = time.perf_counter()
    strategy.plugins.remove(watch)
    step = median(end - start for start, end in watch.steps)
    return watch.steps[0][0] - called, step, returned - watch.steps[-1][1]


def _mnist_tasks() -> list[Any]:
    return list(permuted_mnist.__wrapped__(_TASKS + 2 * _ROUNDS, 0).train_stream)


def times() -> None:
    """Medians over the tasks from 250 on, each timed in turn with the second task of a new strategy.

    Both meet data that nothing has read before, follow another strategy's task, and go first equally often.
    """
    for kind, data, experiences in [
        (AdaHAT, "Permuted MNIST", _mnist_tasks),
        (RationedHAT, "Permuted MNIST", _mnist_tasks),
        (SparseHAT, "Permuted MNIST", _mnist_tasks),
        (AdaHAT, f"{_STEPS * BATCH_SIZE:,} examples a task", _tiny_tasks),
    ]:
        first, *later = experiences()
        old, late, early, fresh = _new(kind), [], [], iter(later)
        for experience in [first, *islice(fresh, _TASKS - 2)]:
            _start_step_and_end(old, experience)
        for turn in range(_ROUNDS):
            _start_step_and_end(young := _new(kind), first)
            _start_step_and_end(_new(kind), first)  # Or `young` would find its weights still in the cache.
            for strategy, timed in [(old, late), (young, early)][:: (-1) ** turn]:
                timed.append(_start_step_and_end(strategy, next(fresh)))
        for place, part in enumerate(["start", "step", "end"]):
            at_250, at_2 = (median(timed[place] for timed in rounds) for rounds in (late, early))
            show(f"`{kind.__name__}`, {part} of task {_TASKS}, {data}", at_250, "task 2", at_2)


def memory() -> None:
    ours = {kind.__name__: kind for kind in (AdaHAT, RationedHAT, SparseHAT)}
    for name, kind in {"Naive": with_fast_data(Naive), **ours}.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            sizes = process.submit(_bytes_per_task, kind).result()
        print(
            name, "grows, for each task:", *(f"{size / 1000:.1f} kB {what};" for what, size in sizes.items())
        )


def _bytes_per_task(kind: Callable[..., Any]) -> dict[str, float]:
    """From task 50 on, by when the allocator's pools have filled."""
    strategy, experiences = _new(kind), _tiny_tasks()
    strategy.train(experiences[:50])
    before = _memory()
    for experience in experiences[50:_TASKS]:
        strategy.train(experience)
    grown = {what: (size - before[what]) / (_TASKS - 50) for what, size in _memory().items()}
    return grown | {
        "of tensors": strategy.model.summary().task_bytes if isinstance(strategy.model, GatedModel) else 0
    }


class _HeapStatistics(ctypes.Structure):
    _fields_ = [("counters", ctypes.c_size_t * 10)]  # glibc's mallinfo2


def _memory() -> dict[str, int]:
    gc.collect()
    (statistics := ctypes.CDLL("libc.so.6").mallinfo2).restype = _HeapStatistics
    *_, mapped, _, _, in_use, _, _ = statistics().counters
    return {"resident": psutil.Process().memory_info().rss, "allocated": mapped + in_use}
