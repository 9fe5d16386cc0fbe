"""A low-rank adapter (Hu et al., 2022) and a head for each task, on a frozen backbone."""

import math
from typing import Any

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor, nn
from torch.func import functional_call

from adahat_avalanche._internal.experiments.baselines.feature_classifiers import StreamingDiscriminant
from adahat_avalanche._internal.experiments.baselines.frozen_backbone import (
    MASKED,
    FrozenBackbone,
    TaskClasses,
    encoded,
)
from adahat_avalanche._internal.experiments.baselines.taper import Taper
from adahat_avalanche._internal.precision import MixedPrecision
from adahat_avalanche._internal.validation import number, whole_number


def lora(
    *, model: nn.Module, rank: int = 8, shrinkage: float = 1e-4, taper: bool = True, **kwargs: Any
) -> AdapterPerTask:
    """Without task labels, `slda` on the frozen features chooses the adapter. `shrinkage` is its setting."""
    rank = whole_number().check("rank", rank)
    shrinkage = number(above=0, at_most=1).check("shrinkage", shrinkage)
    adapted = RoutedAdapters(FrozenBackbone(model), rank, shrinkage).to(kwargs["device"])
    return AdapterPerTask(model=adapted, plugins=[Taper()] * taper, **kwargs)


class Adapter(nn.Module):
    """Adds a product of two thin matrices to each linear layer's and convolution's weight."""

    classes: Tensor

    def __init__(self, backbone: nn.Module, rank: int, width: int, classes: list[int]) -> None:
        super().__init__()
        weights = {
            f"{name}.weight": layer.weight.flatten(1)
            for name, layer in backbone.named_modules()
            if isinstance(getattr(layer, "weight", None), nn.Parameter)
            and layer.weight.ndim > 1
            and not isinstance(layer, nn.Embedding)
        }
        self.names = list(weights)
        self.ups = nn.ParameterList(torch.zeros(len(weight), rank) for weight in weights.values())
        self.downs = nn.ParameterList(torch.empty(rank, weight.shape[1]) for weight in weights.values())
        for down in self.downs:
            nn.init.kaiming_uniform_(down, a=math.sqrt(5))  # As a linear layer's weight is.
        self.head = nn.Linear(width, len(classes))
        self.register_buffer("classes", torch.tensor(classes))

    def weights(self, backbone: nn.Module) -> dict[str, Tensor]:
        frozen = dict(backbone.named_parameters(remove_duplicate=False))
        return {
            name: frozen[name] + (up @ down).view(frozen[name].shape)
            for name, up, down in zip(self.names, self.ups, self.downs, strict=True)
        }

    def forward(self, backbone: nn.Module, x: Tensor, n_classes: int) -> Tensor:
        own = self.head(functional_call(backbone, self.weights(backbone), x, tie_weights=False)).float()
        return own.new_full((len(x), n_classes), MASKED).index_copy(1, self.classes, own)


class Adapters(MultiTaskModule):
    """Runs the newest adapter."""

    def __init__(self, backbone: FrozenBackbone, rank: int) -> None:
        super().__init__()
        self.backbone, self.rank = backbone, rank
        self.adapters: Any = nn.ModuleList()

    def add_adapter(self, experience: Any, device: torch.device) -> None:
        width = self.backbone(experience.dataset.eval()[0][0][None].to(device)).shape[1]
        classes = sorted(map(int, experience.classes_in_this_experience))
        self.adapters.append(Adapter(self.backbone, self.rank, width, classes).to(device))

    def forward(self, x: Tensor, task_labels: Tensor | int) -> Tensor:
        return self.adapters[-1](self.backbone, x, self.max_class_label)


class RoutedAdapters(Adapters):
    """Tests an example with its task label's adapter. Among several, the frozen features choose."""

    def __init__(self, backbone: FrozenBackbone, rank: int, shrinkage: float) -> None:
        super().__init__(backbone, rank)
        self.router = TaskClasses(StreamingDiscriminant(shrinkage))
        self.task_labels: list[int] = []

    def learn_route(self, features: Tensor, classes: Tensor, tasks: Tensor) -> None:
        self.router.fit(features, classes, torch.full_like(tasks, len(self.task_labels)))
        self.task_labels.append(int(tasks[0]))

    def forward(self, x: Tensor, task_labels: Tensor | int) -> Tensor:
        if self.training or not self.task_labels:
            return super().forward(x, task_labels)
        chosen = self._route(x, torch.as_tensor(task_labels, device=x.device).expand(len(x)))
        logits = torch.empty(len(x), self.max_class_label, device=x.device)
        for place in chosen.unique().tolist():
            logits[chosen == place] = self.adapters[place](self.backbone, x[chosen == place], logits.shape[1])
        return logits

    def _route(self, x: Tensor, task_labels: Tensor) -> Tensor:
        owners = self.router.pairs[:, 0]
        allowed = owners.new_tensor(self.task_labels)[owners] == task_labels[:, None]
        if len(set(self.task_labels)) == len(self.task_labels):
            return owners[allowed.byte().argmax(1)]
        return owners[self.router(self.backbone(x)).where(allowed, MASKED).argmax(1)]


class AdapterTraining(MixedPrecision):
    """Trains a new adapter on each experience, and nothing else."""

    model: Adapters

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        self.model_adaptation()
        self.model.add_adapter(self.experience, self.device)
        self.optimizer.param_groups[0]["params"] = list(self.model.adapters[-1].parameters())


class AdapterPerTask(AdapterTraining):
    model: RoutedAdapters

    def _after_training_exp(self, **kwargs: Any) -> None:
        self.model.learn_route(*encoded(self))
        super()._after_training_exp(**kwargs)
