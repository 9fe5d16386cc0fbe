"""Try an export on other sizes than it was traced on.

A trace records one path through the network's code. The conditions that `torch.export` attaches to it are
too strict to enforce: ResNet-18, traced on 32 pixels, would refuse 64, because a stride changes.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from adahat_avalanche._internal.export.tracing import Bounds

_LARGEST_SIZE = 1024  # Bounds beyond this are too costly to try.


def sample(example: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An input of this shape. Whole numbers may be token ids, so those come from the example."""
    generator = torch.Generator().manual_seed(0)
    if example.is_floating_point():
        return torch.rand(shape, generator=generator).to(example.dtype)
    return example.cpu().flatten()[torch.randint(example.numel(), shape, generator=generator)]


def other_batches(x: Tensor, bounds: Bounds) -> Iterator[Tensor]:
    for size in sorted({1, len(x), len(x) + 1} | _just_outside(bounds, 0)):
        yield sample(x, (size, *x.shape[1:]))


def other_sizes(x: Tensor, bounds: Bounds) -> Iterator[Tensor]:
    """Inputs with one dimension changed, or several equal ones, since an image may have to be square."""
    dims = range(1, x.ndim)
    shapes = set()
    for dim in dims:
        old = x.shape[dim]
        for size in {old // 2, old + 1, 2 * old} - {0} | _just_outside(bounds, dim):
            shapes.add(tuple(size if other == dim else x.shape[other] for other in dims))
            shapes.add(tuple(size if x.shape[other] == old else x.shape[other] for other in dims))
    return (sample(x, (1, *shape)) for shape in sorted(shapes))


def _just_outside(bounds: Bounds, dim: int) -> set[int]:
    """The nearest sizes at which the network may take another branch."""
    lower, upper = bounds.get(dim, (0, _LARGEST_SIZE + 1))
    return {int(size) for size in (lower - 1, upper + 1) if 1 <= size <= _LARGEST_SIZE + 1}


def agree(export: Callable[[Tensor], Tensor], network: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Whether the export gives the network's logits, if the network takes this input at all."""
    try:
        expected = network(x.clone())
    except Exception:
        return True
    try:
        found = export(x.clone())
    except Exception:
        return False
    if found.shape != expected.shape:
        return False
    # Well above rounding, which grows with the logits, and well below what another branch would change.
    tolerance = torch.finfo(expected.dtype).eps ** 0.5
    scale = 1 + abs(float(expected.nan_to_num().max()))
    return torch.allclose(found, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
