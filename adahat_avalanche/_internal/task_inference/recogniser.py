"""The interface of a way to tell an example's task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.tasks.dispatch import Dispatcher
from adahat_avalanche._internal.tasks.method import Tensors

_COMPACT_SHARE = 0.004  # Of the shared weights' bytes: what a profile may take that nobody has asked for.

Sample = Iterable[tuple[Call, Tensor | None]]
"""Batches of a task's inputs and, if they have any, their class ids."""


class Recogniser(ABC):
    """Knows each task by its profile: statistics that are stored with the task, and hold no example."""

    most_examples: ClassVar[int]
    """How many of a task's examples are worth reading for its profile."""
    follows_training: ClassVar[bool]
    """Whether a profile depends on what the task has learned, and so has to be taken again after steps."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.store, self.network = dispatcher, dispatcher.store, dispatcher.store.network
        self.version = self.store.version
        self.profiles = {label: task.profile for label, task in self.version.tasks.items() if task.profile}

    @property
    def compact_bytes(self) -> float:
        shared = self.network.shared()
        return _COMPACT_SHARE * sum(shared[layer.weight].nbytes for layer in self.network.plan.layers)

    @abstractmethod
    def profile(self, label: int, sample: Sample, compact: bool) -> Tensors:
        """A task's profile. A `compact` one is for a task that will probably come with its label."""

    @abstractmethod
    def infer(self, call: Call) -> Tensor:
        """A task label for each example."""

    def predict(self, call: Call, least_width: int) -> tuple[Tensor, Any]:
        """Those labels, and the network's output for them, with class logits of at least this width."""
        labels = self.infer(call)
        return labels, self.dispatcher.run_mixed(call, labels, None, least_width, False)


def class_ids(ids: Tensor | None, rows: Tensor) -> Tensor:
    """The class of each of a batch's `rows`. Without such ids, all are of one class."""
    return rows.new_zeros(len(rows), dtype=torch.long) if ids is None or len(ids) != len(rows) else ids
