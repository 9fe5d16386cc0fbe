"""From a network and an example to a plan, or to a refusal."""

import torch
from torch import Tensor, nn

from adahat_avalanche.gating import refusals
from adahat_avalanche.gating.classifier import find_head, head_problems
from adahat_avalanche.gating.discovery import discover
from adahat_avalanche.gating.plan import Plan
from adahat_avalanche.gating.rehearsal import Rehearsal


def inspect(net: nn.Module, example: Tensor, chosen_head: str | None) -> Plan:
    """Plan the network's gates. Nothing in the network changes."""
    refusals.refuse(net, list(refusals.opaque_modules(net)))
    with torch.autocast(example.device.type, enabled=False):
        rehearsal = Rehearsal(net, example)
        head = find_head(rehearsal, chosen_head)
        rehearsal.set_aside(head)
        changing = refusals.changed(rehearsal, training=True)
        problems = [
            *refusals.unsupported_modules(net, head),
            *head_problems(rehearsal, head),
            *refusals.self_editing(rehearsal, changing),
            *refusals.unrepeatable(rehearsal),
            *refusals.stray_parameters(rehearsal, head),
            *refusals.recomputing(rehearsal),
        ]
        refusals.refuse(net, problems)
        # A normalisation layer that the example missed, or that was frozen, may still train later.
        buffers = [name for name in rehearsal.slots if name not in rehearsal.parameter_names]
        per_task = [name for name in buffers if name in changing or _is_running_statistic(net, name)]
        return discover(rehearsal, head, per_task)


def _is_running_statistic(net: nn.Module, buffer: str) -> bool:
    return hasattr(net.get_submodule(buffer.rpartition(".")[0]), "running_mean")
