"""Which shared weights a task depends on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from adahat_avalanche._internal.equations import free_unit_shares, importance, summative_attention
from adahat_avalanche._internal.structure.plan import Plan


@dataclass(frozen=True)
class Claims:
    """The shared weights that a task uses, as flags. A sum of several tasks' claims holds counts instead.

    A weight is claimed if both its row and the unit that it reads are, or if it is claimed singly.

    Args:
        rows: An entry for each row of each layer, of shape (sum(plan.row_counts),).
        units: An entry for each gated unit, of shape (plan.n_units,).
        weights: Claims on single weights, by the tensor's name, in its shape.
    """

    rows: Tensor
    units: Tensor
    weights: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def everything(cls, plan: Plan) -> Claims:
        return cls(torch.ones(sum(plan.row_counts)).bool(), torch.ones(plan.n_units).bool())

    @classmethod
    def of_weights(cls, plan: Plan, masks: Mapping[str, Tensor]) -> Claims:
        """Claims on single weights alone. The head may read every unit."""
        return cls(torch.zeros(sum(plan.row_counts)).bool(), torch.ones(plan.n_units).bool(), masks)

    def to(self, device: torch.device) -> Claims:
        weights = {name: mask.to(device) for name, mask in self.weights.items()}
        return Claims(self.rows.to(device), self.units.to(device), weights)

    def __add__(self, other: Claims) -> Claims:
        rows, units = summative_attention(self.rows, other.rows), summative_attention(self.units, other.units)
        weights = {name: self.weights.get(name, 0.0) + mask for name, mask in other.weights.items()}
        return Claims(rows, units, {**self.weights, **weights})

    @cached_property
    def free_unit_shares(self) -> Tensor:
        return free_unit_shares(self.units)

    def per_weight(self, plan: Plan) -> dict[str, Tensor]:
        """The flag or count of every shared weight and bias, in a shape that broadcasts against it."""
        by_unit = dict(plan.per_weight(self.rows, self.units, importance))
        return by_unit | {name: torch.maximum(by_unit[name], mask) for name, mask in self.weights.items()}

    def masks(self, plan: Plan) -> dict[str, Tensor]:
        """`per_weight` as flags."""
        return {name: counts.bool() for name, counts in self.per_weight(plan).items()}


def collapsed[Key](tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """With one number for each tensor whose entries are all equal, as a pretrained layer's counts are."""
    firsts = {key: tensor[(slice(1),) * tensor.ndim].clone() for key, tensor in tensors.items()}
    return {key: first if (tensors[key] == first).all() else tensors[key] for key, first in firsts.items()}
