"""What grows with the tasks, kept so that a task's start and end do not slow down with their number."""

from typing import Self

import torch
from avalanche.models import DynamicModule
from torch import Tensor, nn

from adahat_avalanche.equations import summative_attention
from adahat_avalanche.gating.task_state import TaskState


class PerTask(nn.ModuleDict, DynamicModule):
    """A module for each task. None has a mode or adapts, so Avalanche's walks for those end here."""

    def __init__(self, modules: dict[str, nn.Module] | None = None) -> None:
        super().__init__(modules)
        self._auto_adapt = False

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self


class Tally:
    """How many tasks use each row and each gated unit. A task is counted once, when it is first seen."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._counted: list[TaskState] = []
        self._counts = torch.zeros(())

    def of(self, states: list[TaskState], without: TaskState | None) -> Tensor:
        """The counts for all rows, then for all units; 0 for no states."""
        if states[: len(self._counted)] != self._counted:  # One has been trained again, or loaded.
            self.clear()
        if new := states[len(self._counted) :]:
            counts = summative_attention(torch.stack([_flags(state) for state in new]))
            self._counted, self._counts = states, counts + self._counts.to(counts)
        return self._counts if without is None else self._counts - _flags(without).to(self._counts)


def _flags(state: TaskState) -> Tensor:
    return torch.cat([state.rows, state.units])
