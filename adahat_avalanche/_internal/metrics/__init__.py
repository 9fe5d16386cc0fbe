"""The paper's metrics, for an `EvaluationPlugin`."""

from adahat_avalanche._internal.metrics.accuracy import (
    AverageAccuracy,
    BackwardTransfer,
    ForgettingRatio,
    ForwardTransfer,
)
from adahat_avalanche._internal.metrics.capacity import NetworkCapacity

__all__ = ["AverageAccuracy", "BackwardTransfer", "ForgettingRatio", "ForwardTransfer", "NetworkCapacity"]
