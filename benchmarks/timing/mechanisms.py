"""What each speed mechanism gains on a whole job: the job without it, against the job with all of them."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from avalanche.benchmarks import PermutedMNIST

from adahat_avalanche import AdaHAT, GatedModel, RationedHAT
from adahat_avalanche._internal import callbacks
from adahat_avalanche._internal.experiments.networks import paper_resnet
from adahat_avalanche._internal.kernels import centre_tap
from adahat_avalanche._internal.protection import optimizers
from adahat_avalanche._internal.structure import discovery
from adahat_avalanche._internal.tasks import finished
from adahat_avalanche._internal.tasks.training import TaskInTraining
from timing.networks import build, random_tasks
from timing.turns import seconds, show, silence
from timing.whole_runs import run

Switch = Callable[[], AbstractContextManager[Any]]
WITHOUT: dict[str, Switch] = {
    "fused Adam": partial(patch.object, optimizers, "prefer_fused", lambda _: None),
    "callbacks for listeners only": partial(patch.object, callbacks, "_listens", hasattr),
    "gates on inputs": partial(patch.object, discovery, "_USUAL_BATCH", 10**9),
    "narrowing in training": partial(patch.object, TaskInTraining, "plan_narrowing", lambda *_: None),
    "the centre tap": partial(patch.object, centre_tap, "_has_centre_tap", lambda _: False),
    "`constant_weights`": partial(patch.object, GatedModel, "constant_weights", nullcontext),
    "narrowing in evaluation": partial(patch.object, finished, "plan_narrowing", lambda *_: {}),
}


def _training(benchmark: Any) -> Iterator[float]:
    torch.manual_seed(0)
    strategy = build(partial(RationedHAT, train_epochs=2), paper_resnet, 64)
    for experience in benchmark.train_stream:
        yield seconds(partial(strategy.train, experience))


def _testing(strategy: Any, benchmark: Any) -> Iterator[float]:
    for _ in range(6):
        yield seconds(partial(strategy.eval, benchmark.test_stream))


def _compare(name: str, job: Callable[[], Iterator[float]], mechanisms: list[str]) -> None:
    """They take turns in a changing order. The first turn pays for fresh memory, and is not counted."""
    jobs, times = {key: job() for key in ["", *mechanisms]}, defaultdict(list)
    with silence(), suppress(StopIteration):
        for turn in count():
            for key in random.Random(turn).sample(list(jobs), len(jobs)):
                with WITHOUT.get(key, nullcontext)():
                    times[key].append(next(jobs[key]))
    for key in mechanisms:
        show(f"{name}, without {key}", sum(times[key][1:]), "with", sum(times[""][1:]))


def on_and_off() -> None:
    names, mnist = list(WITHOUT), PermutedMNIST(8, return_task_id=True, seed=0)
    _compare("`AdaHAT` on Permuted MNIST", partial(run, AdaHAT, mnist, []), names[:2])
    images = random_tasks(4, 2500, 3, 32, 32, tested=500)
    _compare("`RationedHAT` trains ResNet-18", partial(_training, images), names[2:5])
    (trained := build(RationedHAT, paper_resnet, 64)).train(images.train_stream)
    _compare("It tests its four tasks", partial(_testing, trained, images), names[5:])
