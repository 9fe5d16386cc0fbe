import pytest

from adahat_avalanche import StabilityGapPlugin, TaskCurve, worst_case_accuracy
from tests.diagnostics.diagnosed import Scripted, numbered_tasks, still


def trained(tasks, is_right, order=None, **options):
    """Ten examples and ten steps for each task."""
    benchmark = numbered_tasks(tasks, 10)
    plugin = StabilityGapPlugin(benchmark.test_stream, **options)
    strategy = still(Scripted(is_right), plugin, train_mb_size=5, train_epochs=5)
    for task in order or range(tasks):
        strategy.train(benchmark.train_stream[task])
    return plugin.measure(strategy), strategy.model


def dipping(steps, task, position):
    """Task 0 drops to 30% two steps after the switch, and is back at 90% two steps later."""
    return position < (8 if task else {10: 10, 11: 6, 12: 3, 13: 7}.get(steps, 9))


def test_a_drop_that_is_over_by_the_end_of_the_task_is_found():
    curves, _ = trained(2, dipping)
    assert curves == [
        TaskCurve(0, [10, 11, 12, 13, 14, 16, 18, 20], [1, 0.6, 0.3, 0.7, 0.9, 0.9, 0.9, 0.9]),
        TaskCurve(1, [20], [0.8]),
    ]
    assert [curve.lowest for curve in curves] == [0.3, 0.8]
    assert worst_case_accuracy(curves) == pytest.approx(0.55)


def test_every_spaces_the_tests_evenly_from_the_switch():
    (first, _), _ = trained(2, dipping, every=3)
    assert (first.steps, first.lowest) == ([10, 13, 16, 19, 20], 0.7)


def followed_during(curves, task):
    return [curve.task for curve in curves if {10 * task, 10 * task + 1, 10 * task + 10} <= set(curve.steps)]


def test_the_previous_task_is_always_followed_and_the_others_take_turns():
    curves, _ = trained(7, dipping, max_tasks=2)
    followed = [followed_during(curves, task) for task in range(1, 7)]
    assert followed == [[0], [0, 1], [0, 2], [1, 3], [0, 4], [2, 5]]
    curves, _ = trained(7, dipping, max_tasks=None)
    assert followed_during(curves, 6) == [0, 1, 2, 3, 4, 5]


def test_a_further_task_costs_the_same_however_many_came_before():
    ten, twenty, thirty = (trained(tasks, dipping)[1].tested for tasks in (10, 20, 30))
    assert thirty - twenty == twenty - ten


def test_a_task_that_returns_starts_afresh():
    curves, _ = trained(3, dipping, order=[0, 1, 0, 2])
    assert [(curve.task, curve.steps[0], curve.lowest) for curve in curves] == [
        (1, 20, 0.8),
        (0, 30, 0.9),
        (2, 40, 0.8),
    ]
