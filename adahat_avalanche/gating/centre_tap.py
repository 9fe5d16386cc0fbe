"""Train a padded convolution on a single pixel as the linear layer that it is there.

An ImageNet network ends on such maps when its images are small. Every other tap then multiplies padding,
which on ResNet-18 at 32 × 32 is a quarter of the step.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


def centre_tap_forwards(modules: Iterable[nn.Module]) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    return {m: partial(_forward, m) for m in modules if type(m) is nn.Conv2d and _is_plain_3x3(m)}


def _is_plain_3x3(layer: nn.Conv2d) -> bool:
    shape = layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    return shape == ((3, 3), (1, 1), (1, 1), 1, "zeros") and "forward" not in vars(layer)


def _forward(layer: nn.Conv2d, input: Tensor) -> Tensor:
    if input.shape[-2:] != (1, 1) or not torch.is_grad_enabled():
        return nn.Conv2d.forward(layer, input)
    weight = layer.weight
    if not weight.is_contiguous():  # Channels last. Indexed in that order, its gradient needs no reordering.
        weight = weight.permute(0, 2, 3, 1).flatten(1, 2).select(1, 4)
    else:
        weight = weight.flatten(2).select(2, 4)
    return linear(input.flatten(-3), weight, layer.bias)[..., None, None]
