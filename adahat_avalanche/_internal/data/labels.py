"""Reads a sequence of labels, such as a `DataAttribute`, into a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from torch import Tensor

from adahat_avalanche._internal.data.nesting import Unrecognised, shares
from adahat_avalanche._internal.data.transfer import sent


def distinct(attribute: Sequence[Any]) -> list[int]:
    """The sorted distinct values of `dataset.targets`, `dataset.targets_task_labels` or the like."""
    if len(attribute) == 0:
        return []
    labels = labels_at(attribute, np.arange(len(attribute)))
    return [int(label) for label in np.unique(labels.numpy())]


def labels_at(labels: Any, positions: np.ndarray) -> Tensor:
    """What collating `labels[position]` for each position would give."""
    if pieces := shares(labels, positions):
        values = merged(
            [labels_at(piece.member, piece.positions) for piece in pieces], [piece.slots for piece in pieces]
        )
        return values.long() if getattr(labels, "converter", None) is int else values
    if type(labels) is ConstantSequence:
        return _collate([labels[0]]).expand(len(positions))
    if isinstance(labels, Tensor):
        return labels[torch.from_numpy(positions)].cpu()
    if isinstance(labels, np.ndarray):
        return torch.from_numpy(labels[positions])
    return _collate([labels[position] for position in positions.tolist()])


def merged(pieces: Sequence[Tensor], slots: Sequence[np.ndarray]) -> Tensor:
    """One tensor in which the rows of each piece stand at that piece's slots."""
    if len(pieces) == 1:
        return pieces[0]
    places = np.concatenate(slots)
    sources = np.empty_like(places)
    sources[places] = np.arange(len(places))
    return torch.cat(list(pieces)).index_select(0, sent(torch.from_numpy(sources), pieces[0].device))


def _collate(values: list[Any]) -> Tensor:
    if isinstance(values[0], Tensor) and values[0].ndim == 0:
        return torch.stack(values).cpu()
    if isinstance(values[0], int | float | np.number | np.bool_):
        return torch.from_numpy(np.array(values))
    raise Unrecognised(f"Labels must be numbers, not of type {type(values[0]).__name__}.")
