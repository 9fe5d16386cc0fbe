"""A copy of what finished tasks depend on, from which a stray write can be undone."""

import torch
from torch import Tensor, nn

from adahat_avalanche.equations import importance
from adahat_avalanche.gating.backbone import Backbone
from adahat_avalanche.gating.refusals import same_values


class Settled:
    def __init__(self, backbone: Backbone, tasks: list[int]) -> None:
        self._backbone = backbone
        shared = backbone.tensors.keys() - backbone.plan.per_task
        self.tensors = {name: backbone.tensors[name].detach().clone() for name in sorted(shared)}
        self._heads = {task: [p.detach().clone() for p in self._head(task)] for task in tasks}

    @torch.no_grad()
    def restore(self, rows: Tensor, units: Tensor, except_head: int | None) -> None:
        """Put back the heads, and the weights that these counts of tasks put in use."""
        for name, count in self._backbone.plan.per_weight(rows, units, importance):
            weight = self._backbone.tensors[name]
            torch.where(count > 0, self.tensors[name], weight, out=weight)
        for task in self._heads.keys() - {except_head}:
            for parameter, settled in zip(self._head(task), self._heads[task], strict=True):
                parameter.copy_(settled)

    def edited_constants(self) -> list[str]:
        """The shared buffers that have changed."""
        now = self._backbone.tensors
        buffers = [name for name in self.tensors if not isinstance(now[name], nn.Parameter)]
        return [name for name in buffers if not same_values(now[name], self.tensors[name])]

    def restore_constants(self) -> None:
        self._backbone.tensors.swap({name: self.tensors[name].clone() for name in self.edited_constants()})

    def _head(self, task: int) -> list[nn.Parameter]:
        return list(self._backbone.heads.classifiers[str(task)].parameters())
