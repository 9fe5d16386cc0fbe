"""Read an experience as the strategy itself would, with its own loader, unpacking and `forward`."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from adahat_avalanche.data import accelerate, distinct
from adahat_avalanche.plugins.fast_data import FastDataPlugin
from adahat_avalanche.randomness import preserved_randomness, reseed
from adahat_avalanche.structure.calls import Call

Batch = tuple[Call, Tensor | None]  # The network's arguments, and the targets if they are class ids.
_UNREADABLE = (AssertionError, AttributeError, IndexError, KeyError, TypeError)


def sample_batches(
    strategy: Any, experience: Any, dataset: Any, count: int, options: dict[str, Any]
) -> list[Batch]:
    """Batches of about `count` examples from all over `dataset`, always the same ones.

    Neither the strategy nor the random generators notice. `options` are those given to `train` or `eval`.
    """
    if len(dataset) > count:
        chosen = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[:count]
        dataset = dataset.subset(chosen.tolist())
    batches, seen = [], 0
    with preserved_randomness(), torch.no_grad():
        reseed(0)
        for stand_in in _loading(strategy, experience, dataset, options):
            batches.append((_call_of(stand_in), class_ids(stand_in)))
            if (seen := seen + batches[-1][0].size) >= count:
                break
    return batches


def classes_of(
    strategy: Any, experience: Any, sample: list[Batch], options: dict[str, Any]
) -> list[int] | None:
    """The class ids among an experience's targets, or None if its targets are something else."""
    if any(ids is None for _, ids in sample):
        return None
    seen = {label for _, ids in sample if ids is not None for label in ids.tolist()}
    if not seen <= set(classes := declared_classes(experience.dataset)):  # A transform may rewrite them.
        with preserved_randomness():
            batches = map(class_ids, _loading(strategy, experience, experience.dataset.train(), options))
            classes = sorted({label for ids in batches if ids is not None for label in ids.tolist()})
    return [label for label in classes if label >= 0] or None  # A negative one is ignored by the loss.


def declared_classes(dataset: Any) -> list[int]:
    """The data set's `targets`, if it has any that are whole numbers."""
    with suppress(Exception):
        return distinct(dataset.targets)
    return []


def class_ids(strategy: Any) -> Tensor | None:
    """The current batch's targets, if they are one whole number for each example."""
    return _whole_numbers(strategy, "mb_y")


def task_labels(strategy: Any) -> Tensor | None:
    """The current batch's task labels, if it has any."""
    attribute = getattr(strategy.adapted_dataset, "targets_task_labels", None)
    in_batches = attribute is not None and getattr(attribute, "use_in_getitem", True)
    return _whole_numbers(strategy, "mb_task_id") if in_batches else None


def _whole_numbers(strategy: Any, name: str) -> Tensor | None:
    with suppress(*_UNREADABLE):  # A subclass need not say where they are in a batch of its own.
        values = getattr(strategy, name)
        if values.ndim == 1 and not values.is_floating_point() and values.dtype is not torch.bool:
            return values
    return None


def _loading(strategy: Any, experience: Any, dataset: Any, options: dict[str, Any]) -> Iterator[Any]:
    """A copy of the strategy that holds each batch in turn."""
    stand_in = copy.copy(strategy)
    stand_in.experience, stand_in.adapted_dataset = experience, dataset
    kind, options = type(strategy), options | ({"num_workers": 0} if "num_workers" in options else {})
    (kind.make_train_dataloader if strategy.is_training else kind.make_eval_dataloader)(stand_in, **options)
    is_fast = any(isinstance(plugin, FastDataPlugin) for plugin in strategy.plugins)
    for batch in accelerate(stand_in.dataloader) if is_fast else stand_in.dataloader:
        stand_in.mbatch = batch
        stand_in._unpack_minibatch()
        yield stand_in


class _ModelCalled(BaseException):
    """Stops the strategy's `forward` as it calls the model."""


def _call_of(stand_in: Any) -> Call:
    def stop(*args: Any, task_labels: Any = None, **kwargs: Any) -> None:
        raise _ModelCalled(args, kwargs)

    model = stand_in.model
    stand_in.model = copy.copy(model)
    stand_in.model.forward = stand_in.model.forward_single_task = stop
    try:
        stand_in.forward()
    except _ModelCalled as called:
        args, kwargs = called.args
    else:
        raise ValueError(
            f"{type(stand_in).__name__}.forward never calls `self.model`, so its layers cannot be gated. "
            "Move those steps into the network's own `forward`."
        )
    finally:
        stand_in.model = model
    with suppress(*_UNREADABLE):
        if len(args) > 1 and (
            args[-1] is None or isinstance(args[-1], int | str) or args[-1] is stand_in.mb_task_id
        ):
            return Call(args[:-1], kwargs)
    return Call(args, kwargs)
