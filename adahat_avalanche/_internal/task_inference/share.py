"""One task's share of the statistics of some features: its classes' means, and the scatter around them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

MOST_BYTES = 1_000_000
MOST_OWN_AXES = 16  # Of one class.
_BLUR = 1.0  # Of the variances, added to the draws: new examples vary in ways that the known ones did not.
_LEVELS = 127  # An axis is stored in 8 bits for each feature.


@dataclass(frozen=True)
class Share:
    """The scatter is the sum of the outer products of some axes, and a diagonal `rest`.

    The first axes are each class's own main ones, class after class. The others are common to all.
    """

    widths: Tensor  # How many of the features come from each layer.
    classes: Tensor
    counts: Tensor
    means: Tensor
    own_axes: Tensor  # How many each class has.
    codes: Tensor  # The axes, but for a factor on each row and one on each column.
    row_factors: Tensor
    column_factors: Tensor
    rest: Tensor  # In units of the squared column factors, so that it survives half precision.
    mean_scale: Tensor | None = None  # If the means are whole numbers: each feature's zero, and its unit.

    @classmethod
    def fit(
        cls, features: Tensor, ids: Tensor, widths: Tensor, most_bytes: float, earlier: Share | None = None
    ) -> Share:
        """From examples and their class ids, and from those behind an `earlier` share."""
        groups = {label: _Group.of(features[ids == label]) for label in ids.unique().tolist()}
        common, rest = features[:0], features.new_zeros(features.shape[1])
        if earlier is not None:
            own, common = earlier.axes()
            rest, labels = earlier.diagonal(), earlier.classes.tolist()
            for label, *old in zip(labels, earlier.counts.tolist(), earlier.class_means(), own, strict=True):
                groups[label] = _Group(*old) + groups[label] if label in groups else _Group(*old)
        classes, members = zip(*sorted(groups.items()), strict=True)
        variance = rest + common.square().sum(0) + sum(group.rows.square().sum(0) for group in members)
        scale = (
            with_floor(variance, widths) + 1e-12
        ).sqrt()  # So that large features do not take every axis.

        size, spanned = len(scale), [group.count - 1 for group in members]
        means = _stored_means(torch.stack([group.mean for group in members]), most_bytes / 2)
        taken = sum(t.nbytes for t in (*means.values(), widths)) + 8 + 8 * size + 16 * len(classes)
        affordable = max(0, int((most_bytes - taken) / (size + 4)))
        each = min(MOST_OWN_AXES, max(spanned), size, affordable // (2 * len(classes)))
        parts = [_split(group.rows / scale, each) for group in members]
        left = torch.cat([common / scale, *(remainder for _, remainder in parts)])
        unspanned = sum(max(0, rank - each) for rank in spanned)
        shared, _ = _split(left, min(affordable - each * len(classes), unspanned, size))
        axes = torch.cat([*(main for main, _ in parts), shared])
        row_factors = axes.abs().amax(1, keepdim=True).clamp(min=1e-12) / _LEVELS
        return cls(
            widths=widths,
            classes=ids.new_tensor(classes),
            counts=ids.new_tensor([group.count for group in members], dtype=torch.long),
            own_axes=torch.tensor(each, device=ids.device),
            codes=(axes / row_factors).round().to(torch.int8),
            row_factors=row_factors,
            column_factors=scale,
            rest=(variance / scale.square() - axes.square().sum(0)).clamp(min=0),
            **means,
        )

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def class_means(self) -> Tensor:
        """Of shape (classes, features)."""
        if self.mean_scale is None:
            return self.means.float()
        (zero, unit), codes = self.mean_scale.float(), self.means
        if codes.shape[1] < len(zero):
            codes = torch.stack([codes // 16, codes % 16], 2).flatten(1)[:, : len(zero)]
        return zero + unit * codes

    def axes(self) -> tuple[Tensor, Tensor]:
        """The classes' own, of shape (classes, axes, features), and the common ones."""
        rows = self.codes * self.row_factors.float() * self.column_factors.float()
        shape = len(self.classes), int(self.own_axes), rows.shape[1]
        return rows[: shape[0] * shape[1]].view(shape), rows[shape[0] * shape[1] :]

    def diagonal(self) -> Tensor:
        """What the axes leave of each feature's scatter."""
        return self.rest.float() * self.column_factors.float().square()

    def scatter(self) -> Tensor:
        own, common = self.axes()
        rows = torch.cat([own.flatten(0, 1), common])
        return rows.T @ rows + self.diagonal().diag()

    def draw(self, count: int) -> Tensor:
        """Random examples of shape (classes, `count`, the first layer's features)."""
        width = int(self.widths[0])
        means = self.class_means()[:, :width]
        covariance = self.scatter()[:width, :width] / max(1, int((self.counts - 1).sum()))
        variances = covariance.diagonal() + 1e-3 * means.var(0, correction=0) + 1e-12
        covariance.diagonal().add_(with_floor(variances, self.widths[:1]), alpha=_BLUR / 2)
        noise = torch.randn(len(means), count, width).to(means)
        return means[:, None] + noise @ torch.linalg.cholesky(covariance).T


def _stored_means(means: Tensor, most_bytes: float) -> dict[str, Tensor]:
    """In 16, 8 or 4 bits, so that many classes still leave room for their scatter."""
    if 2 * means.numel() <= most_bytes and means.half().isfinite().all():
        return {"means": means.half()}
    in_pairs = means.numel() > most_bytes and means.shape[1] > 1
    least, most = means.aminmax(dim=0)
    unit = ((most - least) / (15 if in_pairs else 255)).clamp(min=1e-12)
    codes = ((means - least) / unit).round()
    if in_pairs:
        codes = pad(codes, (0, codes.shape[1] % 2))
        codes = 16 * codes[:, ::2] + codes[:, 1::2]
    return {"means": codes.to(torch.uint8), "mean_scale": torch.stack([least, unit])}


def with_floor(variances: Tensor, widths: Tensor) -> Tensor:
    """Each feature's variance plus the mean of its layer's, since layers differ in scale."""
    return torch.cat([part + part.mean() for part in variances.split_with_sizes(widths.tolist())])


@dataclass(frozen=True)
class _Group:
    """A class's examples. Their scatter is the sum of the outer products of `rows`."""

    count: int
    mean: Tensor
    rows: Tensor

    @classmethod
    def of(cls, features: Tensor) -> _Group:
        return cls(len(features), mean := features.mean(0), features - mean)

    def __add__(self, other: _Group) -> _Group:
        count = self.count + other.count
        between = (self.mean - other.mean) * (self.count * other.count / count) ** 0.5
        rows = torch.cat([self.rows, other.rows, between[None]])
        return _Group(count, self.mean.lerp(other.mean, other.count / count), rows)


def _split(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` longest principal axes of the rows' scatter, and rows that have the remaining scatter."""
    main = rows.new_zeros(count, rows.shape[1])
    if not (found := min(count, *rows.shape)):
        return main, rows
    few = len(rows) < rows.shape[1]  # The smaller of the two Gram matrices serves.
    gram = (rows @ rows.T if few else rows.T @ rows).cpu().double()  # Dead features defeat fp32's solver.
    squares, vectors = (part[..., -found:].to(rows) for part in torch.linalg.eigh(gram))
    main[:found] = vectors.T @ rows if few else (vectors * squares.clamp(min=0).sqrt()).T
    return main, rows - (vectors @ main[:found] if few else rows @ vectors @ vectors.T)
