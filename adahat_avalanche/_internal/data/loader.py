"""A loader that gives a stock loader's batches, in its order, without fetching examples one by one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.utils.data_loader import (
    MultiDatasetDataLoader,
    MultiDatasetSampler,
    ReplayDataLoader,
    SingleDatasetDataLoader,
    TaskBalancedDataLoader,
)
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from adahat_avalanche._internal.data.augmentation import example_by_example, step_by_step
from adahat_avalanche._internal.data.examples import nested
from adahat_avalanche._internal.data.nesting import Unrecognised
from adahat_avalanche._internal.data.reader import BatchReader
from adahat_avalanche._internal.data.tables import NOTHING_KEPT, Caps, Table
from adahat_avalanche._internal.data.transfer import HOST

_log = logging.getLogger(__name__)
_READ_AHEAD = 800_000  # Input values. More would fall out of the processor's cache.


def batches(dataset: Any, batch_size: int, shuffle: bool = False) -> FastLoader | DataLoader[Any]:
    """A sized iterable of `[x, y, task]` batches: fast where `dataset` is recognised, and stock otherwise.

    Only shuffling and random transforms draw from torch's global generator. The results of deterministic
    transforms are kept for as long as you keep the iterable, up to 2 GiB.
    """
    stock = DataLoader(
        dataset,
        batch_size,
        shuffle,
        collate_fn=getattr(dataset, "collate_fn", None),
        generator=None if shuffle else torch.Generator(),
    )
    return accelerate(stock, Caps())


def accelerate(stock: Any, caps: Caps = NOTHING_KEPT) -> Any:
    """A `FastLoader` with the batches of `stock`, or `stock` itself if it or its data is not recognised.

    Without `caps` it keeps nothing of its own, but shares what other loaders keep.
    """
    loader = FastLoader(stock, caps)
    return stock if loader._reader(check=True) is None else loader


def fetched_in_batches(dataset: Any) -> Any:
    """A stand-in for `dataset`, for code that calls `DataLoader(dataset, collate_fn=dataset.collate_fn)`."""
    loader = accelerate(DataLoader(dataset, collate_fn=getattr(dataset, "collate_fn", None)))
    return _BatchFetcher(dataset) if isinstance(loader, FastLoader) else dataset


class FastLoader:
    """Serves the batches of `stock`, whose samplers still choose the examples."""

    def __init__(self, stock: DataLoader[Any] | MultiDatasetDataLoader, caps: Caps = NOTHING_KEPT) -> None:
        self.stock, self._caps, self._device = stock, caps, HOST
        self._tables: set[Table] = set()

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        """An epoch that begins within this block has its inputs made on `device`."""
        before, self._device = self._device, torch.empty(0, device=device).device  # With its index.
        try:
            yield
        finally:
            self._device = before

    def __len__(self) -> int:
        return len(self.stock)

    def __iter__(self) -> Iterator[Any]:
        # The data set is taken apart anew, so a change to the data or a transform shows in the next epoch.
        reader = self._reader(check=False)
        if reader is None or len(self) == 0:
            yield from self.stock
            return
        # A DataLoader draws a seed for its workers. Drawing it too keeps a seeded run's numbers the same.
        seed = torch.empty((), dtype=torch.int64).random_(generator=getattr(self.stock, "generator", None))
        sampler = _batch_sampler(self.stock)
        at_once, waiting = _batches_at_once(sampler, reader), iter(sampler)
        while group := [list(positions) for positions in islice(waiting, at_once)]:
            try:
                read = _read(reader, group)
            except Unrecognised as reason:  # That pictures differ in size shows only once they are opened.
                _log_fallback(reason)
                yield from DataLoader(
                    reader.dataset,
                    batch_sampler=chain(group, waiting),
                    num_workers=_workers_of(self.stock),
                    generator=torch.Generator().manual_seed(int(seed)),
                )
                return
            yield from read

    def __getattr__(self, name: str) -> Any:
        """Show the stock loader's settings to plugins that look for them."""
        if name.startswith("_") or name == "stock":
            raise AttributeError(name)
        return getattr(self.stock, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """What is kept goes into no copy and no checkpoint."""
        return FastLoader, (self.stock, self._caps)

    def _reader(self, check: bool) -> BatchReader | None:
        # Replay gives the stock loader's very crops and flips. Elsewhere, they are drawn the quicker way.
        order = example_by_example if type(self.stock) is ReplayDataLoader else step_by_step
        try:
            reader = BatchReader(_dataset_of(self.stock), _workers_of(self.stock), order)
            if check:
                reader.check()
            # Those of transforms that have changed go first, to make room.
            self._tables = {table for table in self._tables if reader.has_use_for(table.recipe)}
            self._tables |= reader.keep(self._device, self._caps)
        except Exception as reason:  # If the data is at fault, the stock loader will raise its own error.
            _log_fallback(reason)
            self._tables = set()
            return None
        return reader


class _BatchFetcher:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @cached_property
    def _reader(self) -> BatchReader:  # Built on first use, since it cannot be sent to a worker process.
        reader = BatchReader(self.dataset)
        reader.keep(HOST, NOTHING_KEPT)
        return reader

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, positions: list[int]) -> Any:
        try:
            return nested(self._reader.read(np.array(positions)))
        except Unrecognised:
            return default_collate([self.dataset[position] for position in positions])

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        return batch  # It is whole already.


def _read(reader: BatchReader, group: list[list[int]]) -> Iterator[Any]:
    """The batches at these positions, which are read as one."""
    fields = reader.read(np.fromiter(chain(*group), np.int64))
    if len(group) == 1:
        return iter([nested(fields)])
    split = zip(*(values.split_with_sizes(list(map(len, group))) for values in fields.values()), strict=True)
    # Copies, since a view would keep the others alive, and its alignment change a product's rounding.
    return (nested(dict(zip(fields, map(torch.clone, batch), strict=True))) for batch in split)


def _log_fallback(reason: Exception) -> None:
    _log.info("Using the stock loader. %s: %s", type(reason).__name__, str(reason))


def _dataset_of(stock: Any) -> Any:
    if type(stock) is DataLoader and stock.batch_sampler is not None:
        dataset, collate = stock.dataset, stock.collate_fn
    elif type(stock) in (TaskBalancedDataLoader, SingleDatasetDataLoader, ReplayDataLoader):
        dataset, collate = ConcatDataset(stock.datasets), stock.loader_kwargs["collate_fn"]
    else:
        raise Unrecognised(f"{type(stock).__name__} has its own way to make batches.")
    if collate is not default_collate:
        raise Unrecognised("The data set has its own collate_fn.")
    return dataset


def _workers_of(stock: Any) -> int:
    return stock.num_workers if isinstance(stock, DataLoader) else stock.loader_kwargs.get("num_workers", 0)


def _batches_at_once(sampler: Any, reader: BatchReader) -> int:
    """Several small batches are read together, unless that is slow or changes the order of random draws."""
    plain = type(sampler) is BatchSampler and type(sampler.sampler) in (RandomSampler, SequentialSampler)
    if not plain or reader.is_random or any(column.is_slow for column in reader.columns):
        return 1
    values = max((column.like.numel() for column in reader.columns), default=1)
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
