"""Draw shared weights afresh."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from adahat_avalanche._internal.structure.plan import Layer, Plan


@torch.no_grad()
def redraw(
    plan: Plan, weights: Mapping[str, Tensor], chosen: Mapping[str, Tensor], open_units: Tensor
) -> None:
    """Give the `chosen` weights values that keep a signal's size, where only `open_units` carry it.

    That is LeCun's initialisation, for the number of inputs that are open. Biases become 0.
    """
    gates = plan.by_gate(open_units)
    for layer in plan.layers:
        weight = weights[layer.weight]
        open_share = 1.0 if layer.gate is None else float(gates[layer.gate].float().mean())
        if layer.weight in chosen and chosen[layer.weight].any():
            fresh = torch.randn_like(weight) / math.sqrt(max(1, fan_in(layer) * open_share))
            if layer.is_table:
                fresh *= weight != 0  # A padding row gets no gradient, and must stay 0.
            torch.where(chosen[layer.weight], fresh, weight, out=weight)
        if layer.bias is not None and layer.bias in chosen:
            weights[layer.bias].masked_fill_(chosen[layer.bias], 0)


def fan_in(layer: Layer) -> int:
    return 1 if layer.is_table else layer.size // layer.rows.units
