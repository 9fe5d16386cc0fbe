"""Tell from a network's weights which of its parts have been trained.

An initialisation draws each weight's sign independently, and training correlates them. Not every trained
layer shows that, so one that does not is judged by the layers around it.
"""

import math
from collections.abc import Container, Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.structure.plan import Layer, Plan
from adahat_avalanche._internal.structure.pretrained import is_within

_MOST_SAMPLED = 256  # Rows and columns of a weight.
_EVIDENT = 12  # Standard deviations. Chance gives that to one layer in 50,000 at most.
_LEAST_EVIDENT_SHARE = 0.25  # Of a block's layers, for the others to count as trained too.
_MANY_BATCHES = 100
_STEM = 2  # The first layers are often too small to show anything.


@torch.no_grad()
def trained_parts(net: nn.Module, plan: Plan) -> list[str]:
    """The names of the largest parts that are trained throughout, where "" is the whole network."""
    weights = {layer.weight: net.get_parameter(layer.weight) for layer in plan.layers}
    evident = {name for name, weight in weights.items() if _sign_correlation(weight) > _EVIDENT}
    evident |= {name for name in _before_trained_norms(net, weights) if not _is_as_built(weights[name])}
    if not evident:
        return []
    for before, layer in pairwise(plan.layers):
        if before.weight in evident and _has_outgrown_defaults(net, layer):
            evident.add(layer.weight)
    trained = set(evident)
    for block in _blocks(net, list(weights), evident):
        if sum(name in evident for name in block) >= _LEAST_EVIDENT_SHARE * len(block):
            trained |= {name for name in block if not _is_as_built(weights[name])}
    norms = {name: _has_statistics(norm) for name, norm in net.named_modules() if _has_running_mean(norm)}
    verdicts = {name: name in trained for name in weights} | norms
    fresh = {outer for name, is_trained in verdicts.items() if not is_trained for outer in _enclosing(name)}
    parts = (next(o for o in _enclosing(name) if o not in fresh) for name in verdicts if verdicts[name])
    return list(dict.fromkeys(parts))


def _sign_correlation(weight: Tensor) -> float:
    """The sum of products over the corners of all rectangles, in its deviations under independent signs."""
    matrix = weight.flatten(1)
    row_step, column_step = (math.ceil(size / _MOST_SAMPLED) for size in matrix.shape)
    sample = matrix[::row_step, ::column_step].cpu().double()
    centred = torch.where(sample == 0, 0, sample - sample[sample != 0].mean())
    variance = 4 * _rectangles(centred.square())
    has_rectangles = variance > 1e-9 * centred.square().sum() ** 4 / centred.numel() ** 2
    return float(_rectangles(centred) / variance.sqrt()) if has_rectangles else 0.0


def _rectangles(w: Tensor) -> Tensor:
    """The sum of w[i, j] w[i, l] w[k, j] w[k, l] over all i ≠ k and j ≠ l."""
    squares = w.square()
    flat = squares.sum(0).square().sum() + squares.sum(1).square().sum() - squares.square().sum()
    return (w @ w.T).square().sum() - flat


def _before_trained_norms(net: nn.Module, layers: Container[str]) -> Iterator[str]:
    """The layers before a batch normalisation that has trained for long: small ones show nothing else."""
    latest: list[str] = []
    for name, module in net.named_modules():
        if f"{name}.weight" in layers:
            latest = [f"{name}.weight"]
        elif _has_running_mean(module) and _has_statistics(module):
            yield from latest if getattr(module, "num_batches_tracked", 0) >= _MANY_BATCHES else []


def _blocks(net: nn.Module, layers: list[str], evident: set[str]) -> Iterator[list[str]]:
    """Groups of layers that were probably trained together. `layers` is in the order in which they run."""
    for name, module in net.named_modules():
        within = [layer for layer in layers if is_within(layer, [name])] if module._modules else []
        if places := [place for place, layer in enumerate(within) if layer in evident]:
            yield within[places[0] if places[0] > _STEM else 0 : places[-1] + 1]
            # The whole network and a Sequential are where users put new layers after a trained backbone.
            if name and not isinstance(module, nn.Sequential):
                yield within


def _is_as_built(weight: Tensor) -> bool:
    """Whether it is all zero, or spread evenly within the bounds of PyTorch's default initialisation."""
    scaled = weight.float() * math.sqrt(weight[0].numel())
    return not scaled.any() or bool(scaled.abs().max() < 1.01 and scaled.std() > 0.5)


def _has_outgrown_defaults(net: nn.Module, layer: Layer) -> bool:
    """Whether its weight and its bias both pass PyTorch's initial bounds, which shows in a narrow layer too.

    Other initialisations zero the bias or leave it alone.
    """
    if layer.bias != f"{layer.name}.bias":  # A recurrent layer has other bounds.
        return False
    weight, bias = net.get_parameter(layer.weight), net.get_parameter(layer.bias)
    bound = 1.01 / math.sqrt(weight[0].numel())
    return bool(weight.abs().max() > bound and bias.abs().max() > bound and bias.min() < 0 < bias.max())


def _has_running_mean(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None


def _has_statistics(norm: Any) -> bool:
    """A forward pass alone moves a running mean, but only training moves a bias."""
    return bool(norm.running_mean.any() and (norm.bias is None or norm.bias.any()))


def _enclosing(name: str) -> list[str]:
    """The names of the modules around a part, from the whole network inwards, and its own."""
    return ["", *accumulate(name.split("."), "{}.{}".format)]
