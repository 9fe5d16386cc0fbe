"""Where the inputs lie before any transform: in one tensor, in a list or in files."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors

from adahat_avalanche._internal.data.nesting import Unrecognised
from adahat_avalanche._internal.data.transfer import bytes_of
from adahat_avalanche._internal.data.transforms import as_tensor

_STAMPED_AT_ONCE = 2**20  # Values.


class Source(ABC):
    name: Hashable
    """The same for all sources that stand for the same data."""

    @abstractmethod
    def example(self, row: int) -> Any:
        """As the data set hands it to its first transform."""

    def stamps(self, rows: np.ndarray) -> Iterable[int]:
        """For each row, a number that changes when the row does."""
        return (_stamp(self.example(row)) for row in rows.tolist())

    def each(self, work: Callable[[Any], Tensor], rows: np.ndarray, workers: int) -> list[Tensor]:
        """The result of `work` on each row's example. `workers` is how many the stock loader has."""
        return [work(self.example(row)) for row in rows.tolist()]


class Array(Source):
    def __init__(self, values: Tensor) -> None:
        self.values, self.name = _plain(values), (values.data_ptr(), values.stride())

    def batch(self, rows: np.ndarray) -> Tensor:
        return self.values.index_select(0, torch.from_numpy(rows))

    def example(self, row: int) -> Any:
        return self.values[row]

    def stamps(self, rows: np.ndarray) -> Iterable[int]:
        # By content, since a write through NumPy or `.data` leaves no other trace.
        at_once = max(1, _STAMPED_AT_ONCE // self.values[0].numel())
        for some in torch.from_numpy(rows).split(at_once):
            yield from map(
                zlib.crc32, bytes_of(self.values.index_select(0, some)).view(len(some), -1).numpy()
            )


class Pictures(Array):
    """Bytes of shape (examples, height, width, channels), which the data set hands on as PIL images."""

    def batch(self, rows: np.ndarray) -> Tensor:
        return super().batch(rows).permute(0, 3, 1, 2).contiguous()

    def example(self, row: int) -> Any:
        return Image.fromarray(self.values[row].squeeze(2).numpy())


class Items(Source):
    """One field of the examples in a list, by row."""

    def __init__(self, values: Mapping[int, Any], name: Hashable) -> None:
        if len(kinds := set(map(type, values.values()))) > 1 and not all(
            issubclass(k, Image.Image) for k in kinds
        ):
            raise Unrecognised("A field is not of the same type in all examples.")
        self.values, self.name = values, name

    def example(self, row: int) -> Any:
        value = self.values[row]
        return _plain(value) if isinstance(value, Tensor) else value


class Files(Source):
    def __init__(
        self, samples: Sequence[Sequence[Any]], load: Callable[[str], Any], root: Any = None
    ) -> None:
        """Each of `samples` begins with a path."""
        self.samples, self.load, self.root = samples, load, root or ""
        self.name = id(samples), load, root

    def example(self, row: int) -> Any:
        return self.load(self._path(row))

    def stamps(self, rows: np.ndarray) -> Iterable[int]:
        for path in map(self._path, rows.tolist()):
            file = os.stat(path)
            yield hash((path, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns))

    def each(self, work: Callable[[Any], Tensor], rows: np.ndarray, workers: int) -> list[Tensor]:
        # Pillow lets other threads run while it decodes and resizes.
        with ThreadPoolExecutor(max(workers, torch.get_num_threads())) as threads:
            return list(threads.map(lambda row: work(self.example(row)), rows.tolist()))

    def _path(self, row: int) -> str:
        return os.path.join(self.root, self.samples[row][0])


def _stamp(value: Any) -> int:
    stamp = zlib.crc32(bytes_of(as_tensor(value)).numpy().data)
    if isinstance(value, Image.Image):  # What its bytes mean can change too.
        meaning = value.mode, value.size, value.getpalette(None), value.info.get("transparency")
        return zlib.crc32(repr(meaning).encode(), stamp)
    return stamp


def _plain(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or tensor.requires_grad or tensor.layout is not torch.strided:
        raise Unrecognised("Only plain tensors in main memory are read in batches.")
    if type(tensor) not in (Tensor, tv_tensors.Image):
        raise Unrecognised(f"A transform may treat {type(tensor).__name__} otherwise than an image.")
    return tensor
