import pytest
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.training.plugins import LRSchedulerPlugin
from scenes import benchmark_of, build, mlp, on
from torch import optim

from adahat_avalanche import HAT, GatedStrategy, Method, RationedHAT, SparseHAT
from adahat_avalanche._internal.experiments.baselines import Baseline
from adahat_avalanche._internal.experiments.baselines.taper import Taper

STREAM = benchmark_of().train_stream
TAPERED = [1, 1, 1, 1, 1, 1, 0.875, 0.625, 0.375, 0.125]


class Noting(optim.Optimizer):
    """It notes the rate of each step, and is interrupted at step `last`."""

    def __init__(self, parameters, last=None):
        super().__init__(parameters, {"lr": 1.0})
        self.rates, self.last = [], last

    def step(self, closure=None):
        self.rates.append(self.param_groups[0]["lr"])
        if len(self.rates) == self.last:
            raise KeyboardInterrupt


def in_ten_steps(kind, last=None, **settings):
    return build(kind, net := mlp(), Noting(net.parameters(), last), train_mb_size=10, **settings)


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        (SparseHAT, {}, TAPERED),
        (RationedHAT, {}, TAPERED),
        (Baseline, {"plugins": [Taper()]}, TAPERED),
        (RationedHAT, {"taper": False}, [1] * 10),
        (HAT, {}, [1] * 10),
    ],
)
def test_the_rate_falls_in_each_task_and_is_the_users_again_afterwards(kind, settings, expected):
    strategy = in_ten_steps(kind, **settings)
    strategy.train(STREAM[:2])
    assert strategy.optimizer.rates == pytest.approx(2 * expected)
    assert strategy.optimizer.param_groups[0]["lr"] == 1


@pytest.mark.parametrize("kind", [SparseHAT, RationedHAT])
def test_the_users_scheduler_takes_the_place_of_the_taper(kind):
    strategy = in_ten_steps(kind)
    strategy.plugins.append(LRSchedulerPlugin(optim.lr_scheduler.StepLR(strategy.optimizer, 1, 0.5)))
    strategy.train(STREAM[0])
    assert strategy.optimizer.rates == [1] * 5 + [0.5] * 5


def test_an_interrupt_within_a_tapered_step_leaves_the_users_rate():
    strategy = in_ten_steps(SparseHAT, last=9)
    with pytest.raises(KeyboardInterrupt):
        strategy.train(STREAM[0])
    assert strategy.optimizer.param_groups[0]["lr"] == 1


def test_a_task_in_pieces_is_tapered_once():
    strategy = in_ten_steps(SparseHAT)
    strategy.train(split_online_stream(STREAM[:1], 10, access_task_boundaries=True))
    assert strategy.optimizer.rates == pytest.approx(TAPERED)


def test_a_methods_pace_follows_a_schedule_that_is_written_by_hand():
    class NotingPace(Method):
        def own_step(self, state, progress, pace):
            paces.append(pace)

    def schedule(strategy):
        strategy.optimizer.param_groups[0]["lr"] = 0.1**strategy.clock.train_exp_epochs

    paces, plugins = [], [on("before_training_epoch", schedule)]
    in_ten_steps(GatedStrategy, method=NotingPace(), plugins=plugins).train(STREAM[:2])
    assert paces == pytest.approx(2 * ([1] * 5 + [0.1] * 5))
