"""Find a task's live rows: the rows of each layer whose output can reach the network's output."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adahat_avalanche._internal.structure.calls import Call, tensors_in
from adahat_avalanche._internal.structure.plan import Layer, Plan

Run = Callable[[Mapping[str, Tensor], Tensor, list[Call]], Tensor]
"""From the shared weights, a flag for each row to keep, and batches, to all their outputs as one vector."""

_LOUD = 1000.0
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


def live_rows(plan: Plan, weights: Mapping[str, Tensor], batches: list[Call], run: Run) -> Tensor:
    """One flag for each row of each layer. Zeroing the others leaves the outputs of `batches` as they are."""
    every_row = _every_row(plan, weights)
    # Half of the batches find the rows, so that the other half can show a row that they missed.
    rows = _rows_with_a_gradient(plan, weights, batches[::2], run)
    if rows.all():
        return rows
    with torch.no_grad():
        expected = run(weights, every_row, batches)

        def harmless(rows: Tensor) -> bool:
            return torch.allclose(run(weights, rows, batches), expected, rtol=1e-5, atol=1e-6)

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


def reachable_rows(
    plan: Plan, weights: Mapping[str, Tensor], batches: list[Call], run: Run, run_all_open: Run
) -> Tensor:
    """All rows but those that closed gates cut off from the output, however the weights may change."""
    every_row = _every_row(plan, weights)
    # A row that is silent even with every gate open, as behind a scale of 0, may wake.
    rows = live_rows(plan, weights, batches, run) | ~live_rows(plan, weights, batches, run_all_open)
    # A row may also be silent because it has lost a maximum so far. Made loud, it would show.
    kept = dict(plan.per_weight(rows, rows.new_ones(plan.n_units), lambda rows, columns: rows))

    @torch.no_grad()
    def outputs(factor: float) -> Tensor:
        scaled = {name: torch.where(kept[name], weights[name], factor * weights[name]) for name in kept}
        return run({**weights, **scaled}, every_row, batches)

    silenced = outputs(0)
    return rows if all(torch.equal(silenced, outputs(loud)) for loud in (_LOUD, -_LOUD)) else every_row


def _every_row(plan: Plan, weights: Mapping[str, Tensor]) -> Tensor:
    device = weights[plan.layers[0].weight].device if plan.layers else None
    return torch.ones(sum(plan.row_counts), dtype=torch.bool, device=device)


def _rows_with_a_gradient(plan: Plan, weights: Mapping[str, Tensor], batches: list[Call], run: Run) -> Tensor:
    every_row = _every_row(plan, weights)
    leaves = {name: weights[name].detach().requires_grad_() for name in plan.shared}
    with torch.enable_grad():
        with _Leaky() as probe:
            outputs = run({**weights, **leaves}, every_row, batches)
        if not leaves or not outputs.requires_grad:
            return every_row
        # Unequal weights on the outputs, so that no two contributions cancel.
        direction = torch.arange(1, len(outputs) + 1, device=outputs.device).sin().to(outputs)
        found = torch.autograd.grad(outputs, list(leaves.values()), direction, allow_unused=True)
    gradients = dict(zip(leaves, found, strict=True))
    if probe.branches and any(gradients[layer.weight] is None for layer in plan.layers):
        return every_row  # Other inputs may take a branch that these batches did not, and read any row.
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
