"""From a network and an example to a plan, or to a refusal."""

import torch
from torch import nn

from adahat_avalanche._internal.randomness import preserved_randomness
from adahat_avalanche._internal.structure import refusals
from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.structure.discovery import discover
from adahat_avalanche._internal.structure.heads import GROWING
from adahat_avalanche._internal.structure.plan import Plan
from adahat_avalanche._internal.structure.trial import Trial


def inspect(net: nn.Module, example: Call, chosen_head: str | None) -> Plan:
    """Plan the network's gates. Nothing in the network changes."""
    refusals.refuse(net, list(refusals.opaque_modules(net)))
    device = next(net.parameters(), torch.empty(0)).device
    with preserved_randomness(), torch.autocast(device.type, enabled=False):
        trial = Trial(net, example.map(lambda tensor: tensor.to(device)))
        _require_fit(trial)
        changing = refusals.changed(trial, training=True)
        # A normalisation layer that the example missed, or that was frozen, may still train later.
        buffers = [name for name, _ in net.named_buffers() if name in changing or _is_statistic(net, name)]
        plan = discover(trial, chosen_head, buffers)
        problems = [
            *refusals.unsupported_modules(net, plan.head_name),
            *refusals.self_editing(trial, changing),
            *refusals.unrepeatable(trial),
            *refusals.stray_parameters(trial),
            *refusals.recomputing(trial),
        ]
    refusals.refuse(net, problems)
    return plan


@torch.no_grad()
def _require_fit(trial: Trial) -> None:
    try:
        trial.run(trial.state())
    except Exception as error:
        heads = [name for name, module in trial.net.named_modules() if isinstance(module, GROWING)]
        # A network that Avalanche has yet to grow fails on any input.
        refusals.refuse(trial.net, list(refusals.unsupported_modules(trial.net, next(iter(heads), None))))
        inputs = ", ".join(f"shape {tuple(x.shape)} and type {x.dtype}" for x in trial.example.tensors)
        raise ValueError(
            f"{type(trial.net).__name__} fails on an input of {inputs}: {error}. Give it a batch like those "
            "that it will train on. If a plugin prepares its batches, do that in the strategy's "
            "`_unpack_minibatch` instead."
        ) from error


def _is_statistic(net: nn.Module, buffer: str) -> bool:
    return hasattr(net.get_submodule(buffer.rpartition(".")[0]), "running_mean")
