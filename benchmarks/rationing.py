"""RationedHAT beside its rivals, and without each of its parts.

    python benchmarks/rationing.py mnist rivals ablation cifar

Runs are stored in benchmarks/results/rationing and reused. A method that does not know the number of tasks
has its figures for fewer tasks read from a longer run.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

from adahat_avalanche import Benchmark, Result, backward_transfer
from adahat_avalanche._internal.experiments.benchmarks import PERMUTED_MNIST, SPLIT_CIFAR100
from adahat_avalanche._internal.experiments.running.jobs import Job, find_method
from adahat_avalanche._internal.experiments.running.runs import execute, remove_checkpoints
from adahat_avalanche._internal.methods import rationed_attention

RESULTS = Path(__file__).parent / "results" / "rationing"
SEEDS = range(3)
UNTAPERED = {"rationed-hat": {"taper": False}}  # As the paper's methods are, beside which it stands here.
HELD_OUT = {"tasks": 20, "validation": 0.1}
GRIDS = {"hat": ("sparsity", [1.0, 3.0, 10.0, 30.0]), "adahat": ("alpha", [1e-7, 2e-7, 5e-7])}
# Hidden widths with a 20th and a 50th of the paper's MLP's 233,124 shared weights, or just under.
SMALL_MLPS = {20: [(14, 44), (13, 100)], 50: [(5, 120), (5, 20, 28)]}


def result(benchmark: Benchmark, method: str, folder: str = "", **settings: Any) -> Result:
    build = None if method == "independent" else find_method(method)[1]
    job = Job.of(replace(benchmark, tuned=UNTAPERED), method, build).changed(settings)
    out = RESULTS / benchmark.name / folder / job.folder
    finished = execute(job, out)
    remove_checkpoints(out)
    return finished


# Avalanche takes a second to build a task, and a shorter run's tasks are the first of a longer one's.
fifty_tasks = cache(partial(PERMUTED_MNIST.scenario, 50))
MNIST = replace(PERMUTED_MNIST, scenario=lambda tasks, seed: fifty_tasks(seed))
mnist = partial(result, MNIST)


def accuracy(run: Result, tasks: int) -> float:
    return 100 * fmean(run.accuracy[-1] if run.method == "independent" else run.accuracy[tasks - 1])


def row(name: str, runs: list[Result], tasks: int) -> None:
    scores = [accuracy(run, tasks) for run in runs]
    spread = f" ± {stdev(scores):.2f}" if len(runs) > 1 else ""
    transfer = [0 if r.method == "independent" else backward_transfer(r.accuracy[:tasks]) for r in runs]
    print(f"| {name} | {tasks} | {fmean(scores):.2f}{spread} | {100 * fmean(transfer):.2f} |", flush=True)


def on_mnist() -> None:
    for hint, tasks, shown in [(20, 20, [20]), (None, 50, [20, 50]), (50, 50, [50]), (10, 30, [30])]:
        runs = [mnist("rationed-hat", expected_tasks=hint, tasks=tasks, seed=seed) for seed in SEEDS]
        for count in shown:
            row(f"RationedHAT, expected_tasks={hint}", runs, count)
    for plasticity in (0.0, 0.01, 0.1):
        run = mnist("rationed-hat", expected_tasks=10, tasks=30, validation=0.1, plasticity=plasticity)
        row(f"validation, expected_tasks=10, plasticity={plasticity}", [run], 30)


def small_mlp(hidden: tuple[int, ...]) -> nn.Module:
    layers = [part for a, b in pairwise([784, *hidden]) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(hidden[-1], 10))


def separate(hidden: tuple[int, ...], **settings: Any) -> Result:
    benchmark = replace(MNIST, network=partial(small_mlp, hidden))
    return result(benchmark, "independent", "separate-" + "-".join(map(str, hidden)), **settings)


def rivals() -> None:
    """Each rival's setting is chosen on held-out data with seed 0."""
    for method, (name, values) in GRIDS.items():
        tried = {value: mnist(method, **HELD_OUT, **{name: value}) for value in values}
        scores = {value: round(accuracy(run, 20), 2) for value, run in tried.items()}
        best = max(scores, key=scores.__getitem__)
        runs = [mnist(method, tasks=30 if seed else 50, seed=seed, **{name: best}) for seed in SEEDS]
        for tasks, seeds in [(20, runs), (30, runs), (50, runs[:1])]:
            row(f"{method}, {name}={best}, of {scores}", seeds, tasks)
    # Separate networks do not affect each other, so ten tasks stand for any number.
    for tasks, shapes in SMALL_MLPS.items():
        best = max(shapes, key=lambda hidden: accuracy(separate(hidden, tasks=3, validation=0.1), 3))
        row(f"separate networks {best}", [separate(best, tasks=10, seed=seed) for seed in SEEDS], tasks)


def without_each_part() -> Iterator[tuple[str, AbstractContextManager[Any]]]:
    yield "whole-layers", patch.object(rationed_attention, "pairwise", lambda gates: ())
    yield "fresh-weights", patch.object(rationed_attention, "redraw", lambda *_: None)
    yield "longer-steps", patch.object(rationed_attention, "_HIGHEST_LR", 0)
    yield "gains-and-shifts", patch.object(rationed_attention, "_GAIN_STEP", 0.0)


def ablation() -> None:
    """On held-out data with seed 0 and `expected_tasks=20`: 20 tasks, and then 5 in a full network."""
    settings = {"tasks": 25, "validation": 0.1, "expected_tasks": 20}

    def show(name: str, run: Result) -> None:
        print(f"| {name} | {accuracy(run, 20):.2f} | {100 * fmean(run.accuracy[-1][20:]):.2f} |", flush=True)

    show("all parts", mnist("rationed-hat", **settings))
    for name, removed in without_each_part():
        with removed:
            show(f"without {name}", mnist("rationed-hat", f"without-{name}", **settings))


class SmallResNet(ResNet):
    """ResNet-18 with a 20th of its weights."""

    def __init__(self) -> None:
        super().__init__(BasicBlock, [2, 2, 2, 2])
        self.inplanes = 14
        self.conv1, self.bn1 = nn.Conv2d(3, 14, 7, 2, 3, bias=False), nn.BatchNorm2d(14)
        for stage, width in enumerate([14, 29, 57, 114], start=1):
            setattr(self, f"layer{stage}", self._make_layer(BasicBlock, width, 2, stride=min(stage, 2)))
        self.fc = nn.Linear(114, 5)
        self.to(memory_format=torch.channels_last)


def on_cifar() -> None:
    row("RationedHAT", [result(SPLIT_CIFAR100, "rationed-hat", expected_tasks=20, precision="bf16")], 20)
    small = replace(SPLIT_CIFAR100, network=SmallResNet)
    row("separate networks", [result(small, "independent", "separate", precision="bf16")], 20)


STUDIES: dict[str, Callable[[], None]] = {
    "mnist": on_mnist,
    "rivals": rivals,
    "ablation": ablation,
    "cifar": on_cifar,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    torch.set_num_threads(1)
    for study in parser.parse_args().studies:
        print(f"\n{study}\n")
        STUDIES[study]()
