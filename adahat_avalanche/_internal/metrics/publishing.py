"""Hands a metric's value to Avalanche's loggers."""

from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue


def publish(metric: PluginMetric, strategy: Any, name: str, value: float | None) -> list[MetricValue]:
    """What a callback returns to log `value`. `None` withdraws the last value, which no longer holds."""
    if value is None:
        strategy.evaluator.last_metric_results.pop(name, None)
        return []
    return [MetricValue(metric, name, float(value), strategy.clock.train_iterations)]
