"""Large linear layers through oneDNN on AMD processors.

PyTorch multiplies fp32 matrices with Intel's MKL, which leaves AVX-512 unused there. oneDNN, which PyTorch
already uses for convolutions, is up to twice as fast.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_WEIGHTS = 2**14  # Below this, the detour through Python costs what it gains.


@cache
def _mkl_is_slow() -> bool:
    on_amd = "AMD" in getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", "")
    return (
        on_amd
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (_Linear.apply if torch.is_grad_enabled() else _multiply)(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = ctx.needs_input_grad
        return (
            gradient @ weight if of_x else None,
            _linear(gradient.T, x.T, None) if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    plain = input.is_cpu and input.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    if (
        plain
        and input.ndim == 2
        and len(input) > 1
        and input.is_contiguous()
        and layer.weight.is_contiguous()
    ):
        return _linear(input, layer.weight, layer.bias)
    return nn.Linear.forward(layer, input)


def large_linear_forwards(modules: Iterable[nn.Module]) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """A quicker `forward` for each layer that gains from one on this machine."""
    plain = [m for m in modules if type(m) is nn.Linear and "forward" not in vars(m)]
    large = [m for m in plain if m.in_features * m.out_features >= _LEAST_WEIGHTS and _mkl_is_slow()]
    return {layer: partial(_forward, layer) for layer in large}
