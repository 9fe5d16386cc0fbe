"""Which of torchvision's transforms always give the same result, so that it can be kept."""

from collections.abc import Callable
from typing import Any

import torch
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms._presets import ImageClassification

from adahat_avalanche._internal.data.nesting import Unrecognised
from adahat_avalanche._internal.data.transforms import UnitRange, is_hooked

_MOST_DRAWS = 64


def _types(names: str) -> list[type]:
    return [
        getattr(version, name) for name in names.split() for version in (v1, v2) if hasattr(version, name)
    ]


def _has_no_range(*names: str) -> Callable[[Any], bool]:
    """Whether each of these settings is absent, or gives pairs of equal bounds."""

    def check(transform: Any) -> bool:
        ranges = [getattr(transform, name) or () for name in names]
        return all(bounds[::2] == bounds[1::2] for bounds in ranges)

    return check


# By exact type, because a subclass may do anything.
_CONDITIONS: dict[type, Callable[[Any], bool]] = {
    **dict.fromkeys(
        _types(
            "CenterCrop ConvertImageDtype Grayscale Identity LinearTransformation Normalize Pad PILToTensor "
            "Resize RGB ToDtype ToImage ToPILImage ToPureTensor ToTensor UniformTemporalSubsample"
        ),
        lambda _: True,
    ),
    **dict.fromkeys([ImageClassification, PixelsPermutation, UnitRange], lambda _: True),
    **dict.fromkeys(
        _types(
            "RandomAdjustSharpness RandomAutocontrast RandomEqualize RandomGrayscale RandomHorizontalFlip "
            "RandomInvert RandomPosterize RandomSolarize RandomVerticalFlip"
        ),
        lambda transform: transform.p in (0, 1),
    ),
    **dict.fromkeys(_types("RandomRotation"), _has_no_range("degrees")),
    **dict.fromkeys(_types("GaussianBlur"), _has_no_range("sigma")),
    **dict.fromkeys(_types("JPEG"), _has_no_range("quality")),
    **dict.fromkeys(
        _types("RandomAffine"),
        lambda affine: _has_no_range("degrees", "scale", "shear")(affine) and not any(affine.translate or ()),
    ),
    **dict.fromkeys(
        _types("RandomApply"),
        lambda group: group.p == 1 and all(map(is_deterministic, group.transforms)),
    ),
}
_EXACT_ON_BATCHES = {UnitRange, *_types("CenterCrop Normalize Pad RandomAffine RandomRotation")}


def is_deterministic(transform: Any) -> bool:
    condition = _CONDITIONS.get(type(transform))
    return condition is not None and not is_hooked(transform) and condition(transform)


def is_exact_on_batches(transform: Any) -> bool:
    """Whether a deterministic transform gives a batch of tensors the very bits that it gives each alone."""
    return type(transform) in _EXACT_ON_BATCHES


def count_draws(work: Callable[[], object]) -> int:
    """How many numbers `work` takes from the global generator, as a rotation by a fixed angle does."""
    before = torch.get_rng_state()
    with torch.random.fork_rng(devices=[]):
        work()
        after = torch.get_rng_state()
    twin = torch.Generator().set_state(before)
    for count in range(_MOST_DRAWS):
        if torch.equal(twin.get_state(), after):
            return count
        torch.rand(1, generator=twin)
    raise Unrecognised("The transforms draw more random numbers than expected.")
