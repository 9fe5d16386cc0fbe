"""SupSup (Wortsman et al., 2020), which on pretrained layers is Piggyback (Mallya et al., 2018)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from adahat_avalanche._internal.methods.weight_masks import WeightMasks, is_pretrained, make_signed_constant
from adahat_avalanche._internal.methods.winning_subnetworks import TopScores
from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.plan import Layer, Plan
from adahat_avalanche._internal.tasks.method import Progress, Tensors
from adahat_avalanche._internal.tasks.training import TaskInTraining

_PIGGYBACK_START, _PIGGYBACK_CUT = 0.01, 0.005


@dataclass
class SupermasksInSuperposition(TopScores):
    """The weights never change, and each task's scores start afresh.

    A pretrained layer has a fixed `cut.<weight>` in place of the density, and starts with all its weights.
    """

    def begin(self, task: TaskInTraining) -> Tensors:
        make_signed_constant(task, lambda shape: self.density, math.sqrt(2))
        pretrained = (layer.weight for layer in task.plan.layers if is_pretrained(task, layer))
        cuts = {f"cut.{name}": task.network.new_zeros() + _PIGGYBACK_CUT for name in pretrained}
        return {**super().begin(task), **cuts}

    def first_scores(self, task: TaskInTraining, layer: Layer) -> Tensor:
        if is_pretrained(task, layer):
            return torch.full_like(task.shared[layer.weight], _PIGGYBACK_START)
        return super().first_scores(task, layer)

    def flags(self, name: str, state: Tensors) -> Tensor:
        cut = state.get(f"cut.{name}")
        return super().flags(name, state) if cut is None else state[f"scores.{name}"] > cut

    def masked(self, name: str, weight: Tensor, state: Tensors, progress: Progress) -> Tensor:
        if f"cut.{name}" in state:
            return WeightMasks.masked(self, name, weight.detach(), state, progress)
        return super().masked(name, weight.detach(), state, progress)

    def claims(self, plan: Plan, state: Tensors) -> Claims:
        return Claims.everything(plan)
