"""Act right around an optimizer's step: after any plugin's clipping, and a loss scaler's unscaling."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class StepHooks:
    """Calls `before` and `after` once for each step, without gradients, from `attach` until `detach`."""

    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before, self._after = before, after
        self._handles: list[RemovableHandle] = []
        self._attachment: object = None  # A hook that an interrupt left behind belongs to an earlier one.
        self._depth = 0  # The hooks fire twice where a subclass's step calls its parent's.

    def attach(self, optimizer: Optimizer) -> None:
        self.detach()
        attachment = self._attachment = object()

        def counting(change: int) -> Callable[..., Any]:
            return lambda *_: self._count(change) if attachment is self._attachment else None

        self._handles = [
            optimizer.register_step_pre_hook(counting(1)),
            optimizer.register_step_post_hook(counting(-1)),
        ]

    def detach(self) -> None:
        self._attachment, self._depth = None, 0
        while self._handles:
            self._handles.pop().remove()

    def _count(self, change: int) -> None:
        self._depth += change
        if self._depth == max(change, 0):
            with torch.no_grad():
                (self._before if self._depth else self._after)()
