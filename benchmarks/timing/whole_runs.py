"""Runs of many tasks that test all seen tasks after each, with Avalanche's default evaluator."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from avalanche.benchmarks import PermutedMNIST, SplitMNIST
from avalanche.training import EWC, LwF, Naive
from torch import nn
from torch.nn.functional import cross_entropy

from adahat_avalanche import AdaHAT, FastDataPlugin, SparseHAT, batches
from adahat_avalanche._internal.experiments.networks import paper_mlp
from timing.turns import show, totals

BATCH_SIZE, EPOCHS = 128, 2


def run(
    kind: Callable[..., Any],
    benchmark: Any,
    accuracies: list[float],
    network: Callable[[int], nn.Module] = paper_mlp,
) -> Iterator[float]:
    """Yields each task's seconds, and at the end adds the average accuracy to `accuracies`."""
    torch.manual_seed(0)
    net = network(28 * 28)
    strategy = kind(
        model=net,
        optimizer=torch.optim.Adam(net.parameters(), lr=1e-3),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=BATCH_SIZE,
        eval_mb_size=BATCH_SIZE,
        train_epochs=EPOCHS,
    )
    for task in range(len(benchmark.train_stream)):
        torch.manual_seed(task)  # The other contenders have drawn numbers meanwhile.
        start = time.perf_counter()
        strategy.train(benchmark.train_stream[task])
        metrics = strategy.eval(benchmark.test_stream[: task + 1])
        yield time.perf_counter() - start
    accuracies.append([value for name, value in metrics.items() if "Top1_Acc_Stream" in name][-1])


def bare_loop(benchmark: Any) -> Iterator[float]:
    """The same steps and tests, ungated, with fused Adam. Making the tensors is not timed."""

    def tensors(experience: Any) -> list[torch.Tensor]:
        return next(iter(batches(experience.dataset, len(experience.dataset))))[:2]

    net = paper_mlp(28 * 28)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3, fused=True)
    tests = []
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
        yield time.perf_counter() - start


def with_fast_data(kind: Callable[..., Any]) -> Callable[..., Any]:
    return partial(kind, plugins=[FastDataPlugin()])


def permuted_mnist() -> None:
    benchmark, accuracies = PermutedMNIST(20, return_task_id=True, seed=0), []
    strategies = (run(kind, benchmark, accuracies) for kind in (Naive, AdaHAT, SparseHAT))
    naive, adahat, sparse, bare = totals(*strategies, bare_loop(benchmark))
    show("`AdaHAT`", adahat, "`Naive`", naive, faster=True)
    show("`SparseHAT`", sparse, "`Naive`", naive, faster=True)
    show("The bare loop", bare, "`Naive`", naive, faster=True)
    _show_accuracies(accuracies)


def baselines() -> None:
    benchmark, accuracies = PermutedMNIST(5, return_task_id=True, seed=0), []
    for kind in (partial(EWC, ewc_lambda=100), partial(LwF, alpha=1, temperature=2)):
        fast, stock = totals(*(run(each, benchmark, accuracies) for each in (with_fast_data(kind), kind)))
        show(f"`{kind.func.__name__}` with `FastDataPlugin`", fast, "without", stock, faster=True)
    _show_accuracies(accuracies)


def unrecognised() -> None:
    transforms = {"train_transform": torch.tanh, "eval_transform": torch.tanh}
    benchmark = SplitMNIST(5, return_task_id=True, seed=0, class_ids_from_zero_in_each_exp=True, **transforms)
    kinds = Naive, with_fast_data(Naive), AdaHAT
    thrice = (chain(*(run(kind, benchmark, []) for _ in range(3))) for kind in kinds)
    naive, with_plugin, adahat = (seconds / 3 for seconds in totals(*thrice))
    show("`Naive` with `FastDataPlugin`, unrecognised transform", with_plugin, "without", naive)
    show("`AdaHAT`, unrecognised transform", adahat, "`Naive`", naive)


def _show_accuracies(accuracies: list[float]) -> None:
    print("The strategies' average accuracies:", *(f"{accuracy:.2%}" for accuracy in accuracies))
