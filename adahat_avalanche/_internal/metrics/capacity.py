"""Eq. 14 as an Avalanche metric."""

import math
from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue

from adahat_avalanche._internal.metrics.publishing import publish
from adahat_avalanche._internal.plugins.protecting import ProtectingPlugin
from adahat_avalanche._internal.validation import whole_number


class NetworkCapacity(PluginMetric[float | None]):
    """Eq. 14: the mean adjustment rate of the shared weights. It is 1 where no gradient is scaled.

    It is logged after each epoch, or else after `every` so many training steps. Its logarithm goes with it,
    because Avalanche's text loggers print 1e-6 as 0.0000.
    """

    def __init__(self, every: int | None = None) -> None:
        super().__init__()
        self.every = whole_number().or_none().check("every", every)
        self.reset()

    def result(self) -> float | None:
        """The capacity that was last logged."""
        return self._capacity

    def reset(self) -> None:
        self._capacity: float | None = None

    def after_training_iteration(self, strategy: Any) -> list[MetricValue] | None:
        if self.every is not None and strategy.clock.train_iterations % self.every == 0:
            return self._measure(strategy)
        return None

    def after_training_epoch(self, strategy: Any) -> list[MetricValue] | None:
        return self._measure(strategy) if self.every is None else None

    def __str__(self) -> str:
        return type(self).__name__

    def _measure(self, strategy: Any) -> list[MetricValue]:
        scalers = (plugin for plugin in strategy.plugins if isinstance(plugin, ProtectingPlugin))
        self._capacity = capacity = next((scaler.capacity() for scaler in scalers), 1.0)
        # The name has no task in it, so that the whole run makes one curve.
        where = f"train_phase/{strategy.experience.origin_stream.name}_stream"
        return [
            *publish(self, strategy, f"{self}/{where}", capacity),
            *publish(self, strategy, f"Log10Capacity/{where}", math.log10(capacity) if capacity else None),
        ]
