"""The learning rate of one step: the user's schedule if there is one, and otherwise the method's."""

from typing import Any

from avalanche.training.plugins import LRSchedulerPlugin
from torch import Tensor
from torch.optim import Optimizer


def peak_rate(group: dict[str, Any]) -> float:
    """A parameter group's highest learning rate, which a scheduler notes there as it is built."""
    return max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr"))


def peak_rates(optimizer: Optimizer) -> dict[Tensor, float]:
    return {parameter: peak_rate(group) for group in optimizer.param_groups for parameter in group["params"]}


def trained_by(optimizer: Optimizer) -> set[Tensor]:
    """Its parameters, but for the groups that a rate of 0 freezes while others train."""
    moving = [group for group in optimizer.param_groups if peak_rate(group)] or optimizer.param_groups
    return {parameter for group in moving for parameter in group["params"] if parameter.requires_grad}


class Pace:
    """Scales a strategy's learning rates for the length of one step."""

    def __init__(self, strategy: Any) -> None:
        self._optimizer = strategy.optimizer
        groups = self._optimizer.param_groups
        self._peak = max(map(peak_rate, groups))
        self._scheduled = any("initial_lr" in group for group in groups) or any(
            isinstance(plugin, LRSchedulerPlugin) for plugin in strategy.plugins
        )
        self._users_rates: list[tuple[dict[str, Any], Any]] = []

    def scale(self, factor: float) -> None:
        """Multiply the rates by `factor`, unless they are scheduled."""
        self.restore()
        if factor != 1 and not self._scheduled:
            self._users_rates = [(group, group["lr"]) for group in self._groups]
            for group, rate in self._users_rates:
                group["lr"] = rate * factor

    def share_of_peak(self) -> float:
        """The rate as it is now, over the highest so far."""
        rate = max((float(group["lr"]) for group in self._groups), default=1.0)
        self._peak = max(self._peak, rate)
        return rate / self._peak if rate else 0.0

    def restore(self) -> None:
        for group, rate in self._users_rates:
            group["lr"] = rate
        self._users_rates = []

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for group in self._optimizer.param_groups if group.get("lr") is not None]
