"""Avalanche's metrics."""

from functools import partial
from typing import Any

import torch
from avalanche.evaluation.metrics import (
    AccuracyMatrixPluginMetric,
    AMCAPluginMetric,
    CumulativeForgettingPluginMetric,
    GenericExperienceForgetting,
    GenericExperienceForwardTransfer,
    TrainedExperienceAccuracy,
    TrainedExperienceTopkAccuracy,
)
from avalanche.evaluation.metrics.mac import MACPluginMetric
from avalanche.training.plugins import EvaluationPlugin

from adahat_avalanche._internal.adapters.adapter import Adapter
from adahat_avalanche._internal.adapters.plain_data import from_plain, to_plain
from adahat_avalanche._internal.adapters.stand_ins import StandIn
from adahat_avalanche._internal.structure.calls import Call

# The metrics that remember earlier experiences.
_KEPT = (
    GenericExperienceForgetting,
    GenericExperienceForwardTransfer,
    TrainedExperienceAccuracy,
    TrainedExperienceTopkAccuracy,
)
_NOT_KEPT = AccuracyMatrixPluginMetric, AMCAPluginMetric, CumulativeForgettingPluginMetric


class Evaluation(Adapter, of=[EvaluationPlugin]):
    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        self._count_one_pass()
        self.plugin.before_training(strategy, **kwargs)

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._count_one_pass()
        self.plugin.before_eval(strategy, **kwargs)

    def state(self, examples: bool) -> Any:
        return {
            name: to_plain({key: v for key, v in vars(record).items() if isinstance(v, int | dict)})
            for name, record in self._records().items()
        }

    def restore(self, state: Any, device: torch.device) -> None:
        for name, record in self._records().items():
            vars(record).update(from_plain(state.get(name, {})))

    def lost(self) -> list[str]:
        return [type(metric).__name__ for metric in self.plugin.metrics if isinstance(metric, _NOT_KEPT)]

    def _records(self) -> dict[str, Any]:
        """The metrics that remember, and the objects in which they keep their earlier values."""
        records: dict[str, Any] = {}
        for metric in filter(lambda metric: isinstance(metric, _KEPT), self.plugin.metrics):
            name, parts = type(metric).__name__, vars(metric).keys() & {"forgetting", "forward_transfer"}
            records |= {name: metric} | {f"{name}.{part}": getattr(metric, part) for part in parts}
        return records

    def _count_one_pass(self) -> None:
        for metric in self.plugin.metrics:
            if isinstance(metric, MACPluginMetric):
                vars(metric)["update"] = partial(_update_mac, metric)


@torch.no_grad()
def _update_mac(metric: Any, strategy: Any) -> None:
    """Count a pass through the plain network, and not the passes by which the task is inferred."""
    model = strategy.model
    if not hasattr(model, "store"):  # The metric has moved on to another strategy.
        return type(metric).update(metric, strategy)
    version, task = model.store.version, None
    if model.store.network.head_grows:  # Under `Naive` it would be as wide as the widest.
        task = max(version.labels, key=lambda label: version.task(label).width, default=None)
    network = model.store.prepare(task).standalone()
    type(metric).update(metric, StandIn(strategy, model=_OneTask(network)))


class _OneTask(torch.nn.Module):
    """The metric gives no task label, even to a network that wants one."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Any) -> Any:
        return Call((x,)).run(self.network)
