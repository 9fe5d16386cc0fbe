"""What discovery finds out about a network, as plain data that a checkpoint can hold."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

Layout = Literal["first", "second", "listed", "whole", "unknown"]
"""Where the inputs keep a batch's examples: along their first or second dimension, or in lists. "whole" is
"first" for a network that cannot run on part of a batch."""


@dataclass(frozen=True)
class Axis:
    """How a vector with one entry per unit lies along a weight."""

    dim: int
    units: int
    groups: int = 1  # In a grouped convolution, dimension 0 picks the group and `dim` the unit in it.

    def spread(self, vector: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return `vector` in a form that broadcasts against a weight of this shape."""
        if self.groups > 1:
            by_row = vector.view(self.groups, -1).repeat_interleave(shape[0] // self.groups, dim=0)
            return by_row.view(*shape[:2], *[1] * (len(shape) - 2))
        if shape[self.dim] > self.units:  # A flattened feature map: each channel has many columns.
            vector = vector.repeat_interleave(shape[self.dim] // self.units)
        trailing = (-1 - self.dim) % len(shape)
        return vector.view(-1, *[1] * trailing) if trailing else vector


@dataclass(frozen=True)
class Layer:
    """A weight that all tasks share, with its bias. Its rows write units; a gate closes its columns."""

    weight: str
    shape: tuple[int, ...]
    rows: Axis
    gate: str | None = None
    columns: Axis | None = None
    bias: str | None = None
    is_plain: bool = field(default=False, compare=False)  # Only its own stock module reads it, and once.
    # It is plain, and the module's input is smaller than its weight, so the gate is cheaper there.
    gate_input: bool = field(default=False, compare=False)

    @property
    def name(self) -> str:
        return self.weight.removesuffix(".weight")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_table(self) -> bool:
        """Whether it is looked up, not multiplied: its gate then lies along its rows."""
        return self.rows == self.columns

    def on_rows(self, rows: Tensor) -> Tensor:
        return self.rows.spread(rows, self.shape)

    def on_columns(self, gate: Tensor) -> Tensor:
        assert self.columns is not None
        return self.columns.spread(gate, self.shape)

    def on_input(self, gate: Tensor, x: Tensor) -> Tensor:
        return Axis(1 - len(self.shape), len(gate)).spread(gate.to(x.dtype), x.shape)


@dataclass(frozen=True)
class Head:
    """The output layer, which each task gets afresh.

    Args:
        name: The module's name in the network.
        gate: The gate on its input.
        width: Its number of outputs as the user built it.
        output: What the network makes of it: "resizable" for logits of shape (batch, classes) that follow
            its width, "fixed" for logits of that width only or among other outputs, or "other".
    """

    name: str
    gate: str | None
    width: int = field(compare=False)
    output: Literal["resizable", "fixed", "other"] = "resizable"


@dataclass(frozen=True)
class Plan:
    """Where a network's gates go, what its tasks share, and what each task keeps for itself.

    Gates are handled as one vector over all gated units, and rows as one vector over all layers.
    """

    gates: dict[str, int]  # name: units
    layers: tuple[Layer, ...]
    per_task: tuple[str, ...]  # The parameters and buffers that each task has a copy of.
    head: Head | None  # None for a language model, and where the last layer is not linear.
    positional_inputs: int = field(default=1, compare=False)  # One more argument is a task label.
    layout: Layout = field(default="first", compare=False)

    @property
    def head_name(self) -> str | None:
        return None if self.head is None else self.head.name

    @cached_property
    def n_units(self) -> int:
        return sum(self.gates.values())

    @cached_property
    def row_counts(self) -> list[int]:
        return [layer.rows.units for layer in self.layers]

    @cached_property
    def bias_sizes(self) -> dict[str, int]:
        return {layer.bias: layer.rows.units for layer in self.layers if layer.bias is not None}

    @cached_property
    def shared(self) -> list[str]:
        """The names of the weights and biases that all tasks share."""
        return [name for layer in self.layers for name in (layer.weight, layer.bias) if name is not None]

    @cached_property
    def normalised(self) -> list[str]:
        """The names of the weights that PyTorch's weight normalisation divides by their length."""
        lengths = {name: re.sub("_v$", "_g", re.sub("original1$", "original0", name)) for name in self.shared}
        return [name for name, length in lengths.items() if length in self.per_task]

    def by_gate(self, units: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.gates, units.split_with_sizes(list(self.gates.values())), strict=True))

    def by_layer(self, rows: Tensor) -> Iterator[tuple[Layer, Tensor]]:
        return zip(self.layers, rows.split_with_sizes(self.row_counts), strict=True)

    def per_weight(self, rows: Tensor, units: Tensor, combine: Any) -> Iterator[tuple[str, Tensor]]:
        """Yield each shared parameter's name with `combine(its rows, its columns)`, ready to broadcast.

        A bias, or a weight without a gate, gets its rows alone.
        """
        gates = self.by_gate(units)
        for layer, its_rows in self.by_layer(rows):
            values = layer.on_rows(its_rows)
            if layer.gate is not None:
                values = combine(values, layer.on_columns(gates[layer.gate]))
            yield layer.weight, values
            if layer.bias is not None:
                yield layer.bias, its_rows

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Plan:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""

        def layer(fields: dict[str, Any]) -> Layer:
            axes = {key: Axis(**fields[key]) for key in ("rows", "columns") if fields[key]}
            return Layer(**{**fields, **axes, "shape": tuple(fields["shape"])})

        layers, head = tuple(map(layer, plain["layers"])), plain["head"] and Head(**plain["head"])
        return cls(**{**plain, "layers": layers, "per_task": tuple(plain["per_task"]), "head": head})
