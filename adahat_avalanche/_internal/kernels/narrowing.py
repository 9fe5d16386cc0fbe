"""Run a layer without the arithmetic of its closed units, and without the gradients of its frozen rows."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from adahat_avalanche._internal.kernels.centre_tap import convolve
from adahat_avalanche._internal.structure.replica import Replica

_Choice = range | Tensor  # Neighbouring units need no copy.

# Leaving units out moves activations about. It must save this many multiplications for each that is moved.
_SAVED_PER_MOVED = 200
_BLOCK = 16  # Kernels work on this many units at once, and one is compiled and kept for each shape.


class Narrowing:
    """The rows and columns that a linear layer or an ungrouped convolution has to compute.

    Args:
        shape: The weight's.
        used: Flags of shape (rows, columns). The weight is taken to be 0 elsewhere.
        learning: Flags of shape (rows,) on those that need a gradient, or None for constant weights.
    """

    def __init__(self, shape: torch.Size, used: Tensor, learning: Tensor | None) -> None:
        self._dim = 1 - len(shape)  # Of the units, in inputs and outputs.
        needed = used.any(1)
        rows, columns = _in_whole_blocks(needed), _in_whole_blocks(used.any(0))
        moves = torch.zeros_like(rows) if learning is None else rows & (learning | ~needed)
        if learning is not None and not moves.any():
            moves[rows.byte().argmax()] = True  # Plugins, such as SI, count on a gradient.
        still, moving, closed = (flags.nonzero().flatten() for flags in (rows & ~moves, moves, ~rows))
        self._columns = _choice(columns.nonzero().flatten())
        self._still, self._moving = _choice(still), _choice(moving)
        self._padding = (0, 0) * (-1 - self._dim) + (0, len(closed)) if len(closed) else None
        self._order = _choice(torch.cat([still, moving, closed]).argsort())

        width, height = len(self._columns), len(still) + len(moving)
        saved = shape[0] * shape[1] - height * width + (learning is not None) * len(still) * width
        moved = shape[0] + width * (width < shape[1])
        self.pays = height * width > 0 and saved * shape[2:].numel() >= _SAVED_PER_MOVED * moved

    def apply(self, layer: Any) -> None:
        """Make a replica's layer compute only those parts, with the weight that it has now."""
        sources = (layer.weight.detach(), self._still), (layer.weight, self._moving)
        blocks = [_take(_take(source, 0, rows), 1, self._columns) for source, rows in sources if len(rows)]
        vars(layer)["forward"] = partial(self._forward, layer, blocks)

    def _forward(self, layer: Any, blocks: list[Tensor], input: Tensor) -> Tensor:
        product: Any = linear if self._dim == -1 else partial(convolve, layer)
        if input.is_nested:  # From a transformer with a padding mask. It cannot be indexed.
            return product(input, layer.weight, layer.bias)
        x = _take(input, self._dim, self._columns)
        parts = [product(x, block, None) for block in blocks]
        y = torch.cat(parts, self._dim) if len(parts) > 1 else parts[0]
        y = _take(y if self._padding is None else pad(y, self._padding), self._dim, self._order)
        bias = layer.bias
        return y if bias is None else y.add_(bias if self._dim == -1 else bias[:, None, None])


def plan_narrowing(
    replica: Replica, used: Mapping[str, Tensor], learning: Mapping[str, Tensor]
) -> dict[str, Narrowing]:
    """For each layer that gains by it, by the layer's name. `used` and `learning` flag weights, by theirs.

    A weight that is not in `learning` is constant.
    """
    plans = {}
    for name, layer in replica.modules.items():
        weight = f"{name}.weight"
        # By exact type, because a subclass may do anything.
        plain = type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
        if not plain or weight not in used or "forward" in vars(layer):
            continue
        if (shape := layer.weight.shape)[1:].numel() > 2 * _SAVED_PER_MOVED:  # Or it could never pay.
            flags = _rows_by_columns(used[weight], shape)
            rows = (flags & _rows_by_columns(learning[weight], shape)).any(1) if weight in learning else None
            if (narrowing := Narrowing(shape, flags, rows)).pays:
                plans[name] = narrowing
    return plans


def narrow(replica: Replica, plans: Mapping[str, Narrowing]) -> None:
    for name, narrowing in plans.items():
        narrowing.apply(replica.modules[name])


def _rows_by_columns(flags: Tensor, shape: torch.Size) -> Tensor:
    return (flags.flatten(2).any(2) if flags.ndim > 2 else flags).expand(shape[:2])


def _in_whole_blocks(flags: Tensor) -> Tensor:
    """The flags, with the first few of the others set too."""
    return flags | ((~flags).cumsum(0) <= -flags.sum() % _BLOCK)


def _choice(indices: Tensor) -> _Choice:
    first = int(indices[0]) if len(indices) else 0
    neighbours = range(first, first + len(indices))
    return neighbours if indices.tolist() == list(neighbours) else indices


def _take(tensor: Tensor, dim: int, choice: _Choice) -> Tensor:
    if isinstance(choice, range):
        return tensor if len(choice) == tensor.shape[dim] else tensor.narrow(dim, choice.start, len(choice))
    if dim != -1 and tensor.ndim == 4 and tensor.stride(1) == 1 < tensor.stride(3):  # It stays channels last.
        return tensor.permute(0, 2, 3, 1).index_select(3 if dim else 0, choice).permute(0, 3, 1, 2)
    return tensor.index_select(dim, choice)
