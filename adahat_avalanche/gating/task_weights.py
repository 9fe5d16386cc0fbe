"""The shared weights as one task sees them: exactly 0 outside its rows and columns, and with its tuning."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.nn import functional

from adahat_avalanche.gating.plan import Axis, Layer, Plan
from adahat_avalanche.gating.tuning import gained, shifted

_LEAST_LAZY = 2**14  # A smaller weight is masked sooner than a stand-in is asked.


def task_weights(
    plan: Plan,
    shared: Mapping[str, Tensor],
    rows: Tensor,
    units: Tensor,
    tuning: Tensor | None = None,
    lazy: Container[str] = (),
) -> dict[str, Tensor]:
    """Every shared weight and bias. Those named in `lazy` must be finite, and are masked only if need be."""
    gates, weights = plan.by_gate(gained(units, tuning)), {}
    for layer, its_rows in plan.by_layer(rows):
        weight = _TaskWeight(layer, shared[layer.weight], its_rows, gates.get(layer.gate or ""))
        weights[layer.weight] = _StandIn.of(weight) if layer.weight in lazy else weight.whole
        if layer.bias is not None:
            weights[layer.bias] = torch.where(its_rows, shared[layer.bias], 0.0)
    return weights | shifted(plan, weights, tuning)


def worth_a_stand_in(net: nn.Module, plan: Plan, plain: Mapping[str, nn.Module]) -> set[str]:
    """The large weights of those `plain` layers that discovery saw at work."""
    # PyTorch's fused transformer layer, which skips padding, would step aside for a stand-in.
    fusing = [module for module in net.modules() if isinstance(module, nn.TransformerEncoderLayer)]
    fused = {child for module in fusing for child in module.children()}
    seen = [layer for layer in plan.layers if layer.weight in plain and (layer.gate or layer.gate_input)]
    upright = [layer for layer in seen if layer.rows == Axis(0, layer.shape[0]) and layer.size >= _LEAST_LAZY]
    return {layer.weight for layer in upright if plain[layer.weight] not in fused}


@dataclass
class _TaskWeight:
    layer: Layer
    shared: Tensor
    rows: Tensor
    gate: Tensor | None  # Flags, or with a tuning, gains that are 0 for a closed unit.
    with_grad: bool = field(default_factory=torch.is_grad_enabled)  # The first use may be under `no_grad`.

    @cached_property
    def whole(self) -> Tensor:
        rows = self.layer.on_rows(self.rows)
        with torch.set_grad_enabled(self.with_grad):
            if self.gate is None:
                return torch.where(rows, self.shared, 0.0)
            columns = self.layer.on_columns(self.gate)
            masked = torch.where(rows & columns.bool(), self.shared, 0.0)
            return masked if columns.dtype is torch.bool else masked * columns

    def times(self, product: Callable[..., Tensor], x: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        """The product with `whole`. Where the output is the smaller, its units and the input's are closed."""
        columns = self.layer.shape[1]
        if x.is_nested or x.numel() // columns * len(self.rows) >= self.layer.size:
            return product(x, self.whole, bias, *options)
        gated = x if self.gate is None else x * self.layer.on_input(self.gate, x)
        y = product(gated, self.shared, bias, *options)
        units = Axis(1 - len(self.layer.shape), len(self.rows))
        closed = 0.0 if bias is None else units.spread(bias.to(y.dtype), y.shape)
        return torch.where(units.spread(self.rows, y.shape), y, closed)


class _StandIn(Tensor):
    """Puts off the masking. With a `forward` for that, a network that read the weight would see all of it."""

    stands_for: _TaskWeight

    @classmethod
    def of(cls, weight: _TaskWeight) -> Tensor:
        if type(weight.shared) not in (
            Tensor,
            nn.Parameter,
        ):  # A subclass, such as a tracer's, must stay one.
            return weight.whole
        stand_in = weight.shared.as_subclass(cls)
        stand_in.stands_for = weight
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.linear, functional.conv2d) and len(args) > 2 and not kwargs:
            x, weight, bias, *options = args
            if isinstance(weight, cls) and options[3:] in ([], [1]):  # The fourth option is `groups`.
                return weight.stands_for.times(func, x, bias, *options)
        args, kwargs = map_aggregate((args, kwargs or {}), _real)
        return func(*args, **kwargs)


def _real(value: Any) -> Any:
    return value.stands_for.whole if isinstance(value, _StandIn) else value
