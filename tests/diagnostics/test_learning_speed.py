import pytest
from scenes import on

from adahat_avalanche import LearningSpeedPlugin, TaskSpeed
from tests.diagnostics.diagnosed import Scripted, numbered_tasks, still

# For each example of task 0: right or not after its four epochs, and then during task 1.
SCRIPT = ["1111 1", "1111 1", "1111 0", "0011 1", "0101 0", "0001 0", "1110 1", "0000 1"]


def by_script(steps, task, position):
    own, later = SCRIPT[position].split()
    return task == 1 or (own[steps - 1] if steps <= 4 else later) == "1"


def test_speeds_and_what_is_remembered_follow_the_script():
    stream = numbered_tasks(2, len(SCRIPT)).train_stream
    plugin = LearningSpeedPlugin(stream)
    strategy = still(Scripted(by_script), plugin, train_mb_size=8, train_epochs=4)
    strategy.train(stream)
    assert plugin.speeds(0) == dict(enumerate([1, 1, 1, 0.5, 0.5, 0.25, 0.75, 0]))
    first, second = plugin.measure(strategy)
    assert first == TaskSpeed(
        0, examples=[1, 1, 2, 1, 3], learned=[0, 1, 2, 0, 3], remembered=[0, 0, 1, 0, 2]
    )
    assert (first.fast_remembered, first.slow_remembered) == (2 / 3, 1 / 3)
    assert (second.fast_remembered, second.slow_remembered) == (1, None)


def test_a_sample_is_spread_over_the_task_and_names_its_examples():
    stream = numbered_tasks(1, 200).train_stream
    samples = []
    for seed in (0, 1):
        plugin = LearningSpeedPlugin(stream, sample_size=21, batch_size=4, seed=seed)
        still(Scripted(lambda steps, task, n: n % 2), plugin, train_mb_size=200).train(stream)
        speeds = plugin.speeds(0)
        assert speeds == {position: position % 2 for position in speeds}
        assert len(speeds) == 21
        assert min(speeds) < 50 < 150 < max(speeds)
        samples.append(set(speeds))
    assert samples[0] != samples[1]


def test_a_task_that_is_stopped_before_its_first_epoch_has_no_speed():
    stream = numbered_tasks(1, 4).train_stream
    plugin = LearningSpeedPlugin(stream)
    strategy = still(Scripted(lambda *_: True), plugin)
    strategy.plugins.append(on("before_training_exp", lambda strategy: strategy.stop_training()))
    strategy.train(stream)
    (record,) = plugin.measure(strategy)
    assert (record.epochs, record.fast_remembered, record.slow_remembered) == (0, None, None)
    with pytest.raises(ValueError, match="No epoch of task 0"):
        plugin.speeds(0)
