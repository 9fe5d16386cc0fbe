"""What each operator needs of its tensors' axes, if units are to be removed from them.

An operator's rule names the axes that it can do with less of. Every other axis of its inputs and its output
keeps its size, so an operator without a rule is safe.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from adahat_avalanche._internal.export.simplifying import constant, operator_name

Axis = tuple[fx.Node, int]


@dataclass(frozen=True)
class Tie:
    """Entries that stay or go together: each of `source`'s, with `repeat` of `target`'s from `start` on."""

    source: Axis
    target: Axis
    repeat: int = 1
    start: int = 0


@dataclass(frozen=True)
class Need:
    """The entries of an axis that an operator cannot do without."""

    axis: Axis
    entries: Tensor


Rule = Callable[[Any], Iterator[Tie | Need]]


def shape(node: Any) -> tuple[int, ...]:
    return node.meta["shape"]


def axis(node: fx.Node, dim: int) -> Axis:
    return node, dim % len(shape(node))


def groups(layer: fx.Node) -> Any:
    return layer.args[6] if len(layer.args) > 6 else 1


def used_columns(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).ne(0).flatten(1).any(1)


def _same(source: Any, source_dim: int, target: fx.Node, target_dim: int) -> Iterator[Tie]:
    """Tie two axes, unless the first is absent or is broadcast."""
    present = isinstance(source, fx.Node) and shape(source)
    if present and shape(source)[source_dim] == shape(target)[target_dim]:
        yield Tie(axis(source, source_dim), axis(target, target_dim))


def _layer(row_dim: int, column_dim: int) -> Rule:
    def rule(node: Any) -> Iterator[Tie | Need]:
        source, weight, *options = node.args
        if constant(weight) is None or len(shape(weight)) < 2:
            return
        channels = 1 - len(shape(weight))
        if groups(node) == 1:
            yield from _same(weight, column_dim, source, channels)
            yield Need(axis(weight, column_dim), used_columns(constant(weight), column_dim))
        elif groups(node) == shape(source)[channels] and row_dim == 0:  # depthwise
            yield Tie(axis(source, channels), axis(node, channels), shape(weight)[0] // groups(node))
        else:
            return
        yield from _same(weight, row_dim, node, channels)
        for bias in options[:1]:
            yield from _same(bias, -1, node, channels)

    return rule


def _product(node: Any) -> Iterator[Tie | Need]:
    if len(shape(node.args[1])) == 2:
        yield from _layer(row_dim=1, column_dim=0)(node)


def _embedding(node: Any) -> Iterator[Tie]:
    yield from _same(node.args[0], 1, node, -1)


def _elementwise(node: Any) -> Iterator[Tie]:
    for source in node.all_input_nodes:
        for back in range(1, 1 + min(len(shape(source)), len(shape(node)))):
            yield from _same(source, -back, node, -back)


def _per_channel(node: Any) -> Iterator[Tie]:
    if len(shape(node)) > 1:
        yield from _same(node.args[0], 1, node, 1)
        for vector in node.args[1:]:
            yield from _same(vector, 0, node, 1)


def _spatial(dims: int) -> Rule:
    def rule(node: Any) -> Iterator[Tie]:
        for dim in range(len(shape(node)) - dims):
            yield from _same(node.args[0], dim, node, dim)

    return rule


def _padding(node: Any) -> Iterator[Tie | Need]:
    return _spatial(len(node.args[1]) // 2)(node)


def _moving_axes(node: Any) -> Iterator[Tie]:
    """For permutations and reductions. A stand-in with distinct sizes shows where each axis goes."""
    source, *options = node.args
    if node.all_input_nodes == [source]:
        stand_in = torch.empty([2 + dim for dim in range(len(shape(source)))], device="meta")
        for dim, size in enumerate(node.target(stand_in, *options, **node.kwargs).shape):
            if size > 1:
                yield from _same(source, size - 2, node, dim)


def _reshaping(node: Any) -> Iterator[Tie]:
    """An axis survives if it is left alone, or if the axes after it are flattened into it."""
    before, after = shape(node.args[0]), shape(node)
    starts = {math.prod(after[:dim]): dim for dim, size in enumerate(after) if size > 1}
    for dim, size in enumerate(before):
        place = starts.get(math.prod(before[:dim]))
        if size > 1 and place is not None and after[place] % size == 0:
            yield Tie((node.args[0], dim), (node, place), after[place] // size)


def _concatenation(node: Any) -> Iterator[Tie]:
    parts, dim = node.args[0], node.args[1] if len(node.args) > 1 else 0
    if all(len(shape(part)) == len(shape(node)) for part in parts):
        start = 0
        for part in parts:
            yield Tie(axis(part, dim), axis(node, dim), start=start)
            start += shape(part)[dim]


def _size(node: Any) -> Iterator[Need]:
    source, asked = node.args
    for dim, size in enumerate(shape(source)):
        yield Need((source, dim), torch.full((size,), (source, dim) == axis(source, asked)))


_POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d"), _layer(row_dim=0, column_dim=1)),
    **{f"conv_transpose{n}d": _layer(row_dim=1, column_dim=0) for n in (1, 2, 3)},
    **{f"{pool}{n}d": _spatial(n) for pool in _POOLS for n in (1, 2, 3)},
    **dict.fromkeys(("hardswish", "contiguous", "getitem"), _elementwise),  # Not tagged as pointwise.
    **dict.fromkeys(("batch_norm", "prelu"), _per_channel),
    **dict.fromkeys(("permute", "transpose", "movedim", "mean", "sum", "amax"), _moving_axes),
    **dict.fromkeys(("reshape", "flatten", "squeeze", "unsqueeze", "atleast_2d"), _reshaping),
    **dict.fromkeys(("cat", "concat"), _concatenation),
    "matmul": _product,
    "embedding": _embedding,
    "pad": _padding,
    "sym_size": _size,
}


def couplings(node: fx.Node) -> list[Tie | Need]:
    """Everything that this node asks of its own axes and of its inputs'."""
    if constant(node) is not None:
        return []
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    # Another library's operator may share a name with one of PyTorch's.
    stock = node.op == "call_function" and getattr(node.target, "namespace", "aten") == "aten"
    rule = _elementwise if pointwise else _RULES.get(operator_name(node)) if stock else None
    found: list[Tie | Need] = list(rule(node)) if rule else []
    named = {a for c in found for a in ((c.source, c.target) if isinstance(c, Tie) else (c.axis,))}
    for tensor in (node, *node.all_input_nodes):
        for dim, size in enumerate(shape(tensor)):
            if (tensor, dim) not in named:
                found.append(Need((tensor, dim), torch.ones(size, dtype=torch.bool)))
    return found
