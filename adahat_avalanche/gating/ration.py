"""Which units a new task may open: all that are in use, and its share of the free ones."""

import math
from dataclasses import dataclass
from itertools import pairwise, takewhile

import torch
from torch import Tensor

from adahat_avalanche.gating.plan import Plan

HORIZON = 16
"""Without a hint, each task leaves room for this many, itself included."""

_LEAST_UNITS = 8  # Fewer carry too little of a task, and it is better that later tasks go without.


@dataclass(frozen=True)
class Ration:
    units: Tensor
    trained: list[str]  # The shared weights that the task will train. Only those are drawn afresh.


def rationed_units(plan: Plan, used: Tensor, finished: int, expected: int | None) -> Tensor:
    """One flag for each gated unit, given those that `finished` tasks have `used`."""
    tasks_left = HORIZON if expected is None else max(1, expected - finished)
    # A layer's weights are rationed once its inputs are, so the gate after a wider one can be shared whole.
    whole = {name for (_, before), (name, units) in pairwise(plan.gates.items()) if units < before}
    opened = used.clone()
    for place, (name, gate) in enumerate(plan.by_gate(opened).items()):
        free = (~gate).nonzero().flatten()
        share = 1 / tasks_left if finished else _first_share(plan, place, tasks_left)
        least = min(_LEAST_UNITS, len(free) / 3) if expected is None or not finished else 0
        # The same places in every gate, so that the gates along a shortcut agree.
        gate[free if name in whole else free[: math.ceil(max(least, round(share * len(free))))]] = True
        gate[0] |= ~gate.any()
    return opened


def _first_share(plan: Plan, place: int, tasks: int) -> float:
    """The share of a gate's units with which the first task freezes one task's share of the weights."""
    share = math.sqrt(1 / tasks)  # Of both the rows and the columns of a layer.
    raw = sum(layer.size for layer in takewhile(lambda layer: layer.gate is None, plan.layers))
    if place == 0 and raw:  # A unit that reads the raw input freezes all its columns.
        return min(share, sum(layer.size for layer in plan.layers) / tasks / raw)
    return share


def free_column_shares(plan: Plan, used_rows: Tensor, used: Tensor, opened: Tensor) -> dict[str, Tensor]:
    """For each gated weight, the share of each row's columns that are open and free, ready to broadcast."""
    new, every = plan.by_gate(opened & ~used), plan.by_gate(opened)
    return {
        layer.weight: layer.on_rows(torch.where(rows, new[gate].float().mean(), every[gate].float().mean()))
        for layer, rows in plan.by_layer(used_rows)
        if (gate := layer.gate) is not None and not layer.is_table
    }
