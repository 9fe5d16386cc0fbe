"""Large linear layers through oneDNN on AMD processors.

PyTorch multiplies fp32 matrices with Intel's MKL, which leaves AVX-512 unused there. oneDNN, which PyTorch
already uses for convolutions, is up to twice as fast.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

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
    learns = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or bias is not None)
    return (_Linear.apply if learns else _multiply)(x, weight, bias)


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


def gains_from_onednn(weight: Tensor) -> bool:
    return weight.numel() >= _LEAST_WEIGHTS and _mkl_is_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    plain = x.is_cpu and x.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    dense = x.ndim == 2 and x.shape[0] > 1 and x.is_contiguous() and weight.is_contiguous()
    return (_linear if plain and dense and gains_from_onednn(weight) else functional.linear)(x, weight, bias)
