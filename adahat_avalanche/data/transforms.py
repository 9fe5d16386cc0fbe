"""Batch versions of the transforms that Avalanche's classic benchmarks apply to one example at a time.

A step owns the batch that it is given, and may overwrite it. A batch of PIL images is a uint8 tensor of
shape (batch, channels, height, width). On a batch of one, a random step draws exactly what torchvision
draws, so that it can be checked against the data set.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from avalanche.benchmarks.utils.classification_dataset import lookup
from torch import Tensor, nn
from torchvision import transforms
from torchvision.transforms.functional import pad

from adahat_avalanche.data.labels import labels_at
from adahat_avalanche.data.nesting import Unrecognised

Step = Callable[[Tensor], Tensor]


class RandomStep(partial[Tensor]):
    """A step that draws from the global generator."""


def batch_steps(transform: Any) -> list[Step]:
    """The steps that do to a batch what `transform` does to each example."""
    if transform is None:
        return []
    if type(transform) in (transforms.Compose, nn.Sequential):
        return [step for inner in getattr(transform, "transforms", transform) for step in batch_steps(inner)]
    # By exact type, because a subclass may do anything.
    if type(transform) not in _BATCH_VERSIONS:
        raise Unrecognised(f"There is no batch version of {type(transform).__name__}.")
    return [_BATCH_VERSIONS[type(transform)](transform)]


def to_unit_range(images: Tensor, dtype: torch.dtype) -> Tensor:
    return images.to(dtype).div_(255)


def _to_tensor(_: transforms.ToTensor) -> Step:
    return partial(to_unit_range, dtype=torch.get_default_dtype())


def _normalize(transform: transforms.Normalize) -> Step:
    if transform.inplace:
        raise Unrecognised("An in-place Normalize can rewrite the data set as it is read.")
    mean, std = (
        torch.as_tensor(statistic, dtype=torch.float64).reshape(-1, 1, 1)
        for statistic in (transform.mean, transform.std)
    )
    return lambda images: images.sub_(mean.to(images.dtype)).div_(std.to(images.dtype))


def then(steps: list[Step], step: Step) -> list[Step]:
    """`steps` followed by `step`, except that pixels are permuted while still bytes, which is quicker."""
    if steps and isinstance(step, _PermutePixels) and getattr(steps[-1], "func", None) is to_unit_range:
        return [*steps[:-1], step, steps[-1]]
    return [*steps, step]


class _PermutePixels:
    def __init__(self, transform: PixelsPermutation) -> None:
        self.order = torch.as_tensor(transform.permutation)

    def __call__(self, images: Tensor) -> Tensor:
        return images.flatten(1).gather(1, self.order.expand(len(images), -1)).view(images.shape)


def _random_crop(transform: transforms.RandomCrop) -> Step:
    if transform.pad_if_needed:
        raise Unrecognised("There is no batch version of RandomCrop with pad_if_needed.")
    height, width = transform.size

    def crop(images: Tensor) -> Tensor:
        if transform.padding is not None:
            images = pad(images, transform.padding, transform.fill, transform.padding_mode)
        if images.shape[-2:] == (height, width):
            return images
        windows = images.unfold(-2, height, 1).unfold(-2, width, 1)
        top, left = (torch.randint(choices, (len(images),)) for choices in windows.shape[-4:-2])
        return windows[torch.arange(len(images)), ..., top, left, :, :]

    return RandomStep(crop)


def _random_flip(transform: Any, dim: int) -> Step:
    def flip(images: Tensor) -> Tensor:
        chosen = torch.rand(len(images)) < transform.p
        images[chosen] = images[chosen].flip(dim)
        return images

    return RandomStep(flip)


def _remap_labels(transform: partial[Any]) -> Step:
    if transform.func is not lookup:
        raise Unrecognised("The only partial function with a batch version is Avalanche's class mapping.")
    (mapping,) = transform.args
    table = labels_at(mapping, np.arange(len(mapping)))
    return lambda labels: table.index_select(0, labels.long())


_BATCH_VERSIONS: dict[type, Callable[[Any], Step]] = {
    transforms.ToTensor: _to_tensor,
    transforms.Normalize: _normalize,
    transforms.RandomCrop: _random_crop,
    transforms.RandomHorizontalFlip: partial(_random_flip, dim=-1),
    transforms.RandomVerticalFlip: partial(_random_flip, dim=-2),
    PixelsPermutation: _PermutePixels,
    partial: _remap_labels,
}
