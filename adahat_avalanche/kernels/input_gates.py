"""Multiply a gate into a layer's input, where that is smaller than the layer's weight."""

from functools import partial

import torch
from torch import Tensor, nn

from adahat_avalanche.structure.plan import Layer
from adahat_avalanche.structure.replica import Replica


def gate_inputs(replica: Replica, layers: list[Layer], gates: dict[str, Tensor]) -> None:
    for layer in layers:
        # A hook, because PyTorch's fused transformer layer steps aside for one.
        module, hook = replica.modules[layer.name], partial(_gated, layer, gates[layer.gate or ""])
        vars(module)["_forward_pre_hooks"] = {**module._forward_pre_hooks, "gate": hook}


def _gated(layer: Layer, gate: Tensor, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    x = args[0]
    if x.is_nested:  # From a transformer with a padding mask, in evaluation.
        return torch.nested.as_nested_tensor([part * layer.on_input(gate, part) for part in x.unbind()])
    return x * layer.on_input(gate, x)
