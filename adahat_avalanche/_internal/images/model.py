"""`ImageModel`: a model folder, opened."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize, pil_to_tensor

from adahat_avalanche._internal.devices import usable_device
from adahat_avalanche._internal.images import backbones, store
from adahat_avalanche._internal.images.catalog import Catalog, Task
from adahat_avalanche._internal.images.reading import UnreadableImageError, read_image
from adahat_avalanche._internal.model import GatedModel
from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.task_inference.densities import Densities
from adahat_avalanche._internal.task_inference.inference import ready_recogniser, recogniser

File = str | os.PathLike[str]
_FEW_IMAGES = 100
_BATCH_PIXELS = 64 * 64 * 64  # 64 of the smallest images, and fewer of larger ones


@dataclass(frozen=True)
class Prediction:
    path: File
    task: str
    class_name: str
    probability: float
    """Among the task's classes."""


class ImageModel:
    """A folder that `adahat learn` made: its `GatedModel` as `gated`, its names and its preprocessing."""

    def __init__(self, gated: GatedModel, catalog: Catalog) -> None:
        self.gated, self.catalog = gated, catalog

    @classmethod
    def open(cls, folder: File, device: str | torch.device = "cpu") -> ImageModel:
        """Load a model folder onto a device. That needs no network, and runs no code from the folder."""
        folder, device = Path(folder).expanduser(), usable_device(device)
        catalog, weights = store.read(folder)
        gated = GatedModel(backbones.build(catalog, download=False))
        try:
            gated.load_state_dict(torch.load(io.BytesIO(weights), map_location="cpu", weights_only=True))
        except Exception as error:
            raise store.damaged(folder) from error
        if sorted(gated.tasks) != sorted(task.label for task in catalog.tasks.values()):
            raise store.damaged(folder)
        return cls(gated.to(device).eval(), catalog)

    @property
    def device(self) -> torch.device:
        return next(self.gated.parameters()).device

    @property
    def tasks(self) -> dict[str, Task]:
        """By name. Each has a `label` in `gated`, its `classes` in the logits' order, and an `accuracy`."""
        return self.catalog.tasks

    def outweighed_tasks(self) -> list[str]:
        """Those with so few images beside another task that inferring the task seldom finds them."""
        if not isinstance(recogniser(self.gated.dispatcher), Densities):
            return []
        most = max((task.trained_on for task in self.tasks.values()), default=0)
        return [name for name, task in self.tasks.items() if task.trained_on < min(_FEW_IMAGES, most / 4)]

    def preprocess(self, path: File, task: str | None = None) -> Tensor:
        """An image file as the network takes it: 3 × size × size, on the CPU.

        The `task` matters only to a 16-bit file, which is read at the depth of those that it trained on.
        """
        return self.normalized(read_image(path, self.catalog.size, self.catalog.bits(task)))

    def normalized(self, image: Image.Image) -> Tensor:
        return normalize(pil_to_tensor(image) / 255, self.catalog.mean, self.catalog.std)

    def export(self, task: str) -> nn.Module:
        """The task as a plain module, from a batch of `preprocess`ed images to its classes' logits."""
        return self.gated.export(self.catalog.task(task).label)

    def predict(
        self,
        paths: File | Iterable[File],
        task: str | None = None,
        on_unreadable: Callable[[ValueError], None] | None = None,
    ) -> Iterator[Prediction]:
        """A prediction for one file, or for each in order. Without a `task`, each image's own is inferred.

        A file that cannot be read raises a ValueError, unless `on_unreadable` is there to take it.
        """
        label = None if task is None else self.catalog.task(task).label
        if not self.tasks:
            raise ValueError("This model has no task left. Teach it one with adahat learn.")
        names = {task.label: name for name, task in self.tasks.items()}
        files = [paths] if isinstance(paths, str | os.PathLike) else paths
        for batch, x in self._batches(files, task, on_unreadable):
            x = x.to(self.device)
            with torch.no_grad(), self.gated.constant_weights():
                if label is None:
                    labels, logits = ready_recogniser(self.gated.dispatcher).predict(Call((x,)), 0)
                else:
                    logits = self.gated(x, labels := torch.full((len(x),), label, device=x.device))
            for path, its_label, row in zip(batch, labels.tolist(), logits.cpu(), strict=True):
                classes = self.tasks[names[its_label]].classes
                # The row is padded to the widest task's, which must not touch this task's rounding.
                probability, best = row[: len(classes)].softmax(0).max(0)
                yield Prediction(path, names[its_label], classes[best], float(probability))

    def _batches(
        self, paths: Iterable[File], task: str | None, on_unreadable: Callable[[ValueError], None] | None
    ) -> Iterator[tuple[list[File], Tensor]]:
        batch, inputs = [], []
        for path in paths:
            try:
                inputs.append(self.preprocess(path, task))
                batch.append(path)
            except UnreadableImageError as error:
                if on_unreadable is None:
                    raise
                on_unreadable(error)
            if len(batch) * self.catalog.size**2 >= _BATCH_PIXELS:
                yield batch, torch.stack(inputs)
                batch, inputs = [], []
        if batch:
            yield batch, torch.stack(inputs)

    def contents(self) -> tuple[Catalog, bytes]:
        """What its folder stores, with the capacity brought up to date."""
        summary = self.gated.summary()
        sizes = [math.prod(layer.shape) for layer in summary.layers]
        used = sum(layer.in_use * size for layer, size in zip(summary.layers, sizes, strict=True))
        self.catalog.free_share, self.catalog.task_bytes = 1 - used / sum(sizes), summary.task_bytes
        weights = io.BytesIO()
        torch.save(self.gated.state_dict(), weights)
        return self.catalog, weights.getvalue()
