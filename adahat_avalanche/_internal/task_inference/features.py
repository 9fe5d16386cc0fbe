"""What a pretrained network makes of an example.

The last layer alone has dropped much that its pretraining had no use for, so blocks from all over the
network can be read as well.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.structure import layouts
from adahat_avalanche._internal.structure.calls import Call, tensors_in
from adahat_avalanche._internal.structure.heads import class_dim
from adahat_avalanche._internal.structure.network import SharedNetwork
from adahat_avalanche._internal.structure.plan import Layer
from adahat_avalanche._internal.structure.pretrained import is_within
from adahat_avalanche._internal.tasks.finished import PreparedTask

# Stored shares are of the features that these two choose.
_BLOCKS = 4
_MOST_FEATURES = 4096  # Their covariance is inverted.


@dataclass(frozen=True)
class Features:
    """Of some examples.

    Args:
        head_input: What the head reads, of shape (examples, features), or None if it reads many positions.
        layers: What the backbone and some of its blocks put out, each averaged to (examples, features).
    """

    head_input: Tensor | None
    layers: list[Tensor]

    @classmethod
    def joined(cls, batches: Iterable[Features]) -> Features:
        heads, layers = zip(*((batch.head_input, batch.layers) for batch in batches), strict=True)
        head_input = None if any(head is None for head in heads) else torch.cat(heads)
        return cls(head_input, [torch.cat(layer) for layer in zip(*layers, strict=True)])


def backbone_end(network: SharedNetwork, pretrained: list[str]) -> str | None:
    """The layer that reads a pretrained backbone: the head, or the first of new linear layers before it."""
    if network.plan.head is None or not pretrained:
        return None
    layers = network.plan.layers
    new = [layer for layer in layers if not is_within(layer.weight, pretrained)]
    if not new:
        return _head_name(network)
    modules = dict(network.net.named_modules())
    follow = new == list(layers[-len(new) :]) and len(new) < len(layers)
    are_linear = all(isinstance(modules.get(layer.name), nn.Linear) for layer in new)
    return new[0].name if follow and are_linear else None


def head_input(network: SharedNetwork, task: PreparedTask, call: Call) -> Tensor:
    """What the head reads: (examples, positions, features)."""
    return _Reader(network, task, call, [head := _head_name(network)], {}).inputs[head]


def read_features(network: SharedNetwork, pretrained: list[str], task: PreparedTask, call: Call) -> Features:
    """In one forward pass of a network that has a `backbone_end`."""
    head, end = _head_name(network), backbone_end(network, pretrained)
    assert end is not None
    reader = _Reader(network, task, call, [head, end], blocks := _evenly_spaced_blocks(network, pretrained))
    layers = [reader.average(reader.inputs[end]), *(reader.outputs[n] for n in blocks if n in reader.outputs)]
    while len(layers) > 1 and sum(layer.shape[1] for layer in layers) > _MOST_FEATURES:
        layers.pop()
    # A copy, since a class token is a view of all the tokens.
    return Features(reader.inputs[head][:, 0].clone() if reader.inputs[head].shape[1] == 1 else None, layers)


def _head_name(network: SharedNetwork) -> str:
    return network.head_names[0].removesuffix(".weight")


class _Reader:
    """Runs a task once, and keeps the `inputs` of some `layers` and the average `outputs` of the `blocks`."""

    @torch.no_grad()
    def __init__(
        self,
        network: SharedNetwork,
        task: PreparedTask,
        call: Call,
        layers: list[str],
        blocks: dict[str, Layer],
    ) -> None:
        self._layout, self._blocks = network.plan.layout, blocks
        self._size = layouts.count(call, self._layout)
        self._layers = layers
        self._masks: list[Tensor] = []  # Flags on the tokens that are not padding, the surest first.
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        with ExitStack() as undo:
            for name, module in task.replica.modules.items():
                if (
                    name in layers
                    or isinstance(module, nn.Embedding)
                    or any(is_within(b, [name]) for b in blocks)
                ):
                    # New dictionaries: the replica shares its own with the network, on every thread.
                    for hooks, added in {
                        "_forward_pre_hooks": partial(self._before, name),
                        "_forward_pre_hooks_with_kwargs": True,
                        "_forward_hooks": partial(self._after, name),
                    }.items():
                        undo.callback(setattr, module, hooks, present := getattr(module, hooks))
                        setattr(module, hooks, {**present, "read": added})
            call.copy().run(task.module)

    def average(self, x: Tensor) -> Tensor:
        """Over the positions of (examples, positions, features), other than padding."""
        mask = next((mask[..., None] for mask in self._masks if mask.shape == x.shape[:2]), None)
        return (x.mean(1) if mask is None else x.where(mask, 0).sum(1) / mask.sum(1)).nan_to_num(0, 0, 0)

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if isinstance(mask := kwargs.get("attention_mask"), Tensor) and mask.ndim == 2:
            self._masks.insert(0, mask != 0)
        if getattr(module, "padding_idx", None) is not None and args and args[0].shape[:1] == (self._size,):
            self._masks.append(args[0] != module.padding_idx)
        if name in self._layers:
            self.inputs[name] = self._by_position(torch.atleast_2d(args[0]), class_dim(module))

    def _after(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if name not in self._blocks or (x := next(tensors_in(output), None)) is None or x.ndim < 2:
            return
        if x.ndim > 3 and name == next(iter(self._blocks)):
            return  # A head after the last feature map reads little else than that map's average.
        x = x.to_padded_tensor(0.0) if x.is_nested else x
        channels = _channel_dim(x, self._blocks[name])
        if self._size in x.shape[:2]:
            self.outputs[name] = self.average(self._by_position(x, channels))
        else:  # It has no row for each example, which a batch of one would not show.
            self.outputs[name] = x.new_zeros(self._size, x.shape[channels]).float()

    def _by_position(self, x: Tensor, channels: int) -> Tensor:
        x = layouts.by_example(x.movedim(channels, -1), self._size, self._layout)
        return x.reshape(self._size, -1, x.shape[-1]).float()


def _evenly_spaced_blocks(network: SharedNetwork, pretrained: list[str]) -> dict[str, Layer]:
    """Their names, the deepest first, each with its last layer."""
    layers = list(network.plan.layers)
    blocks = dict(_blocks(network.net, "", layers, len(layers) / _BLOCKS))
    blocks = {name: within for name, within in blocks.items() if is_within(name, pretrained)}
    blocks = {name: within for name, within in blocks.items() if len(within) > 1} or blocks
    names = sorted(blocks, key=lambda name: -layers.index(blocks[name][-1]))
    chosen = [names[place * len(names) // _BLOCKS] for place in range(_BLOCKS if names else 0)]
    return {name: blocks[name][-1] for name in chosen}


def _blocks(
    module: nn.Module, name: str, layers: list[Layer], most: float
) -> Iterator[tuple[str, list[Layer]]]:
    """The outermost submodules that hold at most so many layers, or one, each with its layers."""
    for key, child in module.named_children():
        inner = f"{name}.{key}".removeprefix(".")
        within = [layer for layer in layers if is_within(layer.weight, [inner])]
        if len(within) > max(1, most) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _blocks(child, inner, within, most)
        elif not all(layer.is_table for layer in within):
            yield inner, within


def _channel_dim(x: Tensor, last: Layer) -> int:
    likely = (1, -1) if len(last.shape) > 2 else (-1, 1)
    return next((dim for dim in likely if x.shape[dim] == last.rows.units), likely[0])
