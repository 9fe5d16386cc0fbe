"""The rivals that leave a pretrained backbone as it is, and fit a classifier to its features in one pass."""

import warnings
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn

from adahat_avalanche._internal.experiments.baselines.feature_classifiers import (
    FeatureClassifier,
    FeCAM,
    NearestMean,
    RanPAC,
    StreamingDiscriminant,
)
from adahat_avalanche._internal.experiments.baselines.frozen_backbone import FrozenModel, encoded
from adahat_avalanche._internal.experiments.baselines.lora import Adapters, AdapterTraining
from adahat_avalanche._internal.experiments.baselines.taper import Taper
from adahat_avalanche._internal.plugins.fast_data import FastDataPlugin
from adahat_avalanche._internal.precision import MixedPrecision
from adahat_avalanche._internal.validation import number, whole_number


def ncm(*, cosine: bool = True, **kwargs: Any) -> FrozenFeatures:
    return FrozenFeatures(classifier=NearestMean(cosine), **kwargs)


def slda(*, shrinkage: float = 1e-4, **kwargs: Any) -> FrozenFeatures:
    shrinkage = number(above=0, at_most=1).check("shrinkage", shrinkage)
    return FrozenFeatures(classifier=StreamingDiscriminant(shrinkage), **kwargs)


def fecam(
    *, gamma1: float = 1.0, gamma2: float = 1.0, tukey_power: float = 0.5, **kwargs: Any
) -> FrozenFeatures:
    """`gamma1` and `gamma2` shrink a class's covariance, on its diagonal and off it."""
    classifier = FeCAM(
        number(above=0).check("gamma1", gamma1),
        number(at_least=0).check("gamma2", gamma2),
        number(above=0, at_most=1).check("tukey_power", tukey_power),
    )
    return FrozenFeatures(classifier=classifier, **kwargs)


def ranpac(*, projections: int = 10_000, first_task_rank: int | None = None, **kwargs: Any) -> FrozenFeatures:
    """With `first_task_rank`, a low-rank adapter first tunes the backbone on the first task."""
    projections = whole_number(at_most=30_000).check("projections", projections)
    rank = whole_number().or_none().check("first_task_rank", first_task_rank)
    plugins = [FirstTaskAdaptation(rank, kwargs["train_epochs"])] if rank else []
    return FrozenFeatures(classifier=RanPAC(projections), plugins=plugins, **kwargs)


class FrozenFeatures(MixedPrecision):
    model: FrozenModel
    probed_head = "scores"  # It has no weight matrix by which a linear probe could find it.

    def __init__(self, *, classifier: FeatureClassifier, model: nn.Module, **kwargs: Any) -> None:
        frozen = FrozenModel(model, classifier).to(kwargs["device"])
        kwargs["train_epochs"] = 1
        super().__init__(model=frozen, **kwargs)
        self._tested: dict[int, tuple[Any, list[Tensor]]] = {}

    def make_optimizer(self, **kwargs: Any) -> None:
        """Nothing is trained by its gradient."""

    def training_epoch(self, **kwargs: Any) -> None:
        """One step, which takes the whole task."""
        self.mbatch = encoded(self)
        self.dataloader = [self.mbatch]
        self._before_training_iteration(**kwargs)
        self.model.scores.fit(*self.mbatch)
        self._after_training_iteration(**kwargs)

    def eval_epoch(self, **kwargs: Any) -> None:
        """A test set's features are kept, since it is tested again after every later task."""
        dataset = self.experience.dataset
        if id(dataset) not in self._tested:
            self._tested[id(dataset)] = dataset, encoded(self)  # While it is held, no other has its id.
        columns = (column.split(self.eval_mb_size) for column in self._tested[id(dataset)][1])
        self.dataloader = [list(batch) for batch in zip(*columns, strict=True)]
        backbone, self.model.backbone = self.model.backbone, nn.Identity()
        try:
            super().eval_epoch(**kwargs)
        finally:
            self.model.backbone = backbone


class FirstTaskAdaptation(SupervisedPlugin):
    """Trains an adapter on the first task, and folds it into the backbone."""

    def __init__(self, rank: int, epochs: int) -> None:
        super().__init__()
        self.rank, self.epochs = rank, epochs

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if strategy.clock.train_exp_counter:
            return
        backbone = strategy.model.backbone
        adapted = Adapters(backbone, self.rank)
        with warnings.catch_warnings(action="ignore"):  # That it has no loggers.
            evaluator = EvaluationPlugin(loggers=[])
        AdapterTraining(
            model=adapted,
            optimizer=strategy.optimizer,
            criterion=nn.CrossEntropyLoss(),
            train_mb_size=strategy.train_mb_size,
            train_epochs=self.epochs,
            device=strategy.device,
            precision=strategy.precision,
            plugins=[FastDataPlugin(), Taper()],
            evaluator=evaluator,
        ).train(strategy.experience)
        backbone.load_state_dict(adapted.adapters[0].weights(backbone), strict=False)
