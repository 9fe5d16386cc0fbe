"""PackNet, from "Adding Multiple Tasks to a Single Network by Iterative Pruning" (Mallya et al., 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adahat_avalanche._internal.methods.weight_masks import WeightMasks, entries, threshold
from adahat_avalanche._internal.structure.plan import Layer, Plan
from adahat_avalanche._internal.tasks.method import Progress, Tensors
from adahat_avalanche._internal.tasks.training import TaskInTraining
from adahat_avalanche._internal.validation import number

_PRUNED_AT = 2 / 3  # The paper retrains for half as long as it trains.


@dataclass
class IterativePruning(WeightMasks):
    """A task trains the free weights, keeps the largest and retrains those. It reads all earlier ones too.

    Its scores are its own copy of the weights, of which the free ones are written back as it finishes.

    Args:
        keep: The share of each layer's free weights that a task keeps.
    """

    keep: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.keep = number(above=0, below=1).check("keep", self.keep)

    def begin(self, task: TaskInTraining) -> Tensors:
        state, used = dict(super().begin(task)), task.usage.masks(task.plan)
        for name, scores in entries(state, "scores").items():
            state[f"free.{name}"] = ~used[name].expand_as(scores)
            state[f"kept.{name}"] = torch.ones_like(scores, dtype=torch.bool)
        return state | {"pruned": torch.tensor(False)}

    def first_scores(self, task: TaskInTraining, layer: Layer) -> Tensor:
        weight = task.shared[layer.weight]
        return torch.zeros_like(weight) if task.others else weight.detach().clone()

    def flags(self, name: str, state: Tensors) -> Tensor:
        return state[f"kept.{name}"]

    def masked(self, name: str, weight: Tensor, state: Tensors, progress: Progress) -> Tensor:
        return weight * self.flags(name, state)

    def weights(self, plan: Plan, shared: Tensors, state: Tensors, progress: Progress | None) -> Tensors:
        return super().weights(plan, {**shared, **_trained(shared, state)}, state, progress)

    def before_step(self, state: Tensors, progress: Progress) -> None:
        is_due = progress.done >= min(_PRUNED_AT, 1 - 1 / progress.steps)
        if is_due and "pruned" in state and not state["pruned"]:
            state["pruned"].fill_(True)
            for name, free in entries(state, "free").items():
                if free.any():
                    sizes = state[f"scores.{name}"].abs()
                    state[f"kept.{name}"].copy_(~free | (sizes > threshold(sizes[free], self.keep)))

    @torch.no_grad()
    def finish(self, task: TaskInTraining) -> Tensors:
        for name, weight in _trained(task.shared, task.state).items():
            task.shared[name].copy_(weight)
        return super().finish(task)


def _trained(shared: Tensors, state: Tensors) -> dict[str, Tensor]:
    free = entries(state, "free").items()
    return {name: torch.where(flags, state[f"scores.{name}"], shared[name].detach()) for name, flags in free}
