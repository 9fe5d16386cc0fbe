"""Run a layer without the arithmetic of its closed units, and without the gradients of its frozen rows."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # Of an input, a weight and a bias.
_Choice = range | Tensor  # Neighbours, as a ration's units are, need no copy.

# Leaving units out moves activations about. It must save this many multiplications for each that is moved.
_SAVED_PER_MOVED = 200
_BLOCK = 16  # Kernels work on this many units at once, and one is compiled and kept for each shape.


class Narrowed:
    """A `forward` for a linear layer or an ungrouped convolution, which takes its weight to be 0 if unused.

    Args:
        used: A flag for each row and column of the weight.
        learning: A flag for each row that needs a gradient. Without them, the weight must never change.
    """

    def __init__(self, layer: nn.Linear | nn.Conv2d, product: Product, used: Tensor, learning: Tensor | None):
        self._layer, self._product = layer, product
        self._dim = 1 - layer.weight.ndim  # Of the units, in inputs and outputs.
        rows, columns = _in_whole_blocks(used.any(1)), _in_whole_blocks(used.any(0))
        self._constant = learning is None
        learning = torch.zeros_like(rows) if learning is None else rows & (learning | ~used.any(1))
        if not self._constant and not learning.any():
            learning[rows.byte().argmax()] = True  # Plugins, such as SI, count on a gradient.
        still, moving, closed = (flags.nonzero().flatten() for flags in (rows & ~learning, learning, ~rows))
        self._columns = _choice(columns.nonzero().flatten())
        self._still, self._moving = _choice(still), _choice(moving)
        self._padding = (0, 0) * (-1 - self._dim) + (0, len(closed)) if len(closed) else None
        self._order = _choice(torch.cat([still, moving, closed]).argsort())

    @staticmethod
    def may_pay(layer: nn.Linear | nn.Conv2d) -> bool:
        """Whether it could with every unit closed. That is quicker to tell."""
        return layer.weight[0].numel() > _SAVED_PER_MOVED * 2

    @property
    def pays(self) -> bool:
        all_rows, all_columns = self._layer.weight.shape[:2]
        columns, rows = len(self._columns), len(self._still) + len(self._moving)
        saved = all_rows * all_columns - rows * columns + (not self._constant) * len(self._still) * columns
        moved = all_rows + columns * (columns < all_columns)
        return rows * columns > 0 and saved * self._layer.weight[0, 0].numel() >= _SAVED_PER_MOVED * moved

    def __call__(self, input: Tensor) -> Tensor:
        if input.is_nested:  # From a transformer with a padding mask. It cannot be indexed.
            return self._product(input, self._layer.weight, self._layer.bias)
        x = _take(input, self._dim, self._columns)
        parts = [
            self._product(x, block, None) for block in (self._kept if self._constant else self._blocks())
        ]
        y = torch.cat(parts, self._dim) if len(parts) > 1 else parts[0]
        y = _take(y if self._padding is None else pad(y, self._padding), self._dim, self._order)
        bias = self._layer.bias
        return y if bias is None else y.add_(bias if self._dim == -1 else bias[:, None, None])

    @cached_property
    def _kept(self) -> list[Tensor]:
        return self._blocks()

    def _blocks(self) -> list[Tensor]:
        weight = self._layer.weight
        sources = (weight.detach(), self._still), (weight, self._moving)
        return [_take(_take(source, 0, rows), 1, self._columns) for source, rows in sources if len(rows)]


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
