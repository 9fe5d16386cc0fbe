"""What each speed mechanism gains on a whole job: the job without it, against the job with all of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from avalanche.benchmarks import PermutedMNIST

from adahat_avalanche import AdaHAT, GatedModel, RationedHAT, callbacks
from adahat_avalanche.experiments.networks import paper_resnet
from adahat_avalanche.kernels import centre_tap
from adahat_avalanche.protection import optimizers
from adahat_avalanche.structure import discovery
from adahat_avalanche.tasks import finished, training
from timing.networks import build, random_tasks
from timing.turns import seconds, show, totals
from timing.whole_runs import run

Switch = Callable[[], AbstractContextManager[Any]]
WITHOUT: dict[str, Switch] = {
    "fused Adam": partial(patch.object, optimizers, "prefer_fused", lambda _: None),
    "callbacks for listeners only": partial(patch.object, callbacks, "_listens", hasattr),
    "paced progress bars": partial(patch.object, callbacks, "paced", nullcontext),
    "gates on inputs": partial(patch.object, discovery, "_USUAL_BATCH", 10**9),
    "`constant_weights`": partial(patch.object, GatedModel, "constant_weights", nullcontext),
    "narrowing in evaluation": partial(patch.object, finished, "plan_narrowing", lambda *_: {}),
    "narrowing in training": partial(
        patch.object, training.TaskInTraining, "plan_narrowing", lambda *_: None
    ),
    "the centre tap": partial(patch.object, centre_tap, "_has_centre_tap", lambda _: False),
}


def _switched(switch: Switch, job: Iterator[float]) -> Iterator[float]:
    while True:
        with switch():
            if (share := next(job, None)) is None:
                return
        yield share


def _resnet_job(kind: Callable[..., Any], benchmark: Any) -> Iterator[float]:
    torch.manual_seed(0)
    strategy = build(kind, paper_resnet, 64)
    for task, experience in enumerate(benchmark.train_stream):
        torch.manual_seed(task)
        yield seconds(partial(strategy.train, experience))
        yield seconds(partial(strategy.eval, benchmark.test_stream[: task + 1]))


def _compare(name: str, job: Callable[[], Iterator[float]], mechanisms: list[str]) -> None:
    switches = [nullcontext, *(WITHOUT[mechanism] for mechanism in mechanisms)]
    with_all, *others = totals(*(_switched(switch, job()) for switch in switches))
    for mechanism, without in zip(mechanisms, others, strict=True):
        show(f"{name}, without {mechanism}", without, "with", with_all)


def on_and_off() -> None:
    names, mnist = list(WITHOUT), PermutedMNIST(10, return_task_id=True, seed=0)
    _compare("`AdaHAT` on Permuted MNIST", partial(run, AdaHAT, mnist, []), names[:6])
    images = random_tasks(6, 1250, 3, 32, 32, tested=500)
    _compare("`RationedHAT` on ResNet-18", partial(_resnet_job, RationedHAT, images), names[3:])
