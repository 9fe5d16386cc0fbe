"""A loader that gives a stock loader's batches, in its order, without fetching examples one by one."""

import logging
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.utils.data_loader import (
    MultiDatasetDataLoader,
    MultiDatasetSampler,
    SingleDatasetDataLoader,
    TaskBalancedDataLoader,
)
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from adahat_avalanche.data.labels import merged
from adahat_avalanche.data.nesting import Unrecognised, grouped
from adahat_avalanche.data.parts import parts_of

_log = logging.getLogger(__name__)
_READ_AHEAD = 800_000  # Input values. More would fall out of the processor's cache.


def batches(dataset: Any, batch_size: int, shuffle: bool = False) -> "FastLoader | DataLoader[Any]":
    """A sized iterable of `[x, y, task]` batches: fast where `dataset` is recognised, and stock otherwise.

    Only shuffling and random transforms draw from torch's global generator.
    """
    stock = DataLoader(
        dataset,
        batch_size,
        shuffle,
        collate_fn=getattr(dataset, "collate_fn", None),
        generator=None if shuffle else torch.Generator(),
    )
    return accelerate(stock)


def accelerate(stock: Any) -> Any:
    """A `FastLoader` with the batches of `stock`, or `stock` itself if it or its data is not recognised."""
    return stock if _reader_for(stock, check=True) is None else FastLoader(stock)


def fetched_in_batches(dataset: Any) -> Any:
    """A stand-in for `dataset`, for code that calls `DataLoader(dataset, collate_fn=dataset.collate_fn)`."""
    loader = batches(dataset, 1)
    return _BatchFetcher(dataset) if isinstance(loader, FastLoader) else dataset


class FastLoader:
    """Serves the batches of `stock`, whose samplers still choose the examples."""

    def __init__(self, stock: DataLoader[Any] | MultiDatasetDataLoader) -> None:
        self.stock = stock

    def __len__(self) -> int:
        return len(self.stock)

    def __iter__(self) -> Iterator[list[Tensor]]:
        # Nothing outlives an epoch, so a change to the data or a transform shows in the next one.
        reader = _reader_for(self.stock, check=False)
        if reader is None or len(self) == 0:
            yield from self.stock
            return
        # A DataLoader draws a seed for its workers. Drawing it too keeps a seeded run's numbers the same.
        torch.empty((), dtype=torch.int64).random_(generator=getattr(self.stock, "generator", None))
        sampler = _batch_sampler(self.stock)
        at_once, waiting = _batches_at_once(sampler, reader), iter(sampler)
        while group := [list(positions) for positions in islice(waiting, at_once)]:
            columns, sizes = reader.read(np.fromiter(chain(*group), np.int64)), list(map(len, group))
            if len(group) == 1:
                yield columns
                continue
            # Copies, since a view would keep the others alive, and its alignment change a product's rounding.
            for batch in zip(*(column.split_with_sizes(sizes) for column in columns), strict=True):
                yield [tensor.clone() for tensor in batch]

    def __getattr__(self, name: str) -> Any:
        """Show the stock loader's settings to plugins that look for them."""
        if name.startswith("_") or name == "stock":
            raise AttributeError(name)
        return getattr(self.stock, name)


class _BatchFetcher:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @cached_property
    def _reader(self) -> "_BatchReader":  # Built on first use, since it cannot be sent to a worker process.
        return _BatchReader(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, positions: list[int]) -> list[Tensor]:
        return self._reader.read(np.array(positions))

    collate_fn = list  # The batch is whole already.


class _BatchReader:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.parts = parts_of(dataset, np.arange(len(dataset)))
        if len(self.parts) > max(16, len(dataset) // 32):
            raise Unrecognised("The data set is joined from so many small ones that batches gain nothing.")
        self.owners, self.rows = np.empty((2, len(dataset)), np.int64)
        for owner, part in enumerate(self.parts):
            self.owners[part.slots], self.rows[part.slots] = owner, part.rows
        slots = [part.slots for part in self.parts]
        columns = zip(*(part.labels for part in self.parts), strict=True)
        self.labels = [merged(pieces, slots) for pieces in columns]

    def read(self, positions: np.ndarray) -> list[Tensor]:
        rows = self.rows[positions]
        if len(self.parts) == 1:
            inputs = self.parts[0].inputs(rows)
        else:
            groups = grouped(self.owners[positions])
            pieces = [self.parts[owner].inputs(rows[slots]) for owner, slots in groups]
            inputs = merged(pieces, [slots for _, slots in groups])
        index = torch.from_numpy(positions)
        return [inputs, *(labels.index_select(0, index) for labels in self.labels)]

    def check(self) -> None:
        """Compare each part's first and last example with the data set's own, under the same random draws."""
        for position in (int(part.slots[end]) for part in self.parts for end in (0, -1)):
            with torch.random.fork_rng(devices=[]):
                expected = default_collate([self.dataset[position]])
            with torch.random.fork_rng(devices=[]):
                actual = self.read(np.array([position]))
            for ours, theirs in zip(actual, expected, strict=True):
                if ours.dtype != theirs.dtype or not torch.equal(ours, theirs):
                    raise Unrecognised(f"Example {position} differs from the data set's own.")


def _reader_for(stock: Any, check: bool) -> _BatchReader | None:
    try:
        reader = _BatchReader(_dataset_of(stock))
        if check:
            reader.check()
    except Exception as reason:  # If the data itself is at fault, the stock loader will raise its own error.
        _log.info("Using the stock loader. %s: %s", type(reason).__name__, reason)
        return None
    return reader


def _dataset_of(stock: Any) -> Any:
    if type(stock) is DataLoader and stock.batch_sampler is not None:
        dataset, collate = stock.dataset, stock.collate_fn
    elif type(stock) in (TaskBalancedDataLoader, SingleDatasetDataLoader):
        dataset, collate = ConcatDataset(stock.datasets), stock.loader_kwargs["collate_fn"]
    else:
        raise Unrecognised(f"{type(stock).__name__} has its own way to make batches.")
    if collate is not default_collate:
        raise Unrecognised("The data set has its own collate_fn.")
    return dataset


def _batches_at_once(sampler: Any, reader: _BatchReader) -> int:
    """Several small batches are read together, unless that would change the order of random draws."""
    plain = type(sampler) is BatchSampler and type(sampler.sampler) in (RandomSampler, SequentialSampler)
    if not plain or any(part.is_random for part in reader.parts):
        return 1
    values = max(part.source[0].numel() for part in reader.parts)
    return max(1, _READ_AHEAD // max(1, values * sampler.batch_size))


def _batch_sampler(stock: Any) -> Any:
    if isinstance(stock, DataLoader):
        return stock.batch_sampler
    samplers = stock._create_samplers(
        stock.datasets, stock.batch_sizes, stock.distributed_sampling, stock.loader_kwargs
    )
    if len(samplers) == 1:
        return samplers[0]
    return MultiDatasetSampler(
        stock.datasets, samplers, stock.termination_dataset, stock.oversample_small_datasets
    )
