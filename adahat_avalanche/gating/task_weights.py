"""The shared weights as one task sees them: exactly 0 outside its rows and columns, and with its tuning."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from adahat_avalanche.gating.plan import Layer, Plan
from adahat_avalanche.gating.tuning import gained, shifted


@dataclass
class TaskWeight:
    layer: Layer
    shared: Tensor
    rows: Tensor
    gate: Tensor | None  # Flags, or with a tuning, gains that are 0 for a closed unit.

    @cached_property
    def masked(self) -> Tensor:
        used = self.layer.on_rows(self.rows)
        if self.gate is not None:
            used = used & self.layer.on_columns(self.gate.bool())
        return torch.where(used, self.shared, 0.0)

    @cached_property
    def tuned(self) -> Tensor:
        if self.gate is None or self.gate.dtype is torch.bool:
            return self.masked
        return self.masked * self.layer.on_columns(self.gate)


def task_weights(
    plan: Plan,
    shared: Mapping[str, Tensor],
    rows: Tensor,
    units: Tensor,
    tuning: Tensor | None = None,
    make: Callable[[TaskWeight], Tensor] = lambda weight: weight.tuned,
) -> dict[str, Tensor]:
    """Every shared weight and bias, by name."""
    gates, weights = plan.by_gate(gained(units, tuning)), {}
    for layer, its_rows in plan.by_layer(rows):
        weights[layer.weight] = make(
            TaskWeight(layer, shared[layer.weight], its_rows, gates.get(layer.gate or ""))
        )
        if layer.bias is not None:
            weights[layer.bias] = torch.where(its_rows, shared[layer.bias], 0.0)
    return weights | shifted(plan, weights, tuning)
