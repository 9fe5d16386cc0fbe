"""The base of the plugins that keep the optimizer off the weights that other tasks claim."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from adahat_avalanche._internal.plugins.distributable import DistributablePlugin
from adahat_avalanche._internal.plugins.task_run import Protection, TaskRun
from adahat_avalanche._internal.protection.weight_decay import WeightDecay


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
    def protection(self, run: TaskRun, decay: WeightDecay) -> Protection:
        """Work out how to protect claimed weights in this run. An online task's later pieces reuse it."""

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        run, store = strategy.model.router, strategy.model.store
        store.revert_claimed_weights()  # Another plugin may have written to them.
        if self not in run.protections:
            self._shapes = {name: weight.shape for name, weight in run.task.shared.items()}
            decay = WeightDecay(run.optimizer, [run.task.state[name] for name in run.task.method.undecayed])
            run.protections[self] = self.protection(run, decay)
        protection = run.protections[self]
        run.before_step += protection.before_step
        run.after_step += [protection.decay.hand_back, *protection.after_step]
        run.scope.callback(protection.decay.hand_back)  # A step may be interrupted.
        if protection.moves_claimed and not store.version.transaction.moves_claimed:
            store.unfreeze_claimed()
        if run.task.narrowing is None:
            run.task.plan_narrowing(store.frozen())

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.model.router.piece.count == 1:  # Or it is done as the next piece begins.
            strategy.model.store.revert_claimed_weights()
