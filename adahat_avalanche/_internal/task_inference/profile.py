"""Statistics by which a task knows its own inputs: their density, and how sure the task is of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool3d, one_hot

MOST_DIRECTIONS = 32
_SIDE, _LENGTH = 14, 1024  # What an image's sides, and a flat input, are pooled down to.
_VARIANCE_FLOOR = 0.1  # Of the mean variance, so that a pixel that never varied cannot decide alone.
_FOLDS, _HELD, _MOST_GAP = 4, 256, 2.0  # Folds are held out in turn, until that many examples have been.
_ALLOWED_SHARE = 1 / 3
_DOUBT_WEIGHT, _DOUBT_LIMIT = 0.2, 3.0
DOUBT_SPAN = 2 * _DOUBT_WEIGHT * _DOUBT_LIMIT
"""The most by which two tasks' doubts can differ."""


def pooled(x: Tensor, like: Tensor | None = None) -> Tensor:
    """A batch with three dimensions an example, averaged down to a small size or to that of `like`."""
    boxes = x.float().nan_to_num(0, 0, 0).reshape(len(x), -1, *[1] * (x.ndim < 3), *x.shape[1:][-2:])
    limit = _LENGTH if x.ndim < 3 else _SIDE
    depth, height, width = (min(side, limit) for side in boxes.shape[1:]) if like is None else like.shape
    return adaptive_avg_pool3d(boxes.cpu(), (depth, height, width)).to(x.device)  # Apple's GPUs lack it.


def _axes(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The variances and directions of the principal axes, the longest last."""
    if 2 * len(centred) < centred.shape[1]:  # Few examples span few axes, and this finds only those.
        _, lengths, rows = torch.linalg.svd(centred.cpu().double(), full_matrices=False)
        return (lengths.square() / len(centred)).flip(0).to(centred), rows.flip(0).T.to(centred)
    covariance = (centred.T @ centred / len(centred)).cpu().double()  # Dead features defeat fp32's solver.
    variances, directions = torch.linalg.eigh(covariance)
    return variances.to(centred), directions.to(centred)


@dataclass
class Profile:
    """One Gaussian for each class along the task's main directions, and one for all classes off them."""

    compact: Tensor  # Whether its size was limited.
    mean: Tensor
    spread: Tensor
    directions: Tensor
    centres: Tensor
    variances: Tensor  # Along each direction, and last, off them.
    allowance: Tensor
    top_logit: Tensor  # Its mean and standard deviation.

    @classmethod
    def fit(cls, views: Tensor, labels: Tensor, top_logits: Tensor, most_bytes: float) -> Profile:
        """From a sample's `pooled` views. It has as many directions as `most_bytes` allow."""
        profile = cls._fit(views, labels, top_logits, most_bytes)
        # A density from few examples fits new ones worse than the true one would, and its own better. Without
        # an allowance of part of that gap, a small task loses its inputs to a large one.
        folds = torch.arange(len(views), device=views.device) % _FOLDS
        gaps = []
        for held in (folds == fold for fold in range(min(_FOLDS, math.ceil(_FOLDS * _HELD / len(views))))):
            if held.any() and (~held).sum() > 1:
                without = cls._fit(views[~held], labels[~held], top_logits, most_bytes)
                gaps.append(without.surprise(views[held]) - profile.surprise(views[held]))
        if gaps:
            profile.allowance = torch.cat(gaps).mean().clamp(0, _MOST_GAP) * _ALLOWED_SHARE
        return profile

    @classmethod
    def _fit(cls, views: Tensor, labels: Tensor, top_logits: Tensor, most_bytes: float) -> Profile:
        variance = views.var(0, correction=0)
        mean, spread = views.mean(0), (variance + _VARIANCE_FLOOR * variance.mean() + 1e-12).sqrt()
        z = ((views - mean) / spread).flatten(1)
        members = one_hot(labels.unique(return_inverse=True)[1]).float()
        (examples, size), classes = z.shape, members.shape[1]
        affordable = (most_bytes / z.element_size() - 2 * size - 4) / (size + classes + 1)
        rank = int(max(0, min(MOST_DIRECTIONS, size / 2, examples / 4, affordable)))
        directions = _axes(z)[1][:, -rank:] if rank else z.new_zeros(size, 0)
        along = z @ directions
        centres = (members / members.sum(0)).T @ along
        within = along - members @ centres
        # Turned so that the scatter within classes needs one variance for each direction.
        variances, turn = _axes(within)
        off = ((z - along @ directions.T).square().sum() / examples / (size - rank)).clamp(min=1e-3)
        return cls(
            compact=torch.tensor(most_bytes < math.inf, device=views.device),
            mean=mean,
            spread=spread,
            directions=directions @ turn,
            centres=centres @ turn,
            variances=torch.cat([variances + _VARIANCE_FLOOR * off, off[None]]),
            allowance=off.new_zeros(()),
            top_logit=torch.stack([top_logits.mean(), top_logits.std(correction=0) + 1e-6]),
        )

    def surprise(self, views: Tensor) -> Tensor:
        """Each view's negative log-likelihood per dimension, up to a constant and a factor of two.

        The logarithm of the distance gives heavy tails: a bright image is far from every task alike.
        """
        z = ((views - self.mean) / self.spread).flatten(1)
        directions, variances, off = self.directions.to(z), self.variances[:-1], self.variances[-1]
        size, rank = directions.shape
        along = z @ directions
        nearest = ((along[:, None] - self.centres).square() / variances).sum(2).amin(1)
        distance = nearest + (z - along @ directions.T).square().sum(1) / off
        log_volume = 2 * self.spread.log().sum() + variances.log().sum() + (size - rank) * off.log()
        return (distance / size + 1e-6).log() + log_volume / size - self.allowance

    def doubt(self, top_logits: Tensor) -> Tensor:
        """How far each top logit falls short of the task's usual one, on the scale of `surprise`."""
        usual, deviation = self.top_logit
        return _DOUBT_WEIGHT * ((usual - top_logits) / deviation).clamp(-_DOUBT_LIMIT, _DOUBT_LIMIT)
