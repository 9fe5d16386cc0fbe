"""Work that must not grow with the number of tasks, counted and not timed."""

import cProfile
import pstats

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import PROBE, benchmark_of, blobs, build, mlp

from adahat_avalanche import HAT, AdaHAT, GatedModel, RationedHAT


@pytest.mark.parametrize("kind", [HAT, AdaHAT, RationedHAT])
def test_a_late_task_makes_no_more_calls_than_an_early_one(kind):
    strategy, calls = build(kind, train_epochs=1), []
    for experience in list(benchmark_of([blobs(0, size=8)] * 40).train_stream):
        with cProfile.Profile(builtins=False) as profile:
            strategy.train(experience)
        calls.append(pstats.Stats(profile).total_calls)
    assert min(calls[-3:]) <= max(calls[2:5]) + 20


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["finish", "abandon", "forget", "load"]), st.integers(0, 3))))
def test_usage_is_the_sum_over_the_other_tasks_whatever_came_before(history):
    torch.manual_seed(0)
    model = GatedModel(mlp(), PROBE)
    empty = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def check():
        others = [model.state_of(task) for task in model.tasks if task != model.active_task]
        rows, units = model.usage()
        assert torch.equal(rows, sum((state.rows for state in others), torch.zeros_like(rows)))
        assert torch.equal(units, sum((state.units for state in others), torch.zeros_like(units)))

    for action, task in history:
        if action == "load":
            model.load_state_dict(empty)
        elif action == "forget" and task in model.tasks:
            model.forget(task)
        else:
            model.begin_task(task, range(3))
            model.embedding.data.normal_()
            check()
            model.abandon_task() if action == "abandon" else model.finish_task(PROBE)
        check()


def test_a_model_with_tasks_still_moves_whole():
    strategy = build()
    strategy.train(benchmark_of().train_stream)
    strategy.model.to(torch.device("meta"))
    assert all(tensor.is_meta for tensor in (*strategy.model.parameters(), *strategy.model.buffers()))
