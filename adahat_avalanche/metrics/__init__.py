"""The paper's metrics, for an `EvaluationPlugin`."""

from adahat_avalanche.metrics.accuracy import (
    AverageAccuracy,
    BackwardTransfer,
    ForgettingRatio,
    ForwardTransfer,
)
from adahat_avalanche.metrics.capacity import NetworkCapacity

__all__ = ["AverageAccuracy", "BackwardTransfer", "ForgettingRatio", "ForwardTransfer", "NetworkCapacity"]
