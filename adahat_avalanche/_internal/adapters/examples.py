"""Stored examples, in data sets and in Avalanche's storage policies: label, filter, save and restore them."""

import copy
import warnings
from collections.abc import Container
from typing import Any

import torch
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.classification_dataset import TaskAwareClassificationDataset
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.training.storage_policy import ReservoirSamplingBuffer, _ParametricSingleBuffer

from adahat_avalanche._internal.adapters.plain_data import from_plain, to_plain
from adahat_avalanche._internal.randomness import preserved_randomness
from adahat_avalanche._internal.structure.calls import tensors_in

_LABELS = "targets_task_labels"
_GROUP_NAMES = "seen_classes", "seen_groups"
_NOT_PLAIN = "_buffer", "buffer_groups", "selection_strategy", "_curr_strategy"


def labelled(dataset: Any, task: int, in_batches: bool) -> Any:
    """The data set with a task label on each example, if it had none. Its batches show them if asked."""
    given = dataset._data_attributes.get(_LABELS)
    # Avalanche fails to append a bare `ConstantSequence` to labels that were loaded.
    values = FlatData([ConstantSequence(task, len(dataset)) if given is None else given.data])
    labels = DataAttribute(values, _LABELS, in_batches if given is None else given.use_in_getitem)
    dataset = dataset.update_data_attribute(_LABELS, labels)
    vars(dataset)[_LABELS] = labels  # That method leaves the old attribute in place.
    return dataset


def of_tasks(dataset: Any, tasks: Container[int]) -> Any:
    places = _places(dataset, tasks)
    return dataset.subset(places) if places else concat_datasets([])


def _places(dataset: Any, tasks: Container[int]) -> list[int]:
    labels = dataset._data_attributes[_LABELS] if len(dataset) else []
    return [place for place, label in enumerate(labels) if int(label) in tasks]


class _Examples:
    def __init__(self, examples: list[Any]) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, place: int) -> Any:
        return copy.copy(self._examples[place])  # Avalanche appends the task label in place.


def dataset_state(dataset: Any) -> dict[str, Any]:
    """Each example as its transforms give it now, since a checkpoint cannot hold a transform."""
    with preserved_randomness():
        examples = [dataset._flat_data[place] for place in range(len(dataset))]
        again = [dataset._flat_data[place] for place in range(min(len(dataset), 8))]
    if not all(map(torch.equal, tensors_in(examples), tensors_in(again), strict=False)):
        warnings.warn(
            "The buffer's examples are augmented at random, and the checkpoint holds one draw of each. A "
            "resumed run replays that draw.",
            stacklevel=2,
        )
    attributes = [(list(a), a.name, a.use_in_getitem) for a in dataset._data_attributes.values()]
    return {"examples": to_plain(examples), "attributes": to_plain(attributes)}


def dataset_from(state: dict[str, Any]) -> Any:
    if not (examples := from_plain(state["examples"])):
        return concat_datasets([])
    attributes = [DataAttribute(*attribute) for attribute in from_plain(state["attributes"])]
    return TaskAwareClassificationDataset([_Examples(examples)], data_attributes=attributes)


def policy_state(policy: Any) -> dict[str, Any]:
    return {
        "fields": {name: to_plain(value) for name, value in vars(policy).items() if name not in _NOT_PLAIN},
        "buffer": dataset_state(policy._buffer),
        "groups": {int(key): policy_state(group) for key, group in _groups(policy).items()},
    }


def restore_policy(policy: Any, state: dict[str, Any]) -> Any:
    vars(policy).update(from_plain(state["fields"]), _buffer=dataset_from(state["buffer"]))
    if hasattr(policy, "buffer_groups"):
        policy.buffer_groups = {
            key: restore_policy(_new_group(policy), group) for key, group in state["groups"].items()
        }
    return policy


def _new_group(policy: Any) -> Any:
    selection = getattr(policy, "selection_strategy", None)
    return ReservoirSamplingBuffer(0) if selection is None else _ParametricSingleBuffer(0, selection)


def keep_in_policy(policy: Any, tasks: Container[int]) -> None:
    """Drop all other tasks' examples, and leave their room to the tasks that are still to come."""
    if hasattr(policy, "_buffer_weights"):
        policy._buffer_weights = policy._buffer_weights[_places(policy._buffer, tasks)]
    policy._buffer = of_tasks(policy._buffer, tasks)
    for key, group in list(_groups(policy).items()):
        keep_in_policy(group, tasks)
        if not len(group.buffer):
            del policy.buffer_groups[key]
    if hasattr(policy, "_num_exps"):
        policy.buffer_groups = dict(enumerate(policy.buffer_groups.values()))
        policy._num_exps = len(policy.buffer_groups)
    order_groups(policy)


def order_groups(policy: Any) -> None:
    """A policy shares out its room in the order of a set, which must not depend on how the set grew."""
    for name in vars(policy).keys() & _GROUP_NAMES:
        setattr(policy, name, set(sorted(policy.buffer_groups)))  # noqa: C414


def _groups(policy: Any) -> dict[int, Any]:
    return getattr(policy, "buffer_groups", {})
