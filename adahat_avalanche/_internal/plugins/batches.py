"""Read an experience as the strategy itself would, with its own loader, unpacking and `forward`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from adahat_avalanche._internal.data import accelerate, distinct
from adahat_avalanche._internal.data.sharding import load_whole
from adahat_avalanche._internal.plugins.fast_data import FastDataPlugin
from adahat_avalanche._internal.plugins.stand_ins import call_of, scores_classes
from adahat_avalanche._internal.randomness import preserved_randomness, reseed
from adahat_avalanche._internal.structure import layouts
from adahat_avalanche._internal.structure.calls import Call

Batch = tuple[Call, Tensor | None]  # The network's arguments, and the targets if they are class ids.
_UNREADABLE = (AssertionError, AttributeError, IndexError, KeyError, TypeError)
_NO_WORKERS = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None}
_LONGEST_STRIDE = 64  # Skipped batches must be loaded all the same.


@contextmanager
def sampled(
    strategy: Any, experience: Any, dataset: Any, count: int, options: dict[str, Any]
) -> Iterator[Iterator[Batch]]:
    """Batches of about `count` examples from all over `dataset`, always the same ones, loaded one by one.

    Neither the strategy nor the random generators notice. `options` are those given to `train` or `eval`.
    """
    stride = min(max(1, len(dataset) // count), _LONGEST_STRIDE)
    # Only a loader that is known to shuffle could put any examples together. Others get all the data.
    if strategy.is_training and options.get("shuffle", True) and _is_stock(strategy, "make_train_dataloader"):
        if len(dataset) > count:
            chosen = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[:count]
            dataset = dataset.subset(chosen.tolist())
        stride = 1

    def batches() -> Iterator[Batch]:
        seen, model = 0, strategy.model
        for stand_in in islice(_loading(strategy, experience, dataset, options), 0, None, stride):
            yield (call := call_of(stand_in)), class_ids(stand_in)
            seen += layouts.count(call, model.store.network.plan.layout) if model.has_gates else call.size
            if seen >= count:
                break

    with _unnoticed():
        yield batches()


def first_batches(strategy: Any, experience: Any, dataset: Any, options: dict[str, Any]) -> list[Batch]:
    """One or a few, on which to try the network."""
    size = strategy.train_mb_size if strategy.is_training else strategy.eval_mb_size
    with sampled(strategy, experience, dataset, max(size, 8), options) as batches:
        sample = list(batches)
    if not sample:
        raise ValueError("This experience is too small for one batch. Leave it out, or pass drop_last=False.")
    return sample


def classes_of(
    strategy: Any, experience: Any, sample: list[Batch], options: dict[str, Any]
) -> list[int] | None:
    """The class ids among an experience's targets, or None if its targets are something else."""
    if any(ids is None for _, ids in sample) or not _has_classes(strategy, experience, options):
        return None
    seen = {label for _, ids in sample if ids is not None for label in ids.tolist() if label >= 0}
    if not seen <= set(classes := declared_classes(experience.dataset)):  # A transform may rewrite them.
        with _unnoticed():
            batches = map(class_ids, _loading(strategy, experience, experience.dataset.train(), options))
            classes = sorted({label for ids in batches if ids is not None for label in ids.tolist()})
    return [label for label in classes if label >= 0] or None  # A negative one is ignored by the loss.


def labels_of(strategy: Any, experience: Any, options: dict[str, Any]) -> list[int]:
    """An experience's task labels: its data set's, or else those that a subclass finds in its first batch."""
    labels = labels_in(experience.dataset)
    if not any(labels) and names_its_labels(strategy):
        with _unnoticed():
            for stand_in in islice(_loading(strategy, experience, experience.dataset.train(), options), 1):
                found = task_labels(stand_in)
                labels = labels if found is None else found.unique().tolist()
    return labels


def labels_in(dataset: Any) -> list[int]:
    return distinct(getattr(dataset, "targets_task_labels", []))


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
    return _whole_numbers(strategy, "mb_task_id") if in_batches or names_its_labels(strategy) else None


def names_its_labels(strategy: Any) -> bool:
    """Whether a subclass says where a batch's task labels are. Avalanche takes whatever comes last."""
    return not _is_stock(strategy, "mb_task_id")


def _is_stock(strategy: Any, name: str) -> bool:
    return getattr(type(strategy), name) is getattr(SupervisedTemplate, name)


def _has_classes(strategy: Any, experience: Any, options: dict[str, Any]) -> bool:
    if (unfinished := strategy.model.store.version.training) is not None:
        return unfinished.classes is not None
    with _unnoticed():
        stand_in = next(_loading(strategy, experience, experience.dataset.train(), options))
        return (ids := class_ids(stand_in)) is not None and scores_classes(stand_in, ids)


@contextmanager
def _unnoticed() -> Iterator[None]:
    with preserved_randomness(), torch.no_grad():
        reseed(0)
        yield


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
    kind, options = type(strategy), options | {k: v for k, v in _NO_WORKERS.items() if k in options}
    (kind.make_train_dataloader if strategy.is_training else kind.make_eval_dataloader)(stand_in, **options)
    load_whole(stand_in.dataloader)
    is_fast = any(isinstance(plugin, FastDataPlugin) for plugin in strategy.plugins)
    for batch in accelerate(stand_in.dataloader) if is_fast else stand_in.dataloader:
        stand_in.mbatch = batch
        kind._unpack_minibatch(stand_in)
        yield stand_in
