"""What the gates cost in large networks. Both sides read whole batches, and use fused Adam."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from avalanche.benchmarks import tensors_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch import nn
from torchvision.models import VisionTransformer, resnet18

from adahat_avalanche import AdaHAT, RationedHAT
from adahat_avalanche.experiments.networks import paper_mlp, paper_resnet
from timing.turns import medians, show
from timing.whole_runs import with_fast_data

# Each with the side of its images, and their number in a training batch.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int, int]] = {
    "ResNet-18": (partial(resnet18, num_classes=5), 32, 64),
    "ResNet-18, channels last": (paper_resnet, 32, 64),
    "ResNet-18 at 96 pixels": (partial(resnet18, num_classes=5), 96, 16),
    "ViT, 4 layers of 128": (partial(VisionTransformer, 32, 4, 4, 4, 128, 256, num_classes=5), 32, 64),
    "MLP": (partial(paper_mlp, 3 * 16 * 16), 16, 128),
}


class Stopwatch(SupervisedPlugin):
    """Notes when each training step began and ended."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[list[float]] = []

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.steps.append([time.perf_counter()])

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.steps[-1].append(time.perf_counter())


def build(kind: Callable[..., Any], network: Callable[[], nn.Module], batch_size: int) -> Any:
    net = network()
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    return kind(model=net, optimizer=optimizer, train_mb_size=batch_size, evaluator=None)


def random_tasks(tasks: int, examples: int, *shape: int, tested: int | None = None) -> Any:
    train, test = ((torch.randn(n, *shape), torch.arange(n) % 5) for n in (examples, tested or examples))
    return tensors_benchmark([train] * tasks, [test] * tasks, task_labels=range(tasks))


def steps() -> None:
    """The median step, from the second task on."""
    for name, (network, side, batch_size) in list(NETWORKS.items())[:-1]:
        strategies = [build(kind, network, batch_size) for kind in (Naive, AdaHAT, RationedHAT)]
        watches = [Stopwatch() for _ in strategies]
        for strategy, watch in zip(strategies, watches, strict=True):
            strategy.plugins.append(watch)
        for experience in random_tasks(5, 8 * batch_size, 3, side, side).train_stream:
            for strategy in strategies:
                strategy.train(experience)
        ungated, *gated = (median(end - start for start, end in watch.steps[8:]) for watch in watches)
        for strategy, its_time in zip(strategies[1:], gated, strict=True):
            show(f"`{type(strategy).__name__}` step, {name}", its_time, "`Naive`", ungated)


def testing() -> None:
    """`eval` on the first of two tasks, and the model called on one batch."""
    for name, (network, side, batch_size) in NETWORKS.items():
        benchmark = random_tasks(2, 2 * batch_size, 3, side, side, tested=16 * batch_size)
        gated, ungated = (build(kind, network, batch_size) for kind in (AdaHAT, with_fast_data(Naive)))
        for strategy in (gated, ungated):
            strategy.train(benchmark.train_stream)
        test = benchmark.test_stream[0]
        ours, theirs = medians(partial(gated.eval, test), partial(ungated.eval, test), rounds=9)
        show(f"`eval`, {name}", ours, "`Naive`", theirs)

        x = torch.randn(batch_size, 3, side, side)
        calls = partial(gated.model.eval(), x, 0), partial(ungated.model.eval(), x)
        with torch.no_grad():
            ours, theirs = medians(*calls, rounds=21)
            show(f"`model(x, task)`, {name}", ours, "ungated", theirs)
            with gated.model.constant_weights():
                ours, theirs = medians(*calls, rounds=21)
            show(f"`model(x, task)` within `constant_weights()`, {name}", ours, "ungated", theirs)
