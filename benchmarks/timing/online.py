"""An online stream, in which each call of `train` gets ten examples."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from avalanche.benchmarks import PermutedMNIST
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.training import Naive

from adahat_avalanche import AdaHAT, RationedHAT, SparseHAT
from adahat_avalanche._internal.experiments.benchmarks import with_fewer_examples
from adahat_avalanche._internal.experiments.networks import paper_mlp
from timing.turns import seconds, show, totals

_PIECE, _PER_CLASS = 10, 150


def run(kind: Callable[..., Any], benchmark: Any, at_once: bool) -> Iterator[float]:
    torch.manual_seed(0)
    net = paper_mlp(28 * 28)
    strategy = kind(model=net, optimizer=torch.optim.Adam(net.parameters()), train_mb_size=_PIECE)
    for experience in benchmark.train_stream:
        pieces = list(split_online_stream([experience], _PIECE, access_task_boundaries=True))
        yield sum(seconds(partial(strategy.train, given)) for given in ([pieces] if at_once else pieces))


def pieces_of_ten() -> None:
    benchmark = with_fewer_examples(PermutedMNIST(2, return_task_id=True, seed=0), _PER_CLASS)
    kinds = AdaHAT, RationedHAT, SparseHAT
    for way, at_once in {"one call for a task's pieces": True, "a call for each piece": False}.items():
        naive, *ours = totals(*(run(kind, benchmark, at_once) for kind in (Naive, *kinds)))
        for kind, time in zip(kinds, ours, strict=True):
            show(f"`{kind.__name__}`, {way}", time, "`Naive`", naive)
