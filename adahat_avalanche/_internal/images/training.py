"""Train one task of an `ImageModel` on image files."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import LRSchedulerPlugin
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import RandomResizedCrop

from adahat_avalanche._internal.images.catalog import Task
from adahat_avalanche._internal.images.model import ImageModel
from adahat_avalanche._internal.images.reading import read_image
from adahat_avalanche._internal.strategies import HAT, RationedHAT

_BATCH_SIZE = 32
_LEAST_AREA = 0.8  # Of a random crop.
_CACHED_PIXELS = 512 * 160 * 160  # A small folder's photos are decoded once, and not at every step.


def default_steps(images: int, classes: int, pretrained: bool) -> int:
    """More for more images, but not in proportion: a few need many passes, and thousands need one or two.

    A pretrained network's head starts as a linear probe. Any other needs steps for each class to learn it.
    """
    if pretrained:
        return max(min(round(math.sqrt(images)), 300), 5)
    return 4 * max(min(round(3 * math.sqrt(images)), 1000), 30, classes)


def train(
    model: ImageModel, task: Task, files: list[list[str]], steps: int, advance: Callable[[], None]
) -> None:
    """Train the task, new or not, on the `files` of each of its classes."""
    gated, catalog = model.gated, model.catalog
    images = _Images(model, files, task.bits)
    if catalog.pretrained:
        # They never change, so their gradients need not be computed.
        for layer in gated.store.network.plan.layers:
            gated.net.get_parameter(layer.weight).requires_grad_(False)
    kind: Any = HAT if catalog.pretrained else partial(RationedHAT, expected_tasks=catalog.expected_tasks)
    rate = 0.01 if catalog.pretrained else 0.003
    optimizer = torch.optim.Adam([p for p in gated.parameters() if p.requires_grad], rate)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    plugins = [_EvenBatches(images, steps, advance), LRSchedulerPlugin(cosine, step_granularity="iteration")]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers specified")
        strategy = kind(
            model=gated,
            optimizer=optimizer,
            train_mb_size=_BATCH_SIZE,
            device=model.device,
            plugins=plugins,
            evaluator=None,
            fast_data=False,
            infer_tasks=True,
        )
    dataset = AvalancheDataset([images], data_attributes=[DataAttribute(images.targets, "targets")])
    experience = benchmark_from_datasets(train=[dataset]).train_stream[0]
    experience.continues_task = task.label
    strategy.train(experience)
    gated.eval()


class _Images(Dataset[tuple[Tensor, int]]):
    def __init__(self, model: ImageModel, files: list[list[str]], bits: int | None) -> None:
        self.files, self._model = files, model
        self._paths = [path for paths in files for path in paths]
        self.targets = [target for target, paths in enumerate(files) for _ in paths]
        size = model.catalog.size
        self._read = lru_cache(_CACHED_PIXELS // size**2)(partial(read_image, side=size, bits=bits))
        # No mirroring: left and right may be what tells the classes apart.
        self._crop = RandomResizedCrop(size, scale=(_LEAST_AREA, 1))

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._model.normalized(self._read(self._paths[index])), self.targets[index]

    def augmented(self, path: str) -> Tensor:
        return self._model.normalized(self._crop(self._read(path)))


class _EvenBatches(SupervisedPlugin):
    """One epoch of `steps` full batches, in which the classes take turns.

    So a rare class is not drowned, batch normalisation never meets a batch of one, and the gates anneal
    once: they start an epoch half shut, which a small folder would otherwise suffer at every step.
    """

    def __init__(self, images: _Images, steps: int, advance: Callable[[], None]) -> None:
        super().__init__()
        self._images, self._steps, self._advance = images, steps, advance

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        strategy.dataloader = self

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[Tensor]]:
        turns = _reshuffled(list(range(len(self._images.files))))
        paths = [_reshuffled(paths) for paths in self._images.files]
        for _ in range(self._steps):
            targets = [next(turns) for _ in range(_BATCH_SIZE)]
            x = torch.stack([self._images.augmented(next(paths[target])) for target in targets])
            yield [x, torch.tensor(targets)]
            self._advance()


def _reshuffled(items: list[Any]) -> Iterator[Any]:
    """The items without end, in a new order each time round."""
    while True:
        yield from (items[index] for index in torch.randperm(len(items)).tolist())
