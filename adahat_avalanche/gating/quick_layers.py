"""Quicker `forward`s for a network's plain linear layers and convolutions."""

from collections.abc import Mapping
from functools import partial
from typing import TypeGuard

from torch import Tensor, nn

from adahat_avalanche.gating.centre_tap import convolve, has_centre_tap
from adahat_avalanche.gating.linear_kernel import gains_from_onednn, linear
from adahat_avalanche.gating.narrowing import Narrowed, Product
from adahat_avalanche.gating.substitution import Forwards


class QuickLayers:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        """`modules` are named by their weights."""
        self.plain = {name: module for name, module in modules.items() if _is_plain(module)}
        self.whole: Forwards = {
            layer: partial(_forward, layer, _product(layer))
            for layer in self.plain.values()
            if (has_centre_tap(layer) if isinstance(layer, nn.Conv2d) else gains_from_onednn(layer.weight))
        }

    def narrowed(self, used: Mapping[str, Tensor], learning: Mapping[str, Tensor] | None) -> Forwards:
        """For the layers that gain from leaving out all but the `used` weights. Both are flags, by weight."""
        forwards: Forwards = {}
        for name, layer in self.plain.items():
            if Narrowed.may_pay(layer):
                flags = _rows_by_columns(used[name], layer)
                rows = None if learning is None else (flags & _rows_by_columns(learning[name], layer)).any(1)
                if (forward := Narrowed(layer, _product(layer), flags, rows)).pays:
                    forwards[layer] = forward
        return forwards


def _is_plain(module: nn.Module) -> TypeGuard[nn.Linear | nn.Conv2d]:
    # By exact type, because a subclass may do anything.
    return type(module) is nn.Linear or (type(module) is nn.Conv2d and module.groups == 1)


def _product(layer: nn.Linear | nn.Conv2d) -> Product:
    return partial(convolve, layer) if isinstance(layer, nn.Conv2d) else linear


def _forward(layer: nn.Linear | nn.Conv2d, product: Product, input: Tensor) -> Tensor:
    return product(input, layer.weight, layer.bias)


def _rows_by_columns(flags: Tensor, layer: nn.Linear | nn.Conv2d) -> Tensor:
    spread = flags.expand_as(layer.weight)
    return spread if spread.ndim == 2 else spread[..., 0, 0]
