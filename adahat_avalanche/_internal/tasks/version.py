"""The tasks of a model at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any

from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.tasks.finished import FinishedTask
from adahat_avalanche._internal.tasks.method import Tensors
from adahat_avalanche._internal.tasks.training import TaskInTraining
from adahat_avalanche._internal.tasks.working_copy import Savepoint


@dataclass(frozen=True)
class Version:
    """A model's tasks at one moment. It is replaced whole, so no interrupt or thread meets half a change.

    Args:
        usage: The sum of the finished tasks' claims and the pretrained layers'.
        training: A task that has begun and is not finished. Without a transaction, it waits to train on.
        transaction: There for as long as a strategy's `train` runs.
        origin: The `per_task` tensors before any task. On a pretrained network, each task starts from them.
        pretrained_weights: The pretrained weights as they came, kept once a task may have moved them.
    """

    usage: Claims
    finished: Mapping[int, FinishedTask] = field(default_factory=dict)
    training: TaskInTraining | None = None
    transaction: Transaction | None = None
    origin: Tensors = field(default_factory=dict)
    pretrained_weights: Tensors = field(default_factory=dict)

    @cached_property
    def tasks(self) -> Mapping[int, FinishedTask | TaskInTraining]:
        """All tasks by label, finished or not. One that has returned counts as the task in training."""
        return {**self.finished, self.training.label: self.training} if self.training else self.finished

    @cached_property
    def labels(self) -> set[int]:
        return set(self.tasks)

    @cached_property
    def widest_head(self) -> int:
        tasks = *self.finished.values(), *([self.training] if self.training else [])
        return max(map(attrgetter("width"), tasks), default=0)

    def task(self, label: int) -> FinishedTask | TaskInTraining | None:
        return self.tasks.get(label)

    def finished_task(self, label: int) -> FinishedTask:
        if label not in self.finished:
            raise ValueError(
                f"Task {label} has not been trained; the trained tasks are {list(self.finished)}. Train it "
                "with one of this library's strategies, or with its plugins in another strategy."
            )
        return self.finished[label]


@dataclass(frozen=True)
class Transaction:
    """The model as of the last commit, or of the start of `train`. A rollback returns to it.

    Args:
        snapshot: The shared tensors, which finished tasks read.
        settings: The modules' plain attributes, which they read too.
        moves_claimed: Whether the task in training may move claimed weights, as under AdaHAT. Finished
            tasks then read the working copy, and a commit takes all of it.
    """

    version: Version
    snapshot: Tensors
    settings: Mapping[str, Any]
    savepoint: Savepoint
    moves_claimed: bool = False
