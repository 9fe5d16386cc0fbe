"""Which task a call of the model means, within a strategy's loop."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from adahat_avalanche._internal.model import GatedModel
from adahat_avalanche._internal.plugins import batches
from adahat_avalanche._internal.plugins.stand_ins import scores_classes
from adahat_avalanche._internal.routed_module import NO_LABEL
from adahat_avalanche._internal.structure import layouts
from adahat_avalanche._internal.structure.calls import Call, main_output, map_tensors
from adahat_avalanche._internal.task_inference.inference import ready_recogniser
from adahat_avalanche._internal.tasks.version import Version

_OTHER_CLASSES = 0.02  # The chance that evaluation leaves to the classes outside an inferred task.


class TrainingLabels:
    """The task labels for a call of the model while a task trains, from the `labels` that it gave, if any.

    They are chosen on the host, from what `on_host` gives for a tensor of the batch.
    """

    def __init__(self, label: int, strategy: Any, on_host: Callable[[Tensor], Tensor] = Tensor.cpu) -> None:
        self.label, self._strategy, self._on_host = label, strategy, on_host
        self._owners: tuple[Any, dict[int, int]] = None, {}

    def between_epochs(self, model: GatedModel, call: Call, labels: Any) -> Any:
        """By default, that of the task in training."""
        return _for_call(torch.tensor([self.label]) if labels is NO_LABEL else labels, call, model)

    def of_batch(self, model: GatedModel, call: Call, labels: Any = NO_LABEL) -> Any:
        """By default, those of the current batch, which may hold replayed examples of other tasks."""
        labels, of_batch = map_tensors(self._on_host, (labels, batches.task_labels(self._strategy)))
        if of_batch is not None and not self._are_task_labels(set(of_batch.tolist()), model):
            passed_on = isinstance(labels, Tensor) and torch.equal(labels.to(of_batch), of_batch)
            of_batch, labels = None, NO_LABEL if passed_on else labels
        if labels is NO_LABEL:
            labels = self._without_labels(model) if of_batch is None else of_batch
        return _for_call(labels, call, model)

    def _are_task_labels(self, labels: set[int], model: GatedModel) -> bool:
        """A collation may put something else last, and a subclass may give every batch the label 0."""
        if not labels <= model.store.version.labels:
            return False
        return self.label in labels or not model.infers_tasks or labels <= self._in_data

    @cached_property
    def _in_data(self) -> set[int]:
        return set(batches.labels_in(self._strategy.adapted_dataset))

    def _without_labels(self, model: GatedModel) -> Tensor:
        ids = batches.class_ids(self._strategy)
        if ids is None:
            return torch.tensor([self.label])
        if self._owners[0] is not (version := model.store.version):
            self._owners = version, _owners_of_classes(version, self.label)
        return torch.tensor([self._owners[1].get(i, self.label) for i in self._on_host(ids).tolist()])


class EvaluationRouter:
    """Answers with the current batch's task labels, or with inferred ones. An untrained task gets blanks."""

    def __init__(self, strategy: Any, infers: bool) -> None:
        self._strategy, self.infers = strategy, infers
        self._data: Any = None  # The data set that is being evaluated, with its task labels and last class.
        self._in_data: list[int] = []
        self._last_class: list[int] = []
        self._inferred: tuple[Any, Any] = None, None  # The latest batch, and its examples' tasks.

    def __call__(self, model: GatedModel, call: Call, labels: Any) -> Any:
        if labels is not NO_LABEL and getattr(labels, "ndim", 0) == 0:  # Someone has named a task.
            return model.answer(call, labels)
        if (data := self._strategy.adapted_dataset) is not self._data:
            self._data, self._in_data = data, batches.labels_in(data)
            self._last_class = batches.declared_classes(data)[-1:]
        width = self._width(model)
        if self.infers and model.known_train_tasks_labels and call.part is None:
            labels, output = ready_recogniser(model.dispatcher).predict(call, width)
            self._inferred = self._strategy.mbatch, labels
        else:
            labels = self._infer(model, call) if self.infers else self._given(labels)
            output = model.answer(call, _for_call(labels, call, model), None, width, untrained=True)
        return _with_other_classes(output, model.store.network.mask_value) if self.infers else output

    def _infer(self, model: GatedModel, call: Call) -> Tensor:
        if not model.known_train_tasks_labels:
            return torch.zeros(1)
        batch = self._strategy.mbatch
        if self._inferred[0] is not batch:  # A part may be called on features.
            self._inferred = batch, model.infer_task(Call(call.args, call.kwargs))
        return self._inferred[1]

    def _given(self, labels: Any) -> Tensor:
        of_batch = batches.task_labels(self._strategy)
        if labels is not NO_LABEL and labels is not of_batch:
            return labels
        if of_batch is not None and (len(self._in_data) > 1 or batches.names_its_labels(self._strategy)):
            return of_batch
        return torch.tensor(self._in_data[:1] or [0])

    def _width(self, model: GatedModel) -> int:
        """The least that class logits must have, for the loss to find every target among them."""
        ids, head = batches.class_ids(self._strategy), model.store.network.plan.head
        if ids is None or head is None:
            return 0
        width = 1 + max([int(ids.max()), *self._last_class])
        if width <= max(head.width, model.store.version.widest_head):
            return width
        tasks = map(model.store.version.task, model.known_train_tasks_labels)
        has_classes = any(task and task.classes is not None for task in tasks)
        return width if has_classes or scores_classes(self._strategy, ids) else 0


def _for_call(labels: Any, call: Call, model: GatedModel) -> Any:
    """A script may call the model on a batch's first examples, or on several views of it, end to end."""
    layout = model.store.network.plan.layout
    if not isinstance(labels, Tensor) or labels.ndim != 1 or layout == "unknown":
        return labels
    size = layouts.count(call, layout)
    return labels if len(labels) == size else labels.repeat(math.ceil(size / len(labels)))[:size]


def _owners_of_classes(version: Version, label: int) -> dict[int, int]:
    """In batches without task labels, an example of a class that the task lacks is replayed from another."""
    owners: dict[int, int] = {}
    for owner, task in reversed([*version.finished.items(), (label, version.task(label))]):
        if task is None or task.classes is None:
            break
        owners = dict.fromkeys(task.classes.cpu().nonzero().flatten().tolist(), owner) | owners
    return owners


def _with_other_classes(output: Any, mask_value: float) -> Any:
    """An inferred task may be the wrong one, and a logit of -1000 on the target would swamp the mean loss."""
    logits = main_output(output)
    if logits.ndim != 2 or not (absent := logits == mask_value).any():
        return output
    share = (_OTHER_CLASSES / absent.sum(1, keepdim=True).clamp(min=1)).log()
    below_best = torch.minimum(logits.logsumexp(1, keepdim=True) + share, logits.amax(1, keepdim=True) - 1)
    return map_tensors(lambda t: torch.where(absent, below_best.to(t), t) if t is logits else t, output)
