"""Batch versions of transforms, which give the same bits on any device and never make the host wait.

A step owns the batch that it is given, and may overwrite it. A batch of PIL images is a uint8 tensor of
shape (batch, channels, height, width).
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_to_tensor

from adahat_avalanche._internal.data.augmentation import RandomStep, random_crop, random_flip
from adahat_avalanche._internal.data.transfer import sent

Step = Callable[[Tensor], Tensor] | RandomStep


class UnitRange:
    """What Avalanche's MNIST does to its bytes."""

    def __call__(self, images: Tensor) -> Tensor:
        return _to_unit_range(images, torch.float32)


def flattened(transform: Any) -> list[Any]:
    """The transforms that `transform` applies in turn."""
    if transform is None:
        return []
    if type(transform) in (v1.Compose, v2.Compose, nn.Sequential) and not is_hooked(transform):
        return [each for inner in getattr(transform, "transforms", transform) for each in flattened(inner)]
    return [transform]


def is_hooked(transform: Any) -> bool:
    hooks = "_forward_hooks", "_forward_pre_hooks", "forward", "transform"
    return any(getattr(transform, "__dict__", {}).get(name) for name in hooks)


def as_tensor(example: Any) -> Tensor:
    """An example as a row of a batch."""
    return pil_to_tensor(example) if isinstance(example, Image.Image) else torch.as_tensor(example)


def has_batch_version(transform: Any) -> bool:
    return type(transform) in _BATCH_VERSIONS  # By exact type, because a subclass may do anything.


def batch_steps(transform: Any, example: Any) -> list[Step] | None:
    """The steps that do to a batch what `transform` does to examples like this one, if there are any."""
    is_bytes = isinstance(example, Image.Image) and example.mode in ("L", "RGB")
    if has_batch_version(transform) and (is_bytes or isinstance(example, Tensor)):
        return _BATCH_VERSIONS[type(transform)](transform, example)
    return None


def then(steps: list[Step], step: Step) -> list[Step]:
    """`steps` followed by `step`, except that pixels are permuted while still bytes, which is quicker."""
    if steps and isinstance(step, _PermutePixels) and getattr(steps[-1], "func", None) is _to_unit_range:
        return [*steps[:-1], step, steps[-1]]
    return [*steps, step]


def _to_unit_range(images: Tensor, dtype: torch.dtype) -> Tensor:
    # CUDA divides by a Python number by multiplying with its inverse, which rounds differently.
    images = images.to(dtype)
    return images.div_(images.new_full((), 255))


def _to_tensor(_: Any, example: Any) -> list[Step]:
    return [] if isinstance(example, Tensor) else [partial(_to_unit_range, dtype=torch.get_default_dtype())]


def _convert(transform: Any, example: Any) -> list[Step] | None:
    if not isinstance(example, Tensor) or example.dtype is not torch.uint8:
        return [] if getattr(example, "dtype", None) is transform.dtype else None
    if not isinstance(transform.dtype, torch.dtype) or not transform.dtype.is_floating_point:
        return None
    if type(transform) is v1.ConvertImageDtype:
        return [partial(_to_unit_range, dtype=transform.dtype)]
    scale = getattr(transform, "scale", True)
    return [partial(v2.functional.to_dtype, dtype=transform.dtype, scale=scale)]


def _normalize(transform: Any, example: Tensor) -> list[Step]:
    def on_each_device(statistic: Any) -> Callable[[torch.device], Tensor]:
        values = torch.as_tensor(statistic, dtype=example.dtype)
        return cache(partial(sent, values.view(-1, 1, 1) if values.ndim < 2 else values))

    mean, std = on_each_device(transform.mean), on_each_device(transform.std)
    return [lambda images: images.sub_(mean(images.device)).div_(std(images.device))]


class _PermutePixels:
    def __init__(self, transform: PixelsPermutation) -> None:
        self.order = cache(partial(sent, torch.as_tensor(np.asarray(transform.permutation))))

    def __call__(self, images: Tensor) -> Tensor:
        order = self.order(images.device).expand(len(images), -1)
        return images.flatten(1).gather(1, order).view(images.shape)


_BATCH_VERSIONS: dict[type, Callable[[Any, Any], Any]] = {
    UnitRange: lambda *_: [partial(_to_unit_range, dtype=torch.float32)],
    PixelsPermutation: lambda transform, _: [_PermutePixels(transform)],
    **dict.fromkeys(
        [v1.PILToTensor, v2.PILToTensor, v2.ToImage, v2.ToPureTensor, v2.Identity], lambda *_: []
    ),
    **dict.fromkeys([v1.ToTensor, v2.ToTensor], _to_tensor),
    **dict.fromkeys([v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype], _convert),
    **dict.fromkeys([v1.Normalize, v2.Normalize], _normalize),
    **dict.fromkeys([v1.RandomCrop, v2.RandomCrop], random_crop),
    **dict.fromkeys([v1.RandomHorizontalFlip, v2.RandomHorizontalFlip], partial(random_flip, dim=-1)),
    **dict.fromkeys([v1.RandomVerticalFlip, v2.RandomVerticalFlip], partial(random_flip, dim=-2)),
}
