"""Which parts of a network arrive trained, and so count as a finished task's."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.plan import Plan


@dataclass
class PretrainedParts:
    """Their names, or None while they are yet to be found from the weights, which may still be loaded."""

    names: list[str] | None


def submodule_names(net: nn.Module, pretrained: bool | Iterable[str]) -> list[str]:
    """The pretrained submodules, where "" is the whole network."""
    if not isinstance(pretrained, Iterable):
        return [""] if pretrained else []
    names = [pretrained] if isinstance(pretrained, str) else list(pretrained)
    if unknown := set(names) - dict(net.named_modules()).keys():
        raise ValueError(
            f"pretrained names {sorted(unknown)}, which {type(net).__name__} does not have. Give True, or "
            f"names such as {list(dict(net.named_children()))}."
        )
    return names


def is_within(name: str, submodules: list[str]) -> bool:
    return any(not outer or f"{name}.".startswith(f"{outer}.") for outer in submodules)


def pretrained_norms(net: nn.Module, submodules: list[str]) -> list[str]:
    """The normalisation layers whose running statistics stay: the pretrained weights were fitted to them."""
    return [n for n, m in net.named_modules() if hasattr(m, "running_mean") and is_within(n, submodules)]


def pretrained_claims(plan: Plan, submodules: list[str]) -> Claims:
    """The rows of the pretrained layers, and the gated units that those layers read."""
    rows = torch.zeros(sum(plan.row_counts), dtype=torch.bool)
    units = torch.full((plan.n_units,), "" in submodules)
    gates = plan.by_gate(units)
    for layer, its_rows in plan.by_layer(rows):
        if is_within(layer.weight, submodules):
            its_rows.fill_(True)
            if layer.gate is not None:
                gates[layer.gate].fill_(True)
    return Claims(rows, units)
