"""Classifiers that learn from fixed features in closed form, task after task, and keep no example.

Each has `fit(features, classes)`, which adds a task's examples, and returns a score for each class so far
when it is called on features. Classes count from 0 without gaps. Buffers hold what a prediction needs.
"""

import warnings
from collections import Counter

import torch
from avalanche.training import StreamingLDA
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad


class FeatureClassifier(nn.Module):
    def __init__(self, *buffers: str) -> None:
        super().__init__()
        for name in buffers:
            self.register_buffer(name, torch.empty(0))

    def fit(self, features: Tensor, classes: Tensor) -> None:
        raise NotImplementedError


class NearestMean(FeatureClassifier):
    """The class whose mean is nearest, by angle or by distance."""

    means: Tensor

    def __init__(self, cosine: bool = True) -> None:
        super().__init__("means")
        self.cosine = cosine
        self.counts: Counter[int] = Counter()

    def fit(self, features: Tensor, classes: Tensor) -> None:
        self.means = _with_rows_for(classes, self.means, features.shape[1:])
        for label in classes.unique().tolist():
            own = features[classes == label]
            self.counts[label] += len(own)
            self.means[label].lerp_(own.mean(0), len(own) / self.counts[label])

    def forward(self, features: Tensor) -> Tensor:
        if self.cosine:
            return normalize(features) @ normalize(self.means).T
        return -torch.cdist(features, self.means)


class StreamingDiscriminant(FeatureClassifier):
    """Avalanche's deep streaming LDA (Hayes and Kanan, 2020), given room for classes as they come."""

    def __init__(self, shrinkage: float = 1e-4) -> None:
        super().__init__("means", "covariance")
        self.shrinkage = shrinkage
        self.lda: StreamingLDA | None = None

    def fit(self, features: Tensor, classes: Tensor) -> None:
        lda = self.lda = self.lda or self._new_lda(features)
        lda.muK = _with_rows_for(classes, lda.muK, features.shape[1:])
        lda.cK = _with_rows_for(classes, lda.cK, ())
        for feature, label in zip(features.split(1), classes.split(1), strict=True):
            lda.fit(feature, label)
        self.means, self.covariance = lda.muK, lda.Sigma

    def forward(self, features: Tensor) -> Tensor:
        assert self.lda is not None
        return self.lda.predict(features)

    def _new_lda(self, features: Tensor) -> StreamingLDA:
        with warnings.catch_warnings(action="ignore"):  # Of its loggers and plugins, which are never used.
            return StreamingLDA(
                slda_model=nn.Identity(),
                criterion=nn.CrossEntropyLoss(),
                input_size=features.shape[1],
                num_classes=0,
                shrinkage_param=self.shrinkage,
                device=features.device,
                evaluator=None,
            )


class FeCAM(FeatureClassifier):
    """The Mahalanobis distance under each class's own correlations (Goswami et al., 2023).

    As in the authors' code for transformers, features that can be negative get neither Tukey's power nor
    the off-diagonal shrinkage. Avalanche's version inverts every class's matrix again for each batch.
    """

    precisions: Tensor

    def __init__(self, diagonal: float = 1.0, off_diagonal: float = 1.0, tukey_power: float = 0.5) -> None:
        super().__init__("precisions")
        self.diagonal, self.off_diagonal, self.tukey_power = diagonal, off_diagonal, tukey_power
        self.centres = NearestMean()
        self.covariances: dict[int, Tensor] = {}

    def fit(self, features: Tensor, classes: Tensor) -> None:
        if not self.covariances and features.min() < 0:
            self.off_diagonal, self.tukey_power = 0.0, 1.0
        features = self._transformed(features)
        self.centres.fit(features, classes)
        self.precisions = _with_rows_for(classes, self.precisions, features.shape[1:] * 2)
        for label in classes.unique().tolist():
            own = features[classes == label]
            covariance = own.T.cov(correction=min(1, len(own) - 1))
            # A class that returns has the mean of its tasks' covariances.
            share = len(own) / self.centres.counts[label]
            self.covariances[label] = self.covariances.get(label, covariance).lerp(covariance, share)
            self.precisions[label] = self._precision(self.covariances[label])

    def forward(self, features: Tensor) -> Tensor:
        features, distances = self._transformed(features), []
        for mean, precision in zip(normalize(self.centres.means), self.precisions, strict=True):
            offsets = features - mean
            distances.append((offsets @ precision * offsets).sum(1))
        return -torch.stack(distances, 1)

    def _transformed(self, features: Tensor) -> Tensor:
        return normalize(features.abs().pow(self.tukey_power).copysign(features))

    def _precision(self, covariance: Tensor) -> Tensor:
        width, identity = len(covariance), torch.eye(len(covariance), device=covariance.device)
        on = (covariance.trace() / width).clamp(min=1e-12)  # A class of one example has no variance.
        off = (covariance.sum() - covariance.trace()) / (width * (width - 1))
        shrunk = covariance + self.diagonal * on * identity + self.off_diagonal * off * (1 - identity)
        deviations = shrunk.diagonal().sqrt()
        return torch.linalg.pinv(shrunk / deviations.outer(deviations), hermitian=True)


