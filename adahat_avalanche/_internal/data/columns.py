"""Makes one input of many examples: first the work that can be kept, then the steps on whole batches."""

import pickle
from collections.abc import Hashable, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from adahat_avalanche._internal.data.augmentation import Draws, RandomStep, unused_draws
from adahat_avalanche._internal.data.determinism import count_draws, is_deterministic, is_exact_on_batches
from adahat_avalanche._internal.data.nesting import Unrecognised
from adahat_avalanche._internal.data.sources import Array, Files, Source
from adahat_avalanche._internal.data.tables import Caps, Read, Table, table_for
from adahat_avalanche._internal.data.transfer import HOST, sent
from adahat_avalanche._internal.data.transforms import (
    Step,
    as_tensor,
    batch_steps,
    has_batch_version,
    is_hooked,
    then,
)


class Column:
    """The `rows` of `source` after `transforms`.

    The last transforms have batch versions, and become `steps`. Those before them are the *preparation*. It
    must be deterministic, and torchvision's own code does it on the host.
    """

    def __init__(self, source: Source, rows: np.ndarray, transforms: Sequence[Any], workers: int) -> None:
        self.source, self.rows, self.workers = source, rows, workers
        stages = _stages(source.example(int(rows[0])), transforms)
        split, steps = len(transforms), list[Step]()
        while split and (earlier := batch_steps(transforms[split - 1], stages[split - 1])) is not None:
            split, steps = split - 1, [*earlier, *steps]
        self.preparation, self.like = transforms[:split], as_tensor(stages[split])
        for transform in self.preparation:
            if not is_deterministic(transform):
                raise Unrecognised(
                    f"{type(transform).__name__} is random, and cannot be done in batches here."
                )
        if self.preparation and (count := count_draws(partial(self._prepare, stages[0]))):
            steps.insert(0, unused_draws(count))
        self.steps = reduce(then, steps, list[Step]())
        self.is_channels_last = not default_collate([stages[-1]] * 2).is_contiguous()

        is_image = isinstance(stages[0], Tensor) and stages[0].ndim == 3
        is_exact = all(is_image and is_exact_on_batches(transform) for transform in self.preparation)
        self._whole = source.batch if isinstance(source, Array) and is_exact else None
        self.is_costly = bool(self.preparation) or isinstance(source, Files)
        self.is_slow = self.is_costly and self._whole is None
        """Whether it makes examples one by one, and so no quicker than the stock loader."""

    @cached_property
    def recipe(self) -> Hashable:
        """Equal for columns that prepare the same data in the same way."""
        return (
            type(self.source),
            self.source.name,
            self.like.shape,
            self.like.dtype,
            pickle.dumps(self.preparation),
        )

    def reading(self, device: torch.device, caps: Caps) -> tuple[Read, list[Table]]:
        """A function that gives prepared inputs on `device`, and the tables in which it keeps them."""
        read: Read = self.prepared
        places = [HOST] * self.is_costly + [device] * (device != HOST)
        rows = np.unique(self.rows) if places else self.rows
        found = (table_for(self.recipe, rows, self.like, place, caps) for place in places)
        if tables := [table for table in found if table is not None]:
            stamps = np.fromiter(self.source.stamps(rows), np.int64, len(rows))
            for table in tables:
                read = table.reading(read, rows, stamps)
        elif self.is_slow and self.workers:
            raise Unrecognised("Its inputs are not kept, so the loader's workers make them sooner.")
        if tables and tables[-1].device == device:
            return read, tables
        return lambda rows: sent(read(rows), device), tables

    def prepared(self, rows: np.ndarray) -> Tensor:
        if self._whole is not None and not self.preparation:
            return self._whole(rows)
        with torch.random.fork_rng(devices=[]):  # A step makes up for the draws, also when rows were kept.
            if self._whole is not None:
                return self._prepare(self._whole(rows))
            examples = self.source.each(self._prepare, rows, self.workers)
        if any(each.shape != self.like.shape or each.dtype is not self.like.dtype for each in examples):
            raise Unrecognised("The examples are not all of one size and type before they are batched.")
        return torch.stack(examples)

    def finished(self, batch: Tensor, draws: Draws) -> Tensor:
        for step in self.steps:
            if isinstance(step, RandomStep):
                batch = step.apply(batch, *(sent(numbers, batch.device) for numbers in draws[step]))
            else:
                batch = step(batch)
        return batch

    def _prepare(self, example: Any) -> Tensor:
        for transform in self.preparation:
            example = transform(example)
        return as_tensor(example)


def _stages(example: Any, transforms: Sequence[Any]) -> list[Any]:
    """An example before each transform, and after the last. A transform that is not known is never called."""
    for transform in transforms:
        if is_hooked(transform) or not (has_batch_version(transform) or is_deterministic(transform)):
            raise Unrecognised(f"{type(transform).__name__} is not known to be deterministic or to batch.")
    stages = [example]
    with torch.random.fork_rng(devices=[]):
        for transform in transforms:
            if _is_in_place(transform) and not any(map(_is_bytes, stages)):  # Floats from bytes are a copy.
                raise Unrecognised("An in-place Normalize can rewrite the data set as it is read.")
            stages.append(transform(stages[-1]))
    if not isinstance(stages[-1], Tensor | np.ndarray):
        raise Unrecognised(f"An input must end up as a tensor, not as {type(stages[-1]).__name__}.")
    return stages


def _is_in_place(transform: Any) -> bool:
    return getattr(transform, "inplace", False) or any(
        map(_is_in_place, getattr(transform, "transforms", ()))
    )


def _is_bytes(example: Any) -> bool:
    return isinstance(example, Image.Image) or as_tensor(example).dtype is torch.uint8
