import io

import pytest
import torch
from avalanche.logging import TensorboardLogger, TextLogger
from avalanche.models import MTSimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from adahat_avalanche import HAT, HATConstAlpha, permuted_digits
from adahat_avalanche._internal.metrics import NetworkCapacity
from adahat_avalanche._internal.plugins.gradient_scaling import GradientScalingPlugin

NAME = "NetworkCapacity/train_phase/train_stream"


def train(kind, metric, loggers=(), plugins=()):
    torch.manual_seed(0)
    model = MTSimpleMLP(input_size=64, hidden_size=16)
    strategy = kind(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        train_mb_size=300,  # Five steps a task.
        plugins=list(plugins),
        evaluator=EvaluationPlugin(metric, loggers=list(loggers)),
    )
    strategy.train(permuted_digits(2).train_stream)
    return strategy


def test_capacity_falls_from_one_to_the_mean_rate():
    metric = NetworkCapacity()
    strategy = train(HAT, metric)
    (scaler,) = (plugin for plugin in strategy.plugins if isinstance(plugin, GradientScalingPlugin))
    mean_rate = torch.cat([rate.flatten() for rate in scaler.rates().values()]).mean().item()
    assert strategy.evaluator.get_all_metrics()[NAME] == ([5, 10], [1.0, pytest.approx(mean_rate)])
    assert 0 < metric.result() < 1


def test_a_strategy_that_scales_nothing_has_full_capacity():
    strategy = train(Naive, NetworkCapacity(every=4))
    assert strategy.evaluator.get_all_metrics()[NAME] == ([0, 4, 8], [1.0] * 3)


def test_a_tiny_capacity_is_readable_in_text_and_in_tensorboard(tmp_path, monkeypatch):
    monkeypatch.setattr(GradientScalingPlugin, "capacity", lambda self: 1e-6)
    text, board = io.StringIO(), TensorboardLogger(tmp_path)
    train(HATConstAlpha, NetworkCapacity(), [TextLogger(text), board])
    board.writer.flush()
    assert "Log10Capacity/train_phase/train_stream = -6.0000" in text.getvalue()
    events = EventAccumulator(str(tmp_path)).Reload().Scalars(NAME)
    assert [event.value for event in events] == pytest.approx([1e-6] * 2)


def test_an_exhausted_network_has_no_logarithm(monkeypatch):
    capacities = iter([1.0, 0.0])
    monkeypatch.setattr(GradientScalingPlugin, "capacity", lambda self: next(capacities))
    assert train(HAT, NetworkCapacity()).evaluator.get_last_metrics() == {NAME: 0.0}


@pytest.mark.parametrize("every", [0, -1, 0.5])
def test_a_bad_interval_is_refused(every):
    with pytest.raises(ValueError, match="every must be a whole number of at least 1"):
        NetworkCapacity(every)
