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
        self._in_step = False

    def pre_step(self, optimizer: Optimizer) -> None: ...

    def post_step(self, optimizer: Optimizer) -> None: ...

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._unhook()  # An interrupted task leaves its hooks behind.
        self._hooks = [
            strategy.optimizer.register_step_pre_hook(lambda optimizer, *_: self._enter(optimizer)),
            strategy.optimizer.register_step_post_hook(lambda optimizer, *_: self._leave(optimizer)),
        ]

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._unhook()

    def _enter(self, optimizer: Optimizer) -> None:
        if not self._in_step:  # The hooks fire twice where a subclass's step calls its parent's.
            self._in_step = True
            self.pre_step(optimizer)

    def _leave(self, optimizer: Optimizer) -> None:
        self._in_step = False
        self.post_step(optimizer)

    def _unhook(self) -> None:
        self._in_step = False
        while self._hooks:
            self._hooks.pop().remove()
