"""Notice a loss that is not finite, without waiting for the device at every step."""

import math

import torch
from torch import Tensor

from adahat_avalanche._internal.tasks.store import TaskStore

_STEPS_BETWEEN_WAITS = 40


class LossWatch:
    """Undoes a task's training once one of its losses is found not to be finite."""

    def __init__(self, store: TaskStore, label: int) -> None:
        self._store, self._label = store, label
        self._unread: list[Tensor] = []

    def add(self, loss: Tensor) -> None:
        self._unread.append(loss.detach())
        if loss.is_cpu or len(self._unread) >= _STEPS_BETWEEN_WAITS:
            self.check()

    def clear(self) -> None:
        self._unread = []

    def check(self) -> None:
        """Call it before anything outlasts or shows what the latest steps did."""
        unread, self._unread = self._unread, []
        for loss in torch.hstack(unread).tolist() if len(unread) > 1 else map(float, unread):
            if not math.isfinite(loss):
                self._store.roll_back()
                raise FloatingPointError(
                    f"The loss became {loss} while training task {self._label}. This training of the task is "
                    "undone. Check the data for NaN, lower the learning rate, or clip the gradients."
                )
