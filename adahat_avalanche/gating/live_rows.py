"""Find the rows of each layer that can reach a task's logits through its open gates."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adahat_avalanche.gating.layer_kinds import tensors_in
from adahat_avalanche.gating.plan import Layer, Plan
from adahat_avalanche.gating.task_weights import task_weights

Run = Callable[[Tensor, dict[str, Tensor]], Tensor]

_FLAT_IN_PLACES = {"relu", "relu6", "hardtanh", "hardsigmoid", "hardswish", "threshold", "clamp", "clip"}
_FLAT_IN_PLACES |= {"clamp_min", "clamp_max", "hardshrink", "softshrink", "gelu", "silu", "sigmoid", "tanh"}
_TO_PYTHON = {"__bool__", "__int__", "__index__", "__float__", "item", "tolist", "nonzero", "unique"}
_LEAK = 0.01


class _Leaky(TorchFunctionMode):
    """Makes activation functions leak, so that a unit that is silent on one batch still has a gradient."""

    branches = False  # Whether values, and not just shapes, may have steered the network's code.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.branches |= name in _TO_PYTHON
        if name in ("rnn_relu", "rnn_relu_cell"):  # Its ReLU is out of reach; tanh has the same wiring.
            func = getattr(torch, name.replace("relu", "tanh"))
        source = next(tensors_in(args[:1]), None)
        if name.rstrip("_") not in _FLAT_IN_PLACES or source is None or not source.requires_grad:
            return func(*args, **(kwargs or {}))
        copy = source.clone()
        result = func(copy, *args[1:], **(kwargs or {}))
        leaky = result + _LEAK * source
        return source.copy_(leaky) if result is copy else leaky


def live_rows(
    plan: Plan, weights: Mapping[str, Tensor], units: Tensor, tuning: Tensor | None, x: Tensor, run: Run
) -> Tensor:
    """One flag for each row of each layer. Zeroing the others leaves the logits of `x` as they are."""
    every_row = units.new_ones(sum(plan.row_counts))
    if not plan.layers:
        return every_row
    weights_of = partial(task_weights, plan, units=units, tuning=tuning)
    # Half of the batch finds the rows, so that the other half can show a row that it missed.
    rows = _rows_with_a_gradient(plan, weights, every_row, weights_of, partial(run, x[::2]))
    with torch.no_grad():
        expected = run(x, weights_of(weights, every_row))

        def harmless(rows: Tensor) -> bool:
            return torch.allclose(run(x, weights_of(weights, rows)), expected, rtol=1e-5, atol=1e-6)

        if harmless(rows):
            return rows
        # Some layer needs rows that have no gradient, as weight normalisation does. Only it keeps them.
        kept = every_row
        for (_, found), (_, trial) in zip(plan.by_layer(rows), plan.by_layer(kept), strict=True):
            if not found.all():
                trial.copy_(found)
                if not harmless(kept):
                    trial.fill_(True)
        return kept


def _rows_with_a_gradient(
    plan: Plan,
    weights: Mapping[str, Tensor],
    every_row: Tensor,
    weights_of: Callable[..., dict[str, Tensor]],
    run: Callable[..., Tensor],
) -> Tensor:
    leaves = {layer.weight: weights[layer.weight].detach().requires_grad_() for layer in plan.layers}
    leaves |= {
        layer.bias: weights[layer.bias].detach().requires_grad_() for layer in plan.layers if layer.bias
    }
    # cuDNN's recurrent layers have no backward pass in evaluation mode.
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        gated = weights_of(leaves, every_row)
        with _Leaky() as probe:
            logits = run(gated)
        if not logits.requires_grad:
            return every_row
        # Unequal weights on the logits, so that no two contributions cancel.
        direction = torch.arange(1, logits.numel() + 1, device=logits.device).sin().view_as(logits)
        found = torch.autograd.grad(logits, list(leaves.values()), direction.to(logits), allow_unused=True)
    gradients = dict(zip(leaves, found, strict=True))
    if probe.branches and any(gradients[layer.weight] is None for layer in plan.layers):
        return every_row  # Other inputs may take a branch that this batch did not, and read any row.
    return torch.cat([_touched_rows(layer, gradients, every_row.device) for layer in plan.layers])


def _touched_rows(layer: Layer, gradients: Mapping[str, Tensor | None], device: torch.device) -> Tensor:
    gradient = gradients[layer.weight]
    live = torch.full((layer.rows.units,), gradient is None, device=device)
    if gradient is not None:
        row_of = layer.on_rows(torch.arange(layer.rows.units, device=device))
        live[row_of[gradient.abs().sum_to_size(row_of.shape) != 0]] = True
    if layer.bias is not None and (bias_gradient := gradients[layer.bias]) is not None:
        live |= bias_gradient != 0
    return live
