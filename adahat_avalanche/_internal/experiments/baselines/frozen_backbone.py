"""A network's features without its head, and a model that classifies them with a `FeatureClassifier`."""

from typing import Any

import torch
from avalanche.models import MultiHeadClassifier, MultiTaskModule, avalanche_forward
from torch import Tensor, nn

from adahat_avalanche._internal.data import batches
from adahat_avalanche._internal.experiments.baselines.feature_classifiers import FeatureClassifier
from adahat_avalanche._internal.experiments.networks import last_linear

MASKED = -1e30  # Below any score: a squared distance can pass the -1000 that Avalanche masks with.


class FrozenBackbone(nn.Module):
    """Returns what the network's head would read. It stays in evaluation mode, so no statistic moves."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        heads = [name for name, part in network.named_modules() if isinstance(part, MultiHeadClassifier)]
        network.set_submodule(heads[-1] if heads else last_linear(network)[0], _NoHead())
        self.network = network.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> FrozenBackbone:
        return super().train(False)

    def forward(self, x: Tensor) -> Tensor:
        return avalanche_forward(self.network, x, 0).float()


class _NoHead(nn.Module):
    def forward(self, features: Tensor, *task_labels: Any) -> Tensor:
        return features


@torch.no_grad()
def encoded(strategy: Any) -> list[Tensor]:
    """The features, classes and task labels of the strategy's experience, without augmentation."""
    parts = []
    for batch in batches(strategy.experience.dataset.eval(), strategy.eval_mb_size):
        x, y, *_, tasks = (tensor.to(strategy.device) for tensor in batch)
        with strategy.autocast():
            parts.append((strategy.model.backbone(x), y.long(), tasks))
    features, classes, tasks = map(torch.cat, zip(*parts, strict=True))
    if not features.isfinite().all():
        raise FloatingPointError("The backbone's features are not finite. Use precision fp32, or lower lr.")
    return [features, classes, tasks]


class TaskClasses(nn.Module):
    """Lets one classifier serve all tasks, by numbering the pairs of a task and a class as they come.

    Attributes:
        pairs: The task and the class of each column of the scores.
    """

    pairs: Tensor

    def __init__(self, classifier: FeatureClassifier) -> None:
        super().__init__()
        self.classifier = classifier
        self.register_buffer("pairs", torch.empty(0, 2, dtype=torch.long))

    def fit(self, features: Tensor, classes: Tensor, tasks: Tensor) -> None:
        columns = {tuple(pair): column for column, pair in enumerate(self.pairs.tolist())}
        pairs = zip(tasks.tolist(), classes.tolist(), strict=True)
        numbered = classes.new_tensor([columns.setdefault(pair, len(columns)) for pair in pairs])
        self.pairs = self.pairs.new_tensor(list(columns))
        order = torch.randperm(len(features)).to(features.device)  # A stream, not one class after another.
        self.classifier.fit(features[order], numbered[order])

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.classifier(features)


class FrozenModel(MultiTaskModule):
    """Predicts among the classes that were learned under an example's task label."""

    def __init__(self, network: nn.Module, classifier: FeatureClassifier) -> None:
        super().__init__()
        self.backbone: Any = FrozenBackbone(network)
        self.scores = TaskClasses(classifier)

    def forward(self, x: Tensor, task_labels: Tensor | int) -> Tensor:
        features = self.backbone(x)
        logits = features.new_full((len(features), self.max_class_label), MASKED)
        if not len(self.scores.pairs):
            return logits
        tasks, classes = self.scores.pairs.T
        own = tasks == torch.as_tensor(task_labels, device=tasks.device).view(-1, 1)
        scores = self.scores(features).where(own, MASKED)
        return logits.scatter_reduce(1, classes.expand_as(scores), scores, "amax")
