"""What the gates cost in large networks. Both sides have fused Adam and the kernel for a single pixel."""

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

from adahat_avalanche import AdaHAT, RationedHAT, SparseHAT
from adahat_avalanche._internal.experiments.networks import paper_mlp, paper_resnet
from adahat_avalanche._internal.kernels.centre_tap import use_centre_taps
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
    if getattr(kind, "func", kind) is Naive:
        use_centre_taps(net.modules())
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    return kind(model=net, optimizer=optimizer, train_mb_size=batch_size, evaluator=None)


def random_tasks(tasks: int, examples: int, *shape: int, tested: int | None = None) -> Any:
    train, test = ((torch.randn(n, *shape), torch.arange(n) % 5) for n in (examples, tested or examples))
    return tensors_benchmark([train] * tasks, [test] * tasks, task_labels=range(tasks))


def steps() -> None:
    """The median step of tasks 2 to 5. With `expected_tasks=1` those meet a full network."""
    kinds = {
        "`Naive`": Naive,
        "`AdaHAT` step": AdaHAT,
        "`RationedHAT` step": RationedHAT,
        "`RationedHAT` step, all units in use": partial(RationedHAT, expected_tasks=1),
        "`SparseHAT` step": SparseHAT,
    }
    for name, (network, side, batch_size) in list(NETWORKS.items())[:-1]:
        watches = {work: Stopwatch() for work in kinds}
        strategies = [
            build(partial(kinds[work], plugins=[watches[work]]), network, batch_size) for work in kinds
        ]
        for experience in random_tasks(5, 6 * batch_size, 3, side, side).train_stream:
            for strategy in strategies:
                strategy.train(experience)
        times = {
            work: median(end - start for start, end in watch.steps[6:]) for work, watch in watches.items()
        }
        for work in list(kinds)[1:]:
            show(f"{work}, {name}", times[work], "`Naive`", times["`Naive`"])


def _calls(gated: nn.Module, ungated: nn.Module, x: torch.Tensor) -> list[Callable[[], object]]:
    return [partial(gated, x, 0), partial(ungated, x)]


def testing() -> None:
    """`eval` on 16 batches, and one call. `AdaHAT` has barely trained, so half of its units are open."""
    for name, (network, side, batch_size) in NETWORKS.items():
        benchmark = random_tasks(1, 2 * batch_size, 3, side, side, tested=16 * batch_size)
        kinds = AdaHAT, partial(RationedHAT, expected_tasks=1), with_fast_data(Naive)
        half, _, ungated = strategies = [build(kind, network, batch_size) for kind in kinds]
        for strategy in strategies:
            strategy.train(benchmark.train_stream)
        *ours, theirs = medians(*(partial(s.eval, benchmark.test_stream[0]) for s in strategies), rounds=7)
        for opened, its_time in zip(["half", "all"], ours, strict=True):
            show(f"`eval`, {opened} open, {name}", its_time, "`Naive`", theirs)

        x = torch.randn(batch_size, 3, side, side)
        calls = partial(_calls, half.model.eval(), ungated.model.eval())
        with torch.no_grad():
            plain, theirs = medians(*calls(x), rounds=21)
            show(f"`model(x, task)`, {name}", plain, "ungated", theirs)
            single, theirs = medians(*calls(x[:1]), rounds=21)
            show(f"`model(x, task)` on one example, {name}", single, "ungated", theirs)
            with half.model.constant_weights():
                prepared, theirs = medians(*calls(x), rounds=21)
            show(f"`model(x, task)` within `constant_weights()`, {name}", prepared, "ungated", theirs)
