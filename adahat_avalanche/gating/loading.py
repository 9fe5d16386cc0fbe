"""A gated model's `state_dict`, from which a fresh model takes its shape as well as its values."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from adahat_avalanche.gating.layout import Layout
from adahat_avalanche.gating.pretrained import pretrained_norms
from adahat_avalanche.gating.profile import Profile
from adahat_avalanche.gating.task_state import Copies, TaskState
from adahat_avalanche.gating.task_store import TaskStore
from adahat_avalanche.gating.tuning import tuning_size
from adahat_avalanche.randomness import preserved_randomness


class LoadableStore(TaskStore):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.register_load_state_dict_post_hook(_settle_again)

    def get_extra_state(self) -> Tensor:
        plan = self.plan if self.has_gates else None
        widths = self.backbone.heads.widths() if self.has_gates else {}
        return Layout(self.pretrained, plan, widths, self.tasks, self.active_task).to_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing is left to do: `_load_from_state_dict` has taken the shape, before any tensor loads."""

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}_extra_state" in state_dict:
            layout = Layout.from_tensor(state_dict[f"{prefix}_extra_state"])
            layout.require_fit(self.net, self.plan if self.has_gates else None, state_dict, f"{prefix}net.")
            with preserved_randomness():
                own = {k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)}
                self._take_shape(layout, own)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _take_shape(self, layout: Layout, stored: Mapping[str, Tensor]) -> None:
        self.pretrained = layout.pretrained
        if layout.plan is None:
            return
        if not self.has_gates:
            self._adopt(layout.plan)
        self.backbone.pretrained_norms = pretrained_norms(self.net, self.pretrained)
        own = self.backbone.own_tensors()
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)  # By the module that holds them.
        for key, tensor in stored.items():
            module, _, name = key.rpartition(".")
            parts[module][name] = tensor
        self.origin = Copies(own if parts["origin"] else {})
        kept = map(Copies.name_of, parts["pretrained_weights"])
        self.pretrained_weights = Copies({name: self.backbone.tensors[name] for name in kept})
        rows = self.embedding.new_zeros(sum(self.plan.row_counts), dtype=torch.bool)
        tuning = self.embedding.new_zeros(tuning_size(self.plan))
        self.finished.clear()
        self.profiles.clear()
        for task in map(str, layout.tasks):
            part = parts[f"finished.{task}"]
            state = TaskState(self.embedding, rows.clone(), tuning if "tuning" in part else None, own)
            state.no_input = part["no_input"].to(self.embedding.device) if "no_input" in part else None
            self.finished[task] = state
        for module, part in parts.items():
            if module.startswith("profiles."):
                self.profiles[module.removeprefix("profiles.")] = Profile(part).to(self.embedding.device)
        if ("tuning" in stored) != (self.tuning is not None):  # An optimizer may hold the one that is here.
            self._hold_ration(self.embedding.bool() if "tuning" in stored else None)
        self.backbone.heads.resize(layout.head_widths)
        if self.active_task != layout.active_task:
            self._start = None
        self.active_task, self.narrowed = layout.active_task, {}  # The ration may be another.
        self.update_heads()


def _settle_again(model: TaskStore, incompatible_keys: Any) -> None:
    if model.settled is not None:
        model.settle()
