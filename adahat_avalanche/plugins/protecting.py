"""The base of the plugins that keep the optimizer off the weights that other tasks claim."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from adahat_avalanche.plugins.distributable import DistributablePlugin
from adahat_avalanche.plugins.task_run import TaskRun
from adahat_avalanche.protection.weight_decay import WeightDecay


class ProtectingPlugin(DistributablePlugin):
    """Makes a task learn around the claimed weights, and tells the transaction whether they may move."""

    def __init__(self) -> None:
        super().__init__()
        self._rates: dict[str, Tensor] = {}
        self._shapes: dict[str, torch.Size] = {}

    def rates(self) -> dict[str, Tensor]:
        """The rate of every shared weight and bias at the latest training step; empty before the first."""
        return {name: rate.expand(self._shapes[name]) for name, rate in self._rates.items()}

    def capacity(self) -> float:
        """Eq. 14: the mean of `rates`, which is 1 while nothing is protected."""
        rates = self.rates().values()
        total = sum(float(rate.sum(dtype=torch.float32)) for rate in rates)
        return total / sum(rate.numel() for rate in rates) if rates else 1.0

    @abstractmethod
    def protect(self, run: TaskRun, decay: WeightDecay) -> bool:
        """Add to what the run does around each step, and return whether steps may move claimed weights."""

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        run, store = strategy.model.router, strategy.model.store
        store.revert_claimed_weights()  # Another plugin may have written to them.
        self._shapes = {name: weight.shape for name, weight in run.task.shared.items()}
        decay = WeightDecay(strategy.optimizer, [run.task.state[name] for name in run.task.method.undecayed])
        run.after_step.append(decay.hand_back)
        run.scope.callback(decay.hand_back)  # A step may be interrupted.
        if self.protect(run, decay):
            store.unfreeze_claimed()
        run.task.plan_narrowing(store.frozen())

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        strategy.model.store.revert_claimed_weights()
