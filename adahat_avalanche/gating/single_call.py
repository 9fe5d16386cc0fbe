"""One call of a finished task, where copying a large weight to mask it would take longer than using it."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.nn import functional

from adahat_avalanche.gating.plan import Axis, Plan
from adahat_avalanche.gating.substitution import Forwards
from adahat_avalanche.gating.task_weights import TaskWeight

Large = Mapping[str, nn.Linear | nn.Conv2d]  # Layers, by their weights' names.
_LEAST_WEIGHTS = 2**14  # Fewer are masked sooner than a layer's input and output.


def large_layers(net: nn.Module, plan: Plan, plain: Large) -> Large:
    """Those of the `plain` layers that are large, and that discovery saw multiply their input."""
    # PyTorch's fused transformer layer, which skips padding, would step aside for a stand-in.
    fusing = [module for module in net.modules() if isinstance(module, nn.TransformerEncoderLayer)]
    fused = {child for module in fusing for child in module.children()}
    return {
        layer.weight: plain[layer.weight]
        for layer in plan.layers
        if layer.weight in plain and plain[layer.weight] not in fused and layer.size >= _LEAST_WEIGHTS
        if (layer.gate or layer.gate_input) and layer.rows == Axis(0, layer.shape[0])
    }


class SingleCall:
    """Gives large layers a `forward` that closes the units of their input and output instead.

    Args:
        finite: Whether other tasks' weights are sure to be. A closed input times infinity is not 0.
    """

    def __init__(self, layers: Large, finite: bool) -> None:
        self._layers, self._finite = layers, finite
        self.forwards: Forwards = {}

    def make(self, weight: TaskWeight) -> Tensor:
        """What the layer holds, for a network that also reads the weight itself."""
        module = self._layers.get(weight.layer.weight)
        if module is None or module._forward_pre_hooks:  # A hook may edit the weight.
            return weight.tuned
        held = weight.tuned if torch.is_grad_enabled() else _StandIn(weight)
        self.forwards[module] = partial(self._forward, module, weight, held)
        return held

    def _forward(
        self, module: nn.Linear | nn.Conv2d, weight: TaskWeight, held: Tensor, input: Tensor
    ) -> Tensor:
        layer, bias = weight.layer, module.bias
        product: Any = module._conv_forward if isinstance(module, nn.Conv2d) else functional.linear
        outputs = input.numel() // layer.shape[1] * layer.shape[0]
        if outputs >= layer.size or input.is_nested or module.weight is not held:
            return product(input, _real(module.weight), bias)
        x = input if weight.gate is None else input * layer.on_input(weight.gate, input)
        y = product(x, self._factor(weight), bias)
        units = Axis(1 - len(layer.shape), layer.shape[0])
        closed = 0.0 if bias is None else units.spread(bias.to(y.dtype), y.shape)
        return torch.where(units.spread(weight.rows, y.shape), y, closed)

    def _factor(self, weight: TaskWeight) -> Tensor:
        """The shared weight where that is safe, and otherwise a masked one that gives the same bits."""
        shared = weight.shared
        # A graph would keep the weight, and autocast a copy, while other tasks go on to change it.
        kept = torch.is_grad_enabled() or torch.is_autocast_enabled(shared.device.type)
        if self._finite and not kept and shared.storage_offset() == 0:  # Alignment changes the rounding.
            return shared
        if weight.masked.stride() == shared.stride():  # So does the layout.
            return weight.masked
        return shared.new_empty_strided(shared.shape, shared.stride()).copy_(weight.masked)


class _StandIn(Tensor):
    """Has no values of its own, and gives way to the task's weight as soon as anything reads it."""

    weight: TaskWeight

    def __new__(cls, weight: TaskWeight) -> Self:
        like = weight.shared
        stand_in = cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=like.device
        )
        stand_in.weight = weight
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_aggregate((args, kwargs or {}), _real)
        return func(*args, **kwargs)

    # TorchScript and `vmap` come only this way.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def _real(value: Any) -> Any:
    return value.weight.tuned if isinstance(value, _StandIn) else value
