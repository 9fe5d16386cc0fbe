"""The state in which a task began, to which the model returns if its training fails."""

from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from torch import nn

from adahat_avalanche.gating.settled import Settled

if TYPE_CHECKING:
    from adahat_avalanche.gating.task_store import TaskStore

_REPLACED = ("active_task", "ration", "origin", "pretrained_weights")  # Training never edits them in place.


class StartingPoint:
    """Holds only what this task's training can change. A `state_dict` would list every other task too."""

    def __init__(self, model: "TaskStore", task: int, settled: Settled) -> None:
        self._task, self._settled = task, settled
        self._attributes = {name: getattr(model, name) for name in _REPLACED}
        self._attributes["tuning"] = deepcopy(model.tuning)
        self._embedding = model.embedding.detach().clone()
        self._own = {name: tensor.detach().clone() for name, tensor in model.backbone.own_tensors().items()}
        self._head = deepcopy(model.backbone.heads.state_of(task))
        self._profile = getattr(model.profiles, str(task), None)
        modules = model.backbone.tensors.modules
        with_extras = (m for m in modules if type(m).get_extra_state is not nn.Module.get_extra_state)
        self._extras = {module: deepcopy(module.get_extra_state()) for module in with_extras}

    @torch.no_grad()
    def restore(self, model: "TaskStore") -> None:
        self._settled.restore_all()
        for name, value in self._attributes.items():
            setattr(model, name, value)
        model.embedding.copy_(self._embedding)
        model.backbone.load_own(self._own)
        model.backbone.heads.put_back(self._task, self._head)
        if self._profile is not None:
            model.profiles[str(self._task)] = self._profile
        elif str(self._task) in model.profiles:
            del model.profiles[str(self._task)]
        for module, state in self._extras.items():
            module.set_extra_state(state)
