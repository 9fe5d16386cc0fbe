"""WSN, from "Forget-free Continual Learning with Winning Subnetworks" (Kang et al., 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adahat_avalanche._internal.methods.weight_masks import (
    StraightThrough,
    WeightMasks,
    is_pretrained,
    sample_of,
    threshold,
)
from adahat_avalanche._internal.structure.initialisation import fan_in
from adahat_avalanche._internal.structure.plan import Layer
from adahat_avalanche._internal.tasks.method import Progress, Tensors
from adahat_avalanche._internal.tasks.training import TaskInTraining
from adahat_avalanche._internal.validation import number


@dataclass
class TopScores(WeightMasks):
    """A task uses the share `density` of each layer whose scores are largest in size."""

    density: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.density = number(above=0, below=1).check("density", self.density)

    def first_scores(self, task: TaskInTraining, layer: Layer) -> Tensor:
        bound = fan_in(layer) ** -0.5
        return torch.empty_like(task.shared[layer.weight]).uniform_(-bound, bound)

    def flags(self, name: str, state: Tensors) -> Tensor:
        return self._largest(state[f"scores.{name}"].abs())

    def masked(self, name: str, weight: Tensor, state: Tensors, progress: Progress) -> Tensor:
        sizes = state[f"scores.{name}"].abs()
        return StraightThrough.apply(weight, sizes, self._largest(sizes))

    def _largest(self, sizes: Tensor) -> Tensor:
        return sizes > threshold(sample_of(sizes), self.density)


@dataclass
class WinningSubnetworks(TopScores):
    """The chosen weights train too, unless an earlier task chose them. All tasks train one set of scores.

    Args:
        score_size: Each task rescales the scores to this root mean square, which changes no choice. The paper
            lets them grow, and its tasks are long enough to move them all the same.
    """

    score_size: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.score_size = number(above=0).check("score_size", self.score_size)

    def first_scores(self, task: TaskInTraining, layer: Layer) -> Tensor:
        scores = task.state.get(f"scores.{layer.weight}")
        if scores is None or not scores.any():  # `forget` wipes them.
            kept = is_pretrained(task, layer)  # A random choice would wreck it.
            scores = task.shared[layer.weight] if kept else super().first_scores(task, layer)
        return scores.detach() * self.score_size / scores.square().mean().sqrt().clamp(min=1e-12)

    def carried_over(self, state: Tensors) -> Tensors:
        return state
