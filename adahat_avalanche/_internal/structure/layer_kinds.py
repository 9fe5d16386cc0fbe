"""Which operand of a PyTorch function is a weight, and which way round it lies.

Kinds go by function and not by module, so that a layer is found however a network calls it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Reading:
    """A function's use of what may be a weight."""

    weight: Tensor
    source: Tensor | None  # The activation that it reads; None if that stays inside the function.
    row_dim: int = 0
    column_dim: int | None = 1  # None: nothing to gate
    groups: int = 1


Kind = Callable[[tuple[Any, ...], dict[str, Any]], Iterator[Reading]]


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def _input_and_weight(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    return _argument(args, kwargs, 0, "input"), _argument(args, kwargs, 1, "weight")


def _linear(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Reading]:
    source, weight = _input_and_weight(args, kwargs)
    if weight.ndim == 2:
        yield Reading(weight, source)


def _convolution(row_dim: int, column_dim: int) -> Kind:
    def readings(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Reading]:
        source, weight = _input_and_weight(args, kwargs)
        groups = _argument(args, kwargs, 6, "groups") or 1
        # A depthwise convolution passes each channel straight on, to the next layer's gate.
        depthwise = groups == source.shape[1 - weight.ndim]
        yield Reading(weight, source, row_dim, None if depthwise else column_dim, groups)

    return readings


def _table(weight: Tensor) -> Reading:
    # Token ids cannot be gated, so a table's units are its embedding dimensions, with their own gate.
    return Reading(weight, None, weight.ndim - 1, weight.ndim - 1)


def _embedding(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Reading]:
    yield _table(_input_and_weight(args, kwargs)[1])


def _attention(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Reading]:
    query, key, value, _, _, packed, *_ = args
    separate = [kwargs.get(f"{part}_proj_weight") for part in "qkv"]
    out = _argument(args, kwargs, 11, "out_proj_weight")
    for weight, source in zip([packed, *separate, out], [query, query, key, value, None], strict=True):
        if weight is not None:
            yield Reading(weight, source)


def _recurrent(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Reading]:
    packed = isinstance(args[3], list)  # A packed sequence brings its batch sizes as well.
    weights, _, layers, _, _, bidirectional, *_ = args[3 if packed else 2 :]
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    for place, weight in enumerate(weights):
        if weight.ndim == 2:
            reads_input = place % each == 0 and place < each * directions
            yield Reading(weight, args[0] if reads_input else None)


def _recurrent_cell(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Reading]:
    yield Reading(args[2], args[0])
    yield Reading(args[3], None)


KINDS: dict[str, Kind] = {
    "linear": _linear,
    **{f"conv{n}d": _convolution(row_dim=0, column_dim=1) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _convolution(row_dim=1, column_dim=0) for n in (1, 2, 3)},
    "embedding": _embedding,
    "embedding_bag": _embedding,
    "multi_head_attention_forward": _attention,
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    **{f"{name}_cell": _recurrent_cell for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}

_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm"}
_PRODUCTS |= {"einsum", "tensordot", "bilinear", "cdist"}
_LOOKUPS = {"__getitem__", "index_select"}


def hand_written(function: str, weight: Tensor, activation: Tensor) -> Iterator[Reading]:
    """The reading in a layer such as `x @ weight` or `table[ids]`, where only shapes tell the way.

    A wrong guess costs capacity, never the guarantee: a mask along any axis protects what it covers.
    """
    if function in _LOOKUPS:
        yield _table(weight)
    elif function in _PRODUCTS:
        dims = range(weight.ndim)
        fitting = [dim for dim in dims if weight.shape[dim] == activation.shape[-1]]
        column_dim = fitting[-2:][0] if fitting else weight.ndim - 2
        row_dim = max(dim for dim in dims if dim != column_dim)
        yield Reading(weight, activation, row_dim, column_dim)
