"""Give each task the learning-rate schedule that the first one had."""

import copy
from typing import Any

from avalanche.training.plugins import LRSchedulerPlugin

from adahat_avalanche._internal.plugins.distributable import DistributablePlugin


class ScheduleRestart(DistributablePlugin):
    """Completes the reset of an `LRSchedulerPlugin`, which must come earlier in the list.

    That plugin restarts from the peak rate, from which a warm-up then climbs further with every task.
    """

    def __init__(self, scheduler: Any) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._state = copy.deepcopy(scheduler.state_dict())
        self._rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]

    @staticmethod
    def needed_by(plugin: Any) -> bool:
        resets = isinstance(plugin, LRSchedulerPlugin) and plugin.reset_scheduler and plugin.reset_lr
        return resets and not plugin.first_exp_only

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._scheduler.load_state_dict(copy.deepcopy(self._state))
        for group, rate in zip(self._scheduler.optimizer.param_groups, self._rates, strict=False):
            group["lr"] = rate
