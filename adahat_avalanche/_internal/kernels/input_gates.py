"""Multiply a gate into a layer's input, or a table's output, where that is cheaper than into its weight."""

from functools import partial

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.structure.plan import Layer
from adahat_avalanche._internal.structure.replica import Replica


def gate_inputs(replica: Replica, layers: list[Layer], gates: dict[str, Tensor]) -> None:
    for layer in layers:
        # A hook, because PyTorch's fused transformer layer steps aside for one.
        module, gate = replica.modules[layer.name], gates[layer.gate or ""]
        if layer.is_table:
            vars(module)["_forward_hooks"] = {"gate": partial(_gated_output, gate), **module._forward_hooks}
        else:
            hook = partial(_gated, layer, gate)
            vars(module)["_forward_pre_hooks"] = {**module._forward_pre_hooks, "gate": hook}


def _gated_output(gate: Tensor, module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    return output * gate.to(output.dtype)


def _gated(layer: Layer, gate: Tensor, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    x = args[0]
    if x.is_nested:  # From a transformer with a padding mask, in evaluation.
        return torch.nested.as_nested_tensor([part * layer.on_input(gate, part) for part in x.unbind()])
    return x * layer.on_input(gate, x)
