"""Keeps prepared inputs, on the host or on a device, for as long as a loader holds on to them."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from adahat_avalanche._internal.data.transfer import HOST, bytes_of, sent

Read = Callable[[np.ndarray], Tensor]
"""Takes rows of a source, and gives their inputs as a batch."""


@dataclass(frozen=True)
class Caps:
    """The most bytes that all tables of this process may take."""

    host: float = 2 * 2**30
    device: float = 2**30

    def on(self, device: torch.device) -> float:
        return self.host if device == HOST else self.device


NOTHING_KEPT = Caps(0, 0)


class Table:
    """Some rows of a source, after the work that `recipe` stands for. Each is made when first read."""

    def __init__(self, recipe: Hashable, rows: np.ndarray, like: Tensor, device: torch.device) -> None:
        self.recipe, self.rows, self.device = recipe, rows, device
        self._dtype, self._shape = like.dtype, like.shape
        self._stamps, self._is_made = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
        # Every device can index these types, and the widest is copied soonest.
        word = next(
            each for each in (torch.int64, torch.int32, torch.uint8) if like.nbytes % each.itemsize == 0
        )
        with torch.inference_mode(False):  # It may be filled outside of the mode in which it was made.
            self.words = torch.empty(len(rows), like.nbytes // word.itemsize, dtype=word, device=device)

    def reading(self, make: Read, rows: np.ndarray, stamps: np.ndarray) -> Read:
        """A function that gives copies of any of `rows`, whose source has these `stamps` now.

        It asks `make`, on the host, for those that are missing or were made under another stamp.
        """
        current = np.zeros_like(self._stamps)
        current[self.rows.searchsorted(rows)] = stamps

        def read(rows: np.ndarray) -> Tensor:
            slots = self.rows.searchsorted(rows)
            is_fresh = self._is_made[slots] & (self._stamps[slots] == current[slots])
            if not is_fresh.all():
                due = np.unique(slots[~is_fresh])
                made = bytes_of(make(self.rows[due])).view(self.words.dtype).view(len(due), -1)
                self._is_made[due] = False  # An interrupt must not leave new values under an old stamp.
                self.words.index_copy_(0, self._index(due), sent(made, self.device))
                self._stamps[due], self._is_made[due] = current[due], True
            return self.words.index_select(0, self._index(slots)).view(self._dtype).view(-1, *self._shape)

        return read

    def _index(self, slots: np.ndarray) -> Tensor:
        return sent(torch.from_numpy(slots), self.device)


_tables: WeakSet[Table] = WeakSet()
_lock = threading.Lock()


def table_for(
    recipe: Hashable, rows: np.ndarray, like: Tensor, device: torch.device, caps: Caps
) -> Table | None:
    """A table that some loader holds and that has these distinct, sorted rows, or a new one if it fits."""
    with _lock:
        here = [table for table in _tables if table.device == device]
        for table in here:
            if table.recipe == recipe and np.isin(rows, table.rows).all():
                return table
        if not 0 < len(rows) * like.nbytes <= caps.on(device) - sum(table.words.nbytes for table in here):
            return None
        try:
            _tables.add(table := Table(recipe, rows, like, device))
        except torch.OutOfMemoryError:
            return None
        return table
