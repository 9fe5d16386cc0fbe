"""Follows many positions at once through the subsets and concatenations around a data set or its labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from avalanche.benchmarks.utils.data import _FlatDataWithTransform
from avalanche.benchmarks.utils.data_attribute import DataAttribute
from avalanche.benchmarks.utils.dataset_utils import SubSequence, SubsetWithTargets
from avalanche.benchmarks.utils.flat_data import FlatData, LazyIndices
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset


class Unrecognised(Exception):
    """The data holds something that only the stock loader can read."""


class Share(NamedTuple):
    """The positions that fall to one member of a subset or concatenation."""

    member: Any
    slots: np.ndarray
    """Which of the requested positions these are."""
    positions: np.ndarray
    """Where they lie in `member`."""


def reads_like(node: object, *kinds: Any) -> bool:
    """Whether `node` fetches its items as one of `kinds` does. A subclass with its own way does not."""
    fetch = getattr(type(node), "__getitem__", None)
    return any(fetch is kind.__getitem__ for kind in kinds)


def shares(node: Any, positions: np.ndarray) -> list[Share]:
    """Divide `positions` among the members of `node`. The list is empty if `node` is no known wrapper."""
    members, indices = _members_and_indices(node)
    if not members:
        return []
    if indices is not None:
        positions = _as_array(indices)[positions]
    if positions.min() < 0:  # Each kind of wrapper reads a negative index in its own way.
        return []
    starts = np.cumsum([0, *map(len, members[:-1])])
    first, last = np.searchsorted(starts, [positions.min(), positions.max()], side="right") - 1
    if first == last:
        return [Share(members[first], np.arange(len(positions)), positions - starts[first])]
    owners = np.searchsorted(starts, positions, side="right") - 1
    return [
        Share(members[owner], slots, positions[slots] - starts[owner]) for owner, slots in grouped(owners)
    ]


def grouped(keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct key, with the places where it stands."""
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return [(keys[group[0]], group) for group in groups]


def _members_and_indices(node: Any) -> tuple[Sequence[Any], Sequence[int] | None]:
    if type(node) in (FlatData, _FlatDataWithTransform):
        return node._datasets, node._indices
    if type(node) is SubSequence and node.converter in (None, int):
        return [node._targets], node.slice_ids
    if reads_like(node, DataAttribute):
        return [node.data], None
    if reads_like(node, Subset, SubsetWithTargets):
        return [node.dataset], node.indices
    if reads_like(node, ConcatDataset):
        return node.datasets, None
    return [], None


def _as_array(indices: Any) -> np.ndarray:
    if type(indices) is LazyIndices:
        indices._to_eager()
        indices = indices._eager_list
    if isinstance(indices, np.ndarray | Tensor):
        return np.asarray(indices).astype(np.int64, copy=False)
    return np.fromiter(indices, np.int64, len(indices))
