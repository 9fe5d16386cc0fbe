"""Time the strategies against Avalanche's `Naive` and a bare PyTorch loop. Run it on idle cores.

python benchmarks/speed.py [--only permuted-mnist | --only steps] [--tasks N]
"""

import argparse
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from resource import RUSAGE_SELF, getrusage
from typing import Any

import torch
from avalanche.benchmarks import PermutedMNIST, tensors_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.models import VisionTransformer, resnet18

from adahat_avalanche import AdaHAT
from adahat_avalanche.data import batches
from adahat_avalanche.experiments.networks import paper_mlp

BATCH_SIZE, EPOCHS = 128, 2
benchmark: Any = None  # Built once, and inherited by each contender's process.


def time_strategy(kind: Any) -> float:
    """Train each task, then test all seen so far, with Avalanche's default evaluator and progress bars."""
    net = paper_mlp(28 * 28)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        start = time.perf_counter()
        optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
        strategy = kind(model=net, optimizer=optimizer, train_mb_size=BATCH_SIZE, train_epochs=EPOCHS)
        for seen, experience in enumerate(benchmark.train_stream, start=1):
            strategy.train(experience)
            strategy.eval(benchmark.test_stream[:seen])
        return time.perf_counter() - start


def time_bare_loop() -> float:
    """The same steps and tests, ungated, with fused Adam. Making the tensors is not timed."""

    def tensors(experience: Any) -> list[torch.Tensor]:
        return next(iter(batches(experience.dataset, len(experience.dataset))))[:2]

    net = paper_mlp(28 * 28)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3, fused=True)
    tests, seconds = [], 0.0
    for train, test in zip(benchmark.train_stream, benchmark.test_stream, strict=True):
        x, y = tensors(train)
        tests.append(tensors(test))
        start = time.perf_counter()
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(x)).split(BATCH_SIZE):
                optimizer.zero_grad()
                cross_entropy(net(x[batch]), y[batch]).backward()
                optimizer.step()
        with torch.no_grad():
            for x, y in tests:
                pairs = zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True)
                sum(int((net(inputs).argmax(1) == labels).sum()) for inputs, labels in pairs)
        seconds += time.perf_counter() - start
    return seconds


def with_peak_memory(contender: Callable[[], float], threads: int) -> tuple[float, float]:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    return contender(), getrusage(RUSAGE_SELF).ru_maxrss / 2**20


def permuted_mnist(tasks: int) -> None:
    global benchmark
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A process that has started its thread pool cannot be forked.
    benchmark = PermutedMNIST(tasks, return_task_id=True, seed=0)
    contenders = {
        "Naive": partial(time_strategy, Naive),
        "AdaHAT": partial(time_strategy, AdaHAT),
        "bare loop": time_bare_loop,
    }
    print(f"\nPermuted MNIST, {tasks} tasks\n{'':10}{'seconds':>9}{'speed-up':>10}{'peak GB':>9}")
    measured = {}
    for name, contender in contenders.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:  # for its own peak
            measured[name], memory = process.submit(with_peak_memory, contender, threads).result()
        speed_up = measured["Naive"] / measured[name]
        print(f"{name:10}{measured[name]:9.1f}{speed_up:9.1f}x{memory:9.2f}", flush=True)
    torch.set_num_threads(threads)


class StepTimer(SupervisedPlugin):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def steps() -> None:
    """Median steps on 64 images of 32 × 32, gated and not. The two take turns, task by task."""
    networks: dict[str, Callable[[], nn.Module]] = {
        "ResNet-18": lambda: resnet18(num_classes=5),
        "ResNet-18, channels last": lambda: resnet18(num_classes=5).to(memory_format=torch.channels_last),
        "ViT, 4 layers of 128": lambda: VisionTransformer(32, 4, 4, 4, 128, 256, num_classes=5),
    }
    data = [(torch.randn(640, 3, 32, 32), torch.arange(640) % 5)] * 4
    stream = tensors_benchmark(data, data, task_labels=range(len(data))).train_stream
    print(f"\n{'One training step':26}{'Naive ms':>9}{'AdaHAT ms':>11}{'ratio':>7}")
    for name, build in networks.items():
        timers, strategies = [StepTimer(), StepTimer()], []
        for kind, timer in zip((Naive, AdaHAT), timers, strict=True):
            net = build()
            optimizer = torch.optim.Adam(net.parameters(), fused=True)
            settings = {"train_mb_size": 64, "evaluator": None, "plugins": [timer]}
            strategies.append(kind(model=net, optimizer=optimizer, **settings))
        for experience in stream:
            for strategy in strategies:
                strategy.train(experience)
        ungated, gated = (1000 * statistics.median(timer.seconds[10:]) for timer in timers)
        print(f"{name:26}{ungated:9.1f}{gated:11.1f}{gated / ungated:7.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["permuted-mnist", "steps"])
    parser.add_argument("--tasks", type=int, default=20)
    arguments = parser.parse_args()
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    if arguments.only != "steps":
        permuted_mnist(arguments.tasks)
    if arguments.only != "permuted-mnist":
        steps()
