"""Reads any positions of a data set as one batch."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from adahat_avalanche._internal.data.augmentation import DrawOrder, RandomStep, step_by_step
from adahat_avalanche._internal.data.columns import Column
from adahat_avalanche._internal.data.examples import Path, by_field
from adahat_avalanche._internal.data.labels import merged
from adahat_avalanche._internal.data.nesting import Unrecognised, grouped
from adahat_avalanche._internal.data.parts import Input, parts_of
from adahat_avalanche._internal.data.tables import Caps, Read, Table


class BatchReader:
    """Stands for `dataset` as it is now. Raises `Unrecognised` if only the stock loader can read that."""

    def __init__(self, dataset: Any, workers: int = 0, draw_order: DrawOrder = step_by_step) -> None:
        self.dataset, self._draw_order = dataset, draw_order
        self._parts = parts = parts_of(dataset, np.arange(len(dataset)))
        if len(parts) > max(16, len(dataset) // 32):
            raise Unrecognised("The data set is joined from so many small ones that batches gain nothing.")
        if len({frozenset((path, type(field)) for path, field in part.fields.items()) for part in parts}) > 1:
            raise Unrecognised("The data set is joined from others whose examples have different fields.")
        self._owners, self._rows = np.empty((2, len(dataset)), np.int64)
        for owner, part in enumerate(parts):
            self._owners[part.slots], self._rows[part.slots] = owner, part.rows
        self._paths, slots = list(parts[0].fields), [part.slots for part in parts]
        self._labels = {
            path: merged([each for part in parts if isinstance(each := part.fields[path], Tensor)], slots)
            for path, field in parts[0].fields.items()
            if isinstance(field, Tensor)
        }
        self._inputs = [
            {
                path: Column(field.source, part.rows, field.transforms, workers)
                for path, field in part.fields.items()
                if isinstance(field, Input)
            }
            for part in parts
        ]
        self.columns = [column for inputs in self._inputs for column in inputs.values()]
        self._reads: dict[Column, Read] = {column: column.prepared for column in self.columns}
        self._random_steps = [
            [step for column in inputs.values() for step in column.steps if isinstance(step, RandomStep)]
            for inputs in self._inputs
        ]
        self.is_random = any(self._random_steps)

    def has_use_for(self, recipe: Hashable) -> bool:
        return any(column.recipe == recipe for column in self.columns)

    def keep(self, device: torch.device, caps: Caps) -> set[Table]:
        """From now on make the inputs on `device`, and keep what fits. Returns the tables that it uses."""
        used = set()
        for column in self.columns:
            self._reads[column], tables = column.reading(device, caps)
            used.update(tables)
        return used

    def read(self, positions: np.ndarray) -> dict[Path, Tensor]:
        """The batch's fields. Labels stay on the host."""
        rows, owners = self._rows[positions], self._owners[positions]
        groups = grouped(owners) if len(self._parts) > 1 else [(0, np.arange(len(rows)))]
        prepared = {
            column: self._reads[column](rows[slots])
            for owner, slots in groups
            for column in self._inputs[owner].values()
        }
        draws = self._draw_order(self._random_steps, owners.tolist()) if self.is_random else {}
        index = torch.from_numpy(positions)
        fields = {path: labels.index_select(0, index) for path, labels in self._labels.items()}
        for path in self._inputs[0]:
            columns = [self._inputs[owner][path] for owner, _ in groups]
            pieces = [column.finished(prepared[column], draws) for column in columns]
            if len({(piece.shape[1:], piece.dtype) for piece in pieces}) > 1:
                raise Unrecognised("The data set is joined from others whose inputs differ in size or type.")
            # As `default_collate` lays it out, which can change how a convolution rounds.
            is_last = pieces[0].ndim == 4 and all(column.is_channels_last for column in columns)
            layout = torch.channels_last if is_last else torch.contiguous_format
            fields[path] = merged(pieces, [slots for _, slots in groups]).contiguous(memory_format=layout)
        return {path: fields[path] for path in self._paths}

    def check(self) -> None:
        """Compare each part's first and last example with the data set's own, under the same random draws."""
        for position in (int(part.slots[end]) for part in self._parts for end in (0, -1)):
            with torch.random.fork_rng(devices=[]):
                expected = by_field([default_collate([self.dataset[position]])])
            with torch.random.fork_rng(devices=[]):
                actual = self.read(np.array([position]))
            if actual.keys() != expected.keys() or not all(_same(actual[at], *expected[at]) for at in actual):
                raise Unrecognised(f"Example {position} differs from the data set's own.")


def _same(ours: Tensor, theirs: Tensor) -> bool:
    return ours.dtype is theirs.dtype and torch.equal(ours, theirs)
