"""A folder of images, with a subfolder for each class, as a benchmark whose tasks divide the classes."""

import logging
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.scenarios.deprecated.generators import tensors_benchmark
from torch import Tensor
from torchvision.transforms import ConvertImageDtype
from torchvision.transforms.functional import pil_to_tensor

from adahat_avalanche._internal.experiments.benchmarks import PRETRAINED_RESNET, Benchmark
from adahat_avalanche._internal.images.folders import typical_side
from adahat_avalanche._internal.images.names import listed, printable
from adahat_avalanche._internal.images.reading import read_image
from adahat_avalanche._internal.images.task_images import gather

_LARGEST_SIDE = 224
_TASKS = 5

Files = tuple[tuple[str, ...], ...]
"""The paths of each class's images."""


def folder_benchmark(folder: Path) -> Benchmark:
    """It is named for the folder and its pictures, so that no run on other pictures is taken for its own."""
    folder = folder.resolve()
    images = gather(folder, None, 0, None, _warn, stage=lambda *_: lambda: None)
    if untested := images.task.unscored:
        raise ValueError(
            f"{folder} leaves no image to test on for {listed(untested)}. Give each class at least five "
            "different images, or some in the test split."
        )
    train, test = (
        tuple(tuple(part[name]) for name in images.task.classes)
        for part in (images.training, images.held_out)
    )
    checksums = [[zlib.crc32(Path(path).read_bytes()) for path in paths] for paths in train + test]
    checksum = zlib.crc32(repr(checksums).encode())
    side = min(typical_side(images.training), _LARGEST_SIDE)
    return Benchmark(
        f"{printable(folder.name)}-{checksum:08x}",
        _DividedClasses(train, test, side, images.task.bits, checksum),
        PRETRAINED_RESNET,
        settings={"tasks": min(_TASKS, len(train) // 2), "epochs": 5, "batch_size": 32},
    )


@dataclass(frozen=True)
class _DividedClasses:
    train: Files
    test: Files
    side: int
    bits: int | None
    checksum: int
    """So that files that have changed are decoded again."""

    def __call__(self, n_tasks: int, seed: int) -> CLScenario:
        if 2 * n_tasks > len(self.train):
            raise ValueError(
                f"A task needs two classes, and the folder has {len(self.train)}. Set tasks to at most "
                f"{len(self.train) // 2}."
            )
        return _scenario(self, n_tasks)


@lru_cache(maxsize=1)  # A worker's runs share the decoded images.
def _scenario(images: _DividedClasses, n_tasks: int) -> CLScenario:
    def task(files: Files, classes: Any) -> tuple[Tensor, Tensor]:
        examples = [(path, label) for label, place in enumerate(classes) for path in files[place]]
        pixels = [pil_to_tensor(read_image(path, images.side, images.bits)) for path, _ in examples]
        return torch.stack(pixels), torch.tensor([label for _, label in examples])

    groups = np.array_split(range(len(images.train)), n_tasks)
    to_unit_range = ConvertImageDtype(torch.float32)
    return tensors_benchmark(
        [task(images.train, classes) for classes in groups],
        [task(images.test, classes) for classes in groups],
        task_labels=range(n_tasks),
        train_transform=to_unit_range,
        eval_transform=to_unit_range,
    )


def _warn(message: str) -> None:
    logging.getLogger(__name__).warning(printable(message))
