"""The base of the plugins that keep the optimizer off the weights that other tasks claim."""

from abc import abstractmethod
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from adahat_avalanche.protection.step_hooks import StepHooks
from adahat_avalanche.protection.weight_decay import WeightDecay
from adahat_avalanche.tasks.store import TaskStore
from adahat_avalanche.tasks.training import TaskInTraining

# From a fresh state and without decay, these leave a weight exactly as it is while its gradient is 0.
STILL_AT_ZERO = (SGD, Adam, AdamW)


class ProtectingPlugin(SupervisedPlugin):
    """The transaction protects finished tasks in any case. This makes the new one learn around them."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks = StepHooks(self.protect_before_step, self.protect_after_step)
        self._decay: WeightDecay | None = None
        self._rates: dict[str, Tensor] = {}
        self._shapes: dict[str, torch.Size] = {}

    def rates(self) -> dict[str, Tensor]:
        """The rate of every shared weight and bias at the latest training step; empty before the first."""
        return {name: rate.expand(self._shapes[name]) for name, rate in self._rates.items()}

    def capacity(self) -> float:
        """Eq. 14: the mean of `rates`, which is 1 while nothing is protected."""
        rates = self.rates().values()
        total = sum(float(rate.sum(dtype=torch.float64)) for rate in rates)
        return total / sum(rate.numel() for rate in rates) if rates else 1.0

    @abstractmethod
    def prepare(self, strategy: Any, task: TaskInTraining, decay: WeightDecay) -> bool:
        """Get ready for the task's steps, and return whether they may move claimed weights."""

    @abstractmethod
    def protect_before_step(self) -> None: ...

    @abstractmethod
    def protect_after_step(self) -> None: ...

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.release()
        store: TaskStore = strategy.model.store
        task = store.version.training
        assert task is not None
        store.revert_claimed_weights()  # Another plugin may have written to them.
        self._shapes = {name: weight.shape for name, weight in task.shared.items()}
        self._decay = WeightDecay(strategy.optimizer, [task.state[name] for name in task.method.undecayed])
        if self.prepare(strategy, task, self._decay):
            store.allow_forgetting()
        task.skip_needless_work(store.frozen())
        self._hooks.attach(strategy.optimizer)

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        strategy.model.store.revert_claimed_weights()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.release()

    def release(self) -> None:
        """Leave the optimizer as the user built it, even in the middle of a step."""
        self._hooks.detach()
        if self._decay is not None:
            self._decay.hand_back()
