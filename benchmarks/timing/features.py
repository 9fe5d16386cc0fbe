"""The model's own methods, on a usual input and on one of ten times its size."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from adahat_avalanche import RationedHAT
from adahat_avalanche._internal.experiments.networks import paper_mlp, paper_resnet
from timing.networks import build, random_tasks
from timing.turns import medians, show


def small_and_large() -> None:
    with TemporaryDirectory() as folder:
        for name, network, shape, tasks in [
            ("MLP", partial(paper_mlp, 28 * 28), (1, 28, 28), 20),
            ("ResNet-18", paper_resnet, (3, 32, 32), 2),
        ]:
            few, many = (_calls(network, shape, n, Path(folder, f"{n}.pt")) for n in (tasks, 10 * tasks))
            for work in few:
                large, small = medians(many[work], few[work], rounds=3)
                show(f"{work}, {name}, {10 * tasks} tasks", large, f"{tasks} tasks", small)

    model = _trained(partial(paper_mlp, 28 * 28), (1, 28, 28), 20).model
    calls = (partial(model.infer_task, torch.randn(n, 1, 28, 28)) for n in (10_000, 1000))
    large, small = medians(*calls, rounds=3)
    show("`infer_task`, MLP, 10,000 inputs", large, "1,000 inputs", small)

    models = (_trained(partial(_deep_mlp, layers), (64,), 1).model for layers in (40, 4))
    large, small = medians(*(partial(model.export, 0) for model in models), rounds=3)
    show("`export`, 40 layers", large, "4 layers", small)


def _calls(
    network: Callable[[], nn.Module], shape: tuple[int, ...], tasks: int, path: Path
) -> dict[str, Callable[[], object]]:
    strategy, fresh = _trained(network, shape, tasks), build(RationedHAT, network, 64)
    test = random_tasks(1, 64, *shape).test_stream[0]
    return {
        "`eval` of one task": partial(strategy.eval, test),
        # All tasks have the same data, so each is in the running for every input: the worst case.
        "`infer_task`": partial(strategy.model.infer_task, torch.randn(128, *shape)),
        "`export`": partial(strategy.model.export, tasks - 1),
        "`save`": partial(strategy.save, path),
        "`load`": partial(fresh.load, path),
    }


def _trained(network: Callable[[], nn.Module], shape: tuple[int, ...], tasks: int) -> Any:
    strategy = build(RationedHAT, network, 64)
    strategy.train(random_tasks(tasks, 128, *shape).train_stream)
    return strategy


def _deep_mlp(layers: int) -> nn.Module:
    hidden = [module for _ in range(layers) for module in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(64, 5))
