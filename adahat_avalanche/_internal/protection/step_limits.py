"""Keep a task's steps on a pretrained network short, whatever the learning rate.

Adam moves every number by about its rate. At 0.01 that is much of the size of the biases and embeddings
that write into a transformer's residual stream, and a few such steps drown the input in a constant.
"""

import math
from collections.abc import Mapping

from torch import Tensor

_SHARE = 0.1  # Of a tensor's size: how far steps in random directions may take it in a whole task.
_STEP_SHARE = 0.005  # And how far one step may.
_LEAST_SIZE = 0.01  # Or a tensor that is all 0 would stay so.


def size_of(tensor: Tensor) -> Tensor:
    """Its median magnitude. A mean would follow the few huge entries that transformers have."""
    return tensor.detach().float().abs().median().clamp(min=_LEAST_SIZE)


class StepLimits:
    """Cuts each number's update down to a share of a size. `sizes` broadcast against their parameters."""

    def __init__(self, sizes: Mapping[Tensor, Tensor]) -> None:
        self._sizes = {weight: size.to(weight) for weight, size in sizes.items() if weight.requires_grad}
        self._bounds: list[tuple[Tensor, Tensor, Tensor]] = []

    def before_step(self, steps: int, pace: float) -> None:
        """For one of a task's `steps`, at a `pace` from 0 to 1."""
        share = pace * min(_STEP_SHARE, _SHARE / math.sqrt(steps))
        self._bounds = [
            (weight, weight.sub(size, alpha=share), weight.add(size, alpha=share))
            for weight, size in self._sizes.items()
        ]

    def after_step(self) -> None:
        for weight, least, most in self._bounds:
            weight.clamp_(least, most)
        self._bounds = []
