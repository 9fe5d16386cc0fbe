"""Remove the units that nothing reads.

A unit is unread if every weight that could read it is 0. What it holds is beside the point, so a bias or a
normalisation's shift on a closed unit goes with it.
"""

from typing import Any

import torch
from torch import Tensor, fx

from adahat_avalanche._internal.export.couplings import (
    Axis,
    Need,
    axis,
    couplings,
    groups,
    shape,
    used_columns,
)
from adahat_avalanche._internal.export.simplifying import add_constant, constant, operator_name

aten = torch.ops.aten

_PRODUCTS_PER_COPY = 64  # About how many multiplications a layer makes while one input is copied.


def shrink(graph: fx.Graph) -> None:
    kept = _entries_in_use(graph)
    for node in graph.nodes:
        for dim in range(len(shape(node))):
            if not kept[node, dim].all():
                _cut(node, dim, kept[node, dim])
    for node in list(graph.nodes):
        if operator_name(node) in ("linear", "conv1d", "conv2d", "conv3d"):
            _skip_closed_columns(node)


def _entries_in_use(graph: fx.Graph) -> dict[Axis, Tensor]:
    """For each axis of each tensor, flags on the entries that are needed, or tied to one that is."""
    sizes = {(node, dim): size for node in graph.nodes for dim, size in enumerate(shape(node))}
    needed = torch.zeros(sum(sizes.values()), dtype=torch.bool)
    places = dict(zip(sizes, torch.arange(len(needed)).split(list(sizes.values())), strict=True))
    pairs = [torch.empty(2, 0, dtype=torch.long)]
    for coupling in (coupling for node in graph.nodes for coupling in couplings(node)):
        if isinstance(coupling, Need):
            needed[places[coupling.axis]] |= coupling.entries
        else:
            sources = places[coupling.source].repeat_interleave(coupling.repeat)
            pairs.append(torch.stack([sources, places[coupling.target][coupling.start :][: len(sources)]]))
    ties = torch.cat(pairs, 1)

    def spread() -> None:
        while (uneven := needed[ties[0]] != needed[ties[1]]).any():
            needed[ties[:, uneven]] = True

    spread()
    for entries in places.values():
        if len(entries) and not needed[entries].any():  # Convolutions refuse to have no channel.
            needed[entries[0]] = True
            spread()
    return {key: needed[entries] for key, entries in places.items()}


def _cut(node: Any, dim: int, kept: Tensor) -> None:
    """Cut a constant, or mend an operator that spells out its output's size."""
    size = int(kept.sum())
    if constant(node) is not None:
        node.meta["constant"] = _selected(constant(node), dim, kept)
    elif node.target is aten.reshape.default and node.args[1][dim] != -1:
        node.update_arg(1, [size if place == dim else old for place, old in enumerate(node.args[1])])
    elif operator_name(node) in ("conv1d", "conv2d", "conv3d") and groups(node) > 1:
        node.update_arg(6, groups(node) * size // len(kept))


def _selected(tensor: Tensor, dim: int, kept: Tensor) -> Tensor:
    result = tensor.index_select(dim, kept.nonzero().flatten())
    channels_last = tensor.ndim == 4 and not tensor.is_contiguous() and tensor.stride(1) == 1
    return result.contiguous(memory_format=torch.channels_last) if channels_last else result


def _skip_closed_columns(layer: Any) -> None:
    """Where others still read a layer's closed inputs, let it pick out its own, if that saves time."""
    source, weight = layer.args[:2]
    matrix = constant(weight)
    if matrix is None or matrix.ndim < 2 or len(weight.users) > 1 or groups(layer) > 1:
        return
    used = used_columns(matrix, 1)
    if used.any() and (~used).sum() * matrix[:, 0].numel() >= _PRODUCTS_PER_COPY * used.sum():
        weight.meta["constant"] = _selected(matrix, 1, used)
        index = add_constant(layer, used.nonzero().flatten(), f"{weight.meta['name']}_columns")
        with layer.graph.inserting_before(layer):
            _, channels = axis(source, 1 - matrix.ndim)
            layer.update_arg(
                0, layer.graph.call_function(aten.index_select.default, (source, channels, index))
            )
