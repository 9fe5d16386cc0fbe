"""Work that must not grow with the number of tasks, counted and not timed."""

import cProfile
import pstats

import pytest
import torch
from scenes import benchmark_of, blobs, build

from adahat_avalanche import HAT, AdaHAT, RationedHAT


@pytest.mark.parametrize("kind", [HAT, AdaHAT, RationedHAT])
def test_a_late_task_makes_no_more_calls_than_an_early_one(kind):
    strategy, calls = build(kind, train_epochs=1), []
    for experience in list(benchmark_of([blobs(0, size=8)] * 40).train_stream):
        with cProfile.Profile(builtins=False) as profile:
            strategy.train(experience)
        calls.append(pstats.Stats(profile).total_calls)
    assert min(calls[-3:]) <= max(calls[2:5]) + 20


def test_a_model_with_tasks_still_moves_whole():
    strategy = build()
    strategy.train(benchmark_of().train_stream)
    strategy.model.to(torch.device("meta"))
    assert all(
        tensor.is_meta for tensor in strategy.model.state_dict().values() if tensor.dtype != torch.uint8
    )