class RanPAC(FeatureClassifier):
    """Ridge regression on a wide, fixed random layer of ReLUs (McDonnell et al., 2023).

    Attributes:
        ridge: The penalty that the latest task chose.
    """

    projection: Tensor
    weights: Tensor

    def __init__(self, projections: int = 10_000) -> None:
        super().__init__("projection", "weights")
        self.projections = projections

    def fit(self, features: Tensor, classes: Tensor) -> None:
        if not len(self.projection):
            self.projection = torch.randn(features.shape[1], self.projections).to(features.device)
            self.gram = torch.zeros(self.projections, self.projections, dtype=torch.float64, device="cpu")
            self.sums = self.gram.new_zeros(0)
        # On the host, since not every device has double precision.
        hidden, classes = (features @ self.projection).relu().cpu().double(), classes.cpu()
        self.sums = _with_rows_for(classes, self.sums, hidden.shape[1:])
        targets = one_hot(classes, len(self.sums)).double()
        self.gram.addmm_(hidden.T, hidden)
        self.sums += targets.T @ hidden
        self.ridge = best_ridge(hidden, targets)
        penalised = self.gram.clone()
        penalised.diagonal().add_(self.ridge)
        self.weights = torch.cholesky_solve(self.sums.T, torch.linalg.cholesky(penalised)).to(features)

    def forward(self, features: Tensor) -> Tensor:
        return (features @ self.projection).relu() @ self.weights


def best_ridge(hidden: Tensor, targets: Tensor) -> float:
    """The power of ten whose fit to a random four fifths of the examples errs least on the rest."""
    order = torch.randperm(len(hidden))
    held, kept = order[: len(order) // 5], order[len(order) // 5 :]
    x, y = hidden[kept], targets[kept]
    # One decomposition, of the smaller of the two Gram matrices, serves every ridge.
    if len(x) < x.shape[1]:
        spectrum, basis = torch.linalg.eigh(x @ x.T)
        left, right = hidden[held] @ x.T @ basis, basis.T @ y
    else:
        spectrum, basis = torch.linalg.eigh(x.T @ x)
        left, right = hidden[held] @ basis, basis.T @ (x.T @ y)
    # The authors solve in single precision, where a smaller ridge is lost to rounding and so never wins.
    least = torch.finfo(torch.float32).eps * float(spectrum[-1])
    ridges = [10.0**power for power in range(-8, 9) if 10.0**power > least] or [least]
    return min(ridges, key=lambda ridge: float((left / (spectrum + ridge) @ right).dist(targets[held])))


def _with_rows_for(classes: Tensor, table: Tensor, row_shape: tuple[int, ...]) -> Tensor:
    """`table`, with rows of zeros for the classes that are new."""
    missing = max(0, int(classes.max()) + 1 - len(table))
    return pad(table.view(len(table), *row_shape), [0, 0] * len(row_shape) + [0, missing])
