"""Random crops and flips of whole batches.

The host draws the numbers and the batch's device applies them, so a seed gives the same batches everywhere.
For one example, a step draws exactly what torchvision draws.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.functional import get_dimensions, pad

from adahat_avalanche._internal.data.transfer import sent


@dataclass(frozen=True, eq=False)
class RandomStep:
    draw: Callable[[int], Sequence[Tensor]]
    """Takes a number of examples, and draws from the global generator. Each result has a value for each."""
    apply: Callable[..., Tensor]
    """Takes the batch, and those results on its device."""


Draws = dict[RandomStep, Sequence[Tensor]]
DrawOrder = Callable[[Sequence[Sequence[RandomStep]], Iterable[int]], Draws]
"""Takes the random steps of each part of a data set, and the part that each example of a batch is from."""


def step_by_step(steps: Sequence[Sequence[RandomStep]], owners: Iterable[int]) -> Draws:
    """Each step draws for all its examples at once."""
    return {
        step: step.draw(count) for owner, count in sorted(Counter(owners).items()) for step in steps[owner]
    }


def example_by_example(steps: Sequence[Sequence[RandomStep]], owners: Iterable[int]) -> Draws:
    """The stock loader's order, which takes longer."""
    drawn = defaultdict(list)
    for step in (step for owner in owners for step in steps[owner]):
        drawn[step].append(step.draw(1))
    return {step: list(map(torch.cat, zip(*numbers, strict=True))) for step, numbers in drawn.items()}


def unused_draws(count: int) -> RandomStep:
    """Stands for a transform that draws though it has no choice, so that later numbers stay the same."""

    def draw(examples: int) -> list[Tensor]:
        torch.rand(count * examples)
        return []

    return RandomStep(draw, lambda images: images)


def random_flip(transform: Any, _: Any, dim: int) -> list[RandomStep]:
    def flip(images: Tensor, chosen: Tensor) -> Tensor:
        return torch.where(chosen.view(-1, *[1] * (images.ndim - 1)), images.flip(dim), images)

    return [RandomStep(lambda examples: [torch.rand(examples) < transform.p], flip)]


def random_crop(transform: Any, example: Any) -> list[RandomStep] | None:
    is_v2, padding = isinstance(transform, v2.Transform), transform.padding
    if transform.pad_if_needed or not isinstance(transform.fill, int | float):
        return None
    if is_v2 and padding:
        padding = [padding[side] for side in (0, 2, 1, 3)]  # From left, right, top, bottom.
    padded = _padding(get_dimensions(example)[1:], padding or 0, transform.fill, transform.padding_mode)
    height, width = transform.size
    room = padded(torch.empty(1, *get_dimensions(example)[1:])).shape
    choices = room[1] - height + 1, room[2] - width + 1
    # Along a side with no room, v2 draws nothing. v1 does, unless the other side has none either.
    is_drawn = [count > 1 if is_v2 else max(choices) > 1 for count in choices]

    def draw(examples: int) -> list[Tensor]:
        return [
            torch.randint(count, (examples,)) if drawn else torch.zeros(examples, dtype=torch.int64)
            for count, drawn in zip(choices, is_drawn, strict=True)
        ]

    def crop(images: Tensor, top: Tensor, left: Tensor) -> Tensor:
        windows = padded(images).unfold(-2, height, 1).unfold(-2, width, 1)
        return windows[torch.arange(len(images), device=images.device), ..., top, left, :, :]

    return [RandomStep(draw, crop)]


def _padding(size: Sequence[int], padding: Any, fill: float, mode: str) -> Callable[[Tensor], Tensor]:
    if mode == "constant":
        return partial(pad, padding=padding, fill=fill)
    # The other modes repeat rows and columns. torchvision would list them anew for each batch, and wait.
    places = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij"))
    rows, columns = pad(places, padding, padding_mode=mode)
    sides = cache(lambda device: (sent(rows[:, :1], device), sent(columns[:1], device)))
    return lambda images: images[..., *sides(images.device)]
