"""HAT's gates (Serrà et al., 2018): each task learns which units it uses."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from adahat_avalanche._internal import equations
from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.plan import Plan
from adahat_avalanche._internal.tasks.method import Method, Progress, Tensors
from adahat_avalanche._internal.tasks.training import TaskInTraining
from adahat_avalanche._internal.validation import number

OPEN_EMBEDDING = 1.0
"""Where a gate starts that is meant to stay open. Nearer to 0, it would flip by chance."""

_LEAST_PRETRAINED_SCALE = 6.0  # Annealing from 0 would halve every pretrained unit as each epoch starts.


@dataclass
class HardAttention(Method):
    """A gate on each unit (Eq. 1), which is soft in training and binary afterwards.

    A task's state is `embedding`, of shape (plan.n_units,), and once it is finished, its live `rows`.
    If a part of the network is `pretrained`, that flags its units.

    Args:
        s_max: The scale that the gates reach at the end of each epoch.
    """

    s_max: float = 400.0
    undecayed = ("embedding",)  # Decay would pull it to 0, where gates are not binary.
    fine_tunes = True

    def __post_init__(self) -> None:
        self.s_max = number(at_least=1).check("s_max", self.s_max)

    def begin(self, task: TaskInTraining) -> Tensors:
        embedding = task.network.new_zeros(task.plan.n_units).normal_()
        for gate in task.plan.by_gate(embedding).values():
            gate.mul_(gate.max().sign())  # A narrow gate may be drawn all shut, and nothing would pass.
        embedding.masked_fill_(task.pretrained.units, OPEN_EMBEDDING)
        return {"embedding": nn.Parameter(embedding), **self._pretrained_units(task)}

    def resume(self, state: Tensors) -> Tensors:
        return {name: tensor for name, tensor in state.items() if name != "rows"}

    def finish(self, task: TaskInTraining) -> Tensors:
        learned = {name: tensor for name, tensor in task.state.items() if isinstance(tensor, nn.Parameter)}
        rows = task.live_rows(equations.binary_attention(learned["embedding"]))
        return {**learned, **self._pretrained_units(task), "rows": rows}

    def gates(self, plan: Plan, state: Tensors, progress: Progress | None) -> Tensor | None:
        if progress is None:
            return None  # The task's claims close its units.
        return equations.attention(state["embedding"], self._scale(state, progress))

    def claims(self, plan: Plan, state: Tensors) -> Claims:
        rows = state["rows"] if "rows" in state else Claims.everything(plan).rows
        return Claims(rows, equations.binary_attention(state["embedding"]))

    def penalty(self, task: TaskInTraining, gates: Tensor | None) -> Tensor | None:
        assert gates is not None
        return equations.network_sparsity(gates, task.usage.free_unit_shares)

    def before_step(self, state: Tensors, progress: Progress) -> None:
        embedding = state["embedding"]
        if embedding.grad is not None:
            scale = self._scale(state, progress)
            embedding.grad *= equations.gradient_compensation(embedding, scale, self.s_max)

    def after_step(self, state: Tensors) -> None:
        state["embedding"].clamp_(-equations.EMBEDDING_LIMIT, equations.EMBEDDING_LIMIT)

    def sizes(self, task: TaskInTraining) -> Tensors:
        units = task.pretrained.units
        return {"embedding": torch.where(units, OPEN_EMBEDDING, math.inf)} if units.any() else {}

    def _scale(self, state: Tensors, progress: Progress) -> float | Tensor:
        scale = equations.annealed_scale(progress.batch, progress.batches, self.s_max)
        if "pretrained" not in state or scale >= _LEAST_PRETRAINED_SCALE:
            return scale
        return torch.where(state["pretrained"], _LEAST_PRETRAINED_SCALE, scale).to(state["embedding"])

    @staticmethod
    def _pretrained_units(task: TaskInTraining) -> Tensors:
        return {"pretrained": task.pretrained.units.clone()} if task.pretrained.units.any() else {}
