"""Regularised discriminant analysis, from the shares of any number of tasks.

Each class is a Gaussian. Its covariance is the one that all classes of all tasks have together, widened
along the class's own main axes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from adahat_avalanche._internal.task_inference.share import Share, with_floor

_SHRINKAGE = 0.15  # Of the variances, added to the diagonal.
_OWN_WEIGHT = 0.05  # Of a class's own covariance, beside the common one.
_ALLOWANCE = 0.5  # Of the error of a class's mean. With all of it, small classes would drown large ones.


class Discriminant:
    """Scores the classes of all `shares`, in their order. No class counts more for having more examples."""

    def __init__(self, shares: Sequence[Share]) -> None:
        counts = torch.cat([share.counts for share in shares])
        means = torch.cat([share.class_means() for share in shares])
        self._root = _covariance_root(shares, means, int((counts - 1).sum()))
        self._centre = means.mean(0)
        self._means = self._whitened(means - self._centre)
        most = max(int(share.own_axes) for share in shares)
        own = torch.cat([pad(share.axes()[0], (0, 0, 0, most - int(share.own_axes))) for share in shares])
        own = self._whitened(own.flatten(0, 1)).view(own.shape) * (_OWN_WEIGHT / counts).sqrt()[:, None, None]
        # By Woodbury's identity, a class's own axes take something off the distance to it.
        inner = torch.linalg.cholesky(own @ own.mT + torch.eye(most, device=own.device))
        self._discounts = torch.linalg.solve_triangular(inner, own, upper=False)
        self._at_means = (self._discounts @ self._means[:, :, None]).squeeze(2)
        log_volume = 2 * inner.diagonal(dim1=1, dim2=2).log().sum(1)
        # A mean of n examples is itself off by 1/n of their variance, which is no fault of the input's.
        self._offsets = log_volume / means.shape[1] - _ALLOWANCE * (1 + 1 / counts).log()

    def surprise(self, features: Tensor) -> Tensor:
        """Each class's negative log-likelihood per feature, with heavy tails: (examples, classes)."""
        x = self._whitened(features - self._centre)
        distances = x.square().sum(1, keepdim=True) - 2 * x @ self._means.T + self._means.square().sum(1)
        along = torch.einsum("nd,ckd->nck", x, self._discounts) - self._at_means
        return (distances - along.square().sum(2)).clamp(min=1e-6).log() + self._offsets

    def _whitened(self, rows: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._root.T, rows, upper=True, left=False)


def _covariance_root(shares: Sequence[Share], means: Tensor, freedom: int) -> Tensor:
    covariance = shares[0].scatter()
    for share in shares[1:]:
        covariance += share.scatter()
    covariance /= max(1, freedom)
    # Classes of one example each have no scatter, and then plain distances decide.
    variances = covariance.diagonal() + 1e-3 * means.var(0, correction=0) + 1e-12
    covariance.diagonal().add_(with_floor(variances, shares[0].widths), alpha=_SHRINKAGE / 2)
    return torch.linalg.cholesky(covariance)
