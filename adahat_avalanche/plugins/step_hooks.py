"""A base for plugins that must act right around the optimizer's step."""

from typing import Any

from avalanche.core import SupervisedPlugin
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class StepHooks(SupervisedPlugin):
    """Hooks on the optimizer come after every plugin's clipping, and after a loss scaler's unscaling."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks: list[RemovableHandle] = []

    def pre_step(self, optimizer: Optimizer) -> None: ...

    def post_step(self, optimizer: Optimizer) -> None: ...

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._unhook()  # An interrupted task leaves its hooks behind.
        self._hooks = [
            strategy.optimizer.register_step_pre_hook(lambda optimizer, *_: self.pre_step(optimizer)),
            strategy.optimizer.register_step_post_hook(lambda optimizer, *_: self.post_step(optimizer)),
        ]

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._unhook()

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
