"""Which task a call of the model means, within a strategy's loop."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from adahat_avalanche.model import NO_LABEL, GatedModel
from adahat_avalanche.plugins import batches, streams
from adahat_avalanche.structure.calls import Call, main_output, map_tensors

_OTHER_CLASSES = 0.02  # The chance that evaluation leaves to the classes outside an inferred task.


class TaskRouter:
    """Between batches: a call without a label is one of the task that is being trained."""

    def __init__(self, label: int) -> None:
        self.label = label

    def __call__(self, model: GatedModel, call: Call, labels: Any) -> Any:
        return model.answer(call, self.labels(model, call) if labels is NO_LABEL else labels)

    def labels(self, model: GatedModel, call: Call) -> Tensor:
        return torch.full((call.size,), self.label)


class TrainingRouter(TaskRouter):
    """Within an epoch: it is one of the current batch, which may hold replayed examples of other tasks."""

    def __init__(self, label: int, strategy: Any) -> None:
        super().__init__(label)
        self._strategy = strategy

    def labels(self, model: GatedModel, call: Call) -> Tensor:
        labels = batches.task_labels(self._strategy)
        if labels is None and (ids := batches.class_ids(self._strategy)) is not None:
            labels = _by_class(model, self.label, ids)
        return super().labels(model, call) if labels is None else _for_call(labels, call)


class EvaluationRouter:
    """It is one of the current batch, unless tasks are inferred. An untrained task gets blank outputs."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._declared: Callable[[int], list[int]] = lru_cache(1)(
            lambda _: batches.declared_classes(strategy.adapted_dataset)
        )

    def __call__(self, model: GatedModel, call: Call, labels: Any) -> Any:
        if labels is not NO_LABEL and getattr(labels, "ndim", 0) == 0:  # Someone has named a task.
            return model.answer(call, labels)
        if model.infers_tasks:
            labels = (
                model.infer_task(Call(call.args, call.kwargs))
                if model.known_train_tasks_labels
                else torch.zeros(call.size)
            )
        elif labels is NO_LABEL:
            labels = batches.task_labels(self._strategy)
            if labels is None:
                labels = torch.tensor(streams.labels_in(self._strategy.experience.dataset)[:1] or [0])
            labels = _for_call(labels, call)
        output = model.answer(call, labels, self._width(), untrained=True)
        return _with_other_classes(output, model.store.network.mask_value) if model.infers_tasks else output

    def _width(self) -> int:
        """The least that class logits must have, for the loss to find every target among them."""
        if (ids := batches.class_ids(self._strategy)) is None:
            return 0
        return 1 + max([int(ids.max()), *self._declared(id(self._strategy.adapted_dataset))[-1:]])


def _for_call(labels: Tensor, call: Call) -> Tensor:
    """A metric may call the model on the batch's first example alone."""
    return labels if call.has_examples(len(labels)) else labels[:1].expand(call.size)


def _by_class(model: GatedModel, label: int, ids: Tensor) -> Tensor:
    """In batches without task labels, an example of a class that the task lacks is replayed from another."""
    labels, version = torch.full_like(ids, label), model.store.version
    tasks = [*version.finished.items(), (label, version.task(label))]
    for owner, task in reversed(tasks):
        if task is None or task.classes is None or len(ids) == 0:
            break
        known = torch.isin(ids, task.classes.nonzero())
        labels, ids = labels.masked_fill(known, owner), ids.masked_fill(known, -1)
        if (ids < 0).all():
            break
    return labels


def _with_other_classes(output: Any, mask_value: float) -> Any:
    """An inferred task may be the wrong one, and a logit of -1000 on the target would swamp the mean loss."""
    logits = main_output(output)
    if logits.ndim != 2 or not (absent := logits == mask_value).any():
        return output
    share = (_OTHER_CLASSES / absent.sum(1, keepdim=True).clamp(min=1)).log()
    below_best = torch.minimum(logits.logsumexp(1, keepdim=True) + share, logits.amax(1, keepdim=True) - 1)
    return map_tensors(lambda t: torch.where(absent, below_best.to(t), t) if t is logits else t, output)
