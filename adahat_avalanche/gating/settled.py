"""A copy of what finished tasks depend on, from which a stray write can be undone."""

import torch
from torch import Tensor, nn

from adahat_avalanche.equations import importance
from adahat_avalanche.gating.backbone import Backbone
from adahat_avalanche.gating.refusals import same_values


class Settled:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        shared = backbone.tensors.keys() - backbone.plan.per_task
        self.tensors = {name: backbone.tensors[name].detach().clone() for name in sorted(shared)}
        # All heads' weights are joined, and so are their biases, to be compared in one operation.
        self._head_tensors = backbone.heads.weights_and_biases()
        self._heads = [torch.cat(tensors).detach() for tensors in self._head_tensors]

    @torch.no_grad()
    def restore(self, rows: Tensor, units: Tensor) -> None:
        """Put back the weights that these counts of tasks put in use."""
        for name, count in self._backbone.plan.per_weight(rows, units, importance):
            weight = self._backbone.tensors[name]
            torch.where(count > 0, self.tensors[name], weight, out=weight)

    @torch.no_grad()
    def restore_heads(self, but: list[Tensor]) -> None:
        spared = set(but)
        for tensors, settled in zip(self._head_tensors, self._heads, strict=True):
            if not torch.equal(torch.cat(tensors), settled):
                for tensor, values in zip(tensors, settled.split(list(map(len, tensors))), strict=True):
                    if tensor not in spared:
                        tensor.copy_(values)

    @torch.no_grad()
    def restore_all(self) -> None:
        self._backbone.tensors.swap({name: self.tensors[name].clone() for name in self.edited_constants()})
        for name, settled in self.tensors.items():
            if isinstance(weight := self._backbone.tensors[name], nn.Parameter):
                weight.copy_(settled)
        self.restore_heads(but=[])

    def edited_constants(self) -> list[str]:
        """The shared buffers that have changed."""
        now = self._backbone.tensors
        buffers = [name for name in self.tensors if not isinstance(now[name], nn.Parameter)]
        return [name for name in buffers if not same_values(now[name], self.tensors[name])]
