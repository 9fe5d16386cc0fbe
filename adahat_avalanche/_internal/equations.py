"""HAT's formulas on plain tensors. Equation numbers are the AdaHAT paper's (Wang et al., 2024)."""

import torch
from torch import Tensor

EMBEDDING_LIMIT = 6.0
"""HAT keeps each task embedding within this bound, so that a gate can still change its mind."""

_COSH_LIMIT = 50.0
_NEGLIGIBLE_GATE = 1e-10


def attention(embedding: Tensor, scale: float | Tensor) -> Tensor:
    """Eq. 1: soft gates, which become binary as `scale` grows."""
    gates = torch.sigmoid(scale * embedding)
    # Nearly closed gates breed denormal floats, which are very slow on CPUs. They become exactly 0,
    # outside the graph, so that they keep their gradient and can open again.
    gates = gates.clone()  # The sigmoid's gradient needs its own values.
    torch.threshold_(gates.detach(), _NEGLIGIBLE_GATE, 0)
    return gates


def binary_attention(embedding: Tensor) -> Tensor:
    """Eq. 1 at an infinite scale: the mask that a task is tested with and stored as."""
    return embedding > 0


def annealed_scale(batch: int, batches: int, s_max: float) -> float:
    """HAT's scale at `batch` (from 1) of an epoch's `batches`: 1/s_max rising linearly to s_max."""
    if batch >= batches:
        return s_max
    return 1 / s_max + (s_max - 1 / s_max) * (batch - 1) / (batches - 1)


def gradient_compensation(embedding: Tensor, scale: float | Tensor, s_max: float) -> Tensor:
    """HAT's factor on an embedding's gradient, which undoes what annealing does to its size."""
    embedding = embedding.float() if embedding.itemsize < 4 else embedding  # Or it would overflow.
    annealed = (scale * embedding).clamp_(-_COSH_LIMIT, _COSH_LIMIT).cosh_().add_(1)
    return annealed.div_(embedding.cosh().add_(1)).mul_(s_max / scale)


def free_unit_shares(summative: Tensor) -> Tensor:
    """The part of Eq. 6 that is fixed during a task: 1/n on each of the n free units, 0 elsewhere."""
    free = summative == 0
    return free / free.sum().clamp(min=1)


def network_sparsity(gates: Tensor, free_shares: Tensor) -> Tensor:
    """Eq. 6: R, the share of the free units that the gates open. It is 0 once no unit is free."""
    return gates.dot(free_shares.to(gates.dtype))


def summative_attention(earlier: Tensor, mask: Tensor) -> Tensor:
    """Eq. 7: how many tasks use each unit, with one more task's mask. Where it is above 0, Eq. 2 is 1."""
    return earlier.float() + mask


def importance(rows: Tensor, columns: Tensor) -> Tensor:
    """The minimum in Eq. 4 and 9: a weight matters as much as the less used of its two units."""
    return torch.minimum(rows, columns)


def adjustment_rate(importance: Tensor, sparsity: float | Tensor, alpha: float, epsilon: float) -> Tensor:
    """Eq. 9: AdaHAT's rate r / (importance + r), with r = alpha / (sparsity + epsilon)."""
    inverse_r = (sparsity + epsilon) / alpha
    return (importance * inverse_r).add_(1).reciprocal_()  # In this form a free weight gets exactly 1.
