"""Strategies with diagnostics, and a network whose every answer is decided by the test."""

import torch
from avalanche.training import Naive
from scenes import benchmark_of
from torch import nn

from adahat_avalanche import LearningSpeedPlugin, LinearProbePlugin, StabilityGapPlugin


def all_three(benchmark, **options):
    train, test = benchmark.train_stream, benchmark.test_stream
    return [
        LearningSpeedPlugin(train, **options),
        StabilityGapPlugin(test, **options),
        LinearProbePlugin(train, test, **options),
    ]


def numbered_tasks(tasks, size):
    """Each input is its task and its position, and every class is 1."""
    inputs = [torch.tensor([[task, n] for n in range(size)]).float() for task in range(tasks)]
    return benchmark_of([(x, torch.ones(size).long()) for x in inputs])


class Scripted(nn.Module):
    """Right on an example of `numbered_tasks` if `is_right(steps trained, task, position)` says so."""

    def __init__(self, is_right):
        super().__init__()
        self.is_right, self.steps, self.tested = is_right, 0, 0
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        self.steps += self.training
        self.tested += 0 if self.training else len(x)
        right = [bool(self.is_right(self.steps, *example)) for example in x.long().tolist()]
        return torch.eye(2)[torch.tensor(right).long()] + 0 * self.unused


def still(net, plugin, **settings):
    """`Naive` at a learning rate of 0."""
    optimizer = torch.optim.SGD(net.parameters(), lr=0)
    return Naive(model=net, optimizer=optimizer, plugins=[plugin], evaluator=None, **settings)
