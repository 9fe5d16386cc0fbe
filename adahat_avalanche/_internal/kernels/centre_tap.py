"""Train a padded convolution on a single pixel as the linear layer that it is there.

An ImageNet network ends on such maps when its images are small. Every other tap then multiplies padding,
which on ResNet-18 at 32 × 32 is a quarter of the step.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


def use_centre_taps(modules: Iterable[nn.Module]) -> None:
    """Give the plain convolutions among `modules` the shortcut."""
    for layer in modules:
        if type(layer) is nn.Conv2d and layer.groups == 1 and _has_centre_tap(layer):
            vars(layer).setdefault("forward", partial(_forward, layer))


def _forward(layer: nn.Conv2d, input: Tensor) -> Tensor:
    return convolve(layer, input, layer.weight, layer.bias)


def _has_centre_tap(layer: nn.Conv2d) -> bool:
    shape = layer.kernel_size, layer.padding, layer.dilation, layer.padding_mode
    return shape == ((3, 3), (1, 1), (1, 1), "zeros")


def convolve(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What an ungrouped `layer` would give with this weight and bias."""
    if x.shape[-2:] != (1, 1) or not torch.is_grad_enabled() or not _has_centre_tap(layer):
        return layer._conv_forward(x, weight, bias)
    if weight.stride(1) == 1:  # Channels last. Indexed in that order, its gradient needs no reordering.
        centre = weight.permute(0, 2, 3, 1).flatten(1, 2).select(1, 4)
    else:
        centre = weight.flatten(2).select(2, 4)
    return linear(x.flatten(-3), centre, bias)[..., None, None]
