"""The linear probe that a task's head starts as.

A random head sends random gradients into a pretrained network, and a short task ends before it has learned.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from adahat_avalanche._internal.structure.network import SharedNetwork

_PENALTY = 0.2  # On the weights, beside the summed loss of features whose total variance is 1.
_UNDERFIT = 0.75  # A probe that gets fewer of its own examples right may need a lighter penalty.
_LIGHTER = 0.02, 0.002, 0.0
_HELD_OUT = 5  # One in so many of each class's examples.
_MOST_ITERATIONS = 100


def fit_probe(features: Tensor, targets: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The weight and bias of a logistic regression, for `targets` from 0 to `classes` - 1."""
    x, mean, spread = _standardised(features)
    with torch.autocast(x.device.type, enabled=False):
        weight, bias = _solve(x, targets, classes, _PENALTY)
        if (linear(x, weight, bias).argmax(1) == targets).float().mean() < _UNDERFIT:
            weight, bias = _solve(x, targets, classes, _best_penalty(x, targets, classes))
        return weight / spread, bias - weight @ mean / spread


def refit_rows(weight: Tensor, bias: Tensor, rows: Tensor, features: Tensor, targets: Tensor) -> None:
    """Correct these `rows` of a head in place, by a logistic regression that leaves the others alone."""
    x, mean, spread = _standardised(features)
    logits = linear(features, weight.flatten(1), bias)
    if len(rows):
        change, shift = _solve(x, targets, len(rows), _PENALTY, partial(logits.index_add, 1, rows))
        weight[rows] += (change / spread).view(-1, *weight.shape[1:])
        bias[rows] += shift - change @ mean / spread


def open_inputs(network: SharedNetwork, units: Tensor) -> Tensor:
    """1 for each feature that the head reads if these `units` are open, and 0 for the others."""
    name = network.head_names[0]
    ones = {name: torch.ones_like(network.head()[name][:1])}
    return (ones | network.gated(ones, network.plan.by_gate(units), []))[name].flatten()


def _standardised(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The features with a total variance of 1, and the mean and the spread that were taken out."""
    mean = features.mean(0)
    spread = features.var(0, correction=0).sum().sqrt()
    spread = spread.where(spread > 1e-6, 1)
    return (features - mean) / spread, mean, spread


def _best_penalty(x: Tensor, targets: Tensor, classes: int) -> float:
    """The one with the least loss on held-out examples: a hard task, too, leaves many examples wrong."""
    ordered, order = targets.sort(stable=True)
    place_in_class = torch.arange(len(x), device=x.device) - torch.searchsorted(ordered, ordered)
    is_held = place_in_class % _HELD_OUT == _HELD_OUT - 1
    held, kept = order[is_held], order[~is_held]

    def loss(strength: float) -> float:
        weight, bias = _solve(x[kept], targets[kept], classes, strength)
        return float(cross_entropy(linear(x[held], weight, bias), targets[held]))

    return min(_PENALTY, *_LIGHTER, key=loss) if len(held) else 0.0


def _solve(
    x: Tensor,
    targets: Tensor,
    classes: int,
    strength: float,
    to_logits: Callable[[Tensor], Tensor] = lambda outputs: outputs,
) -> tuple[Tensor, Tensor]:
    iterations = _MOST_ITERATIONS * (1 if strength == _PENALTY else 3)
    weight, bias = x.new_zeros(classes, x.shape[1]).requires_grad_(), x.new_zeros(classes).requires_grad_()
    solver = torch.optim.LBFGS([weight, bias], max_iter=iterations, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        penalty = strength / 2 * weight.square().sum() / len(x)
        (value := cross_entropy(to_logits(linear(x, weight, bias)), targets) + penalty).backward()
        return value

    solver.step(loss)
    return weight.detach(), bias.detach()
