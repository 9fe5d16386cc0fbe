"""The plugins that compare the model with a copy from the end of the last task: LwF, LFL and the like."""

from copy import deepcopy
from typing import Any

import torch
from avalanche.training.plugins import FeatureDistillationPlugin, LFLPlugin, LwFPlugin
from torch import Tensor, nn

from adahat_avalanche._internal.adapters.adapter import Adapter
from adahat_avalanche._internal.adapters.plain_data import from_plain, to_plain
from adahat_avalanche._internal.adapters.stand_ins import StandIn
from adahat_avalanche._internal.model import GatedModel
from adahat_avalanche._internal.structure.calls import Call


class _Distillation(Adapter):
    """A subclass says where the plugin holds that copy, the teacher."""

    guards = True
    teacher: GatedModel | None

    def state(self, examples: bool) -> Any:
        return {"teacher": None if self.teacher is None else self.teacher.state_dict()}

    def restore(self, state: Any, device: torch.device) -> None:
        teacher = None if state["teacher"] is None else self._copy_of_model()
        if teacher is not None:
            teacher.load_state_dict(state["teacher"])
        self.teacher = teacher

    def forget(self, task: int) -> None:
        if self.teacher is not None:  # Between tasks the two differ in nothing else.
            self.teacher = self._copy_of_model() if self.model.tasks else None

    def _copy_of_model(self) -> GatedModel:
        # A network may hold its latest activations, which cannot be copied while they are part of a graph.
        attributes = (value for module in self.model.modules() for value in vars(module).values())
        return deepcopy(self.model, {id(t): None for t in attributes if isinstance(t, Tensor) and t.grad_fn})


class LwF(_Distillation, of=[LwFPlugin]):
    @property
    def teacher(self) -> GatedModel | None:
        return self.plugin.lwf.prev_model

    @teacher.setter
    def teacher(self, model: GatedModel | None) -> None:
        self.plugin.lwf.prev_model = model

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.plugin.after_training_exp(strategy, **kwargs)
        # A set's order depends on how it grew, and the loss is summed in that order.
        classes = self.plugin.lwf.prev_classes_by_task
        classes.update(from_plain(to_plain(classes)))

    def state(self, examples: bool) -> Any:
        lwf = self.plugin.lwf
        return super().state(examples) | {
            "count": lwf.expcount,
            "classes": to_plain(lwf.prev_classes_by_task),
        }

    def restore(self, state: Any, device: torch.device) -> None:
        super().restore(state, device)
        lwf = self.plugin.lwf
        lwf.expcount, lwf.prev_classes_by_task = state["count"], from_plain(state["classes"])

    def forget(self, task: int) -> None:
        super().forget(task)
        self.plugin.lwf.prev_classes_by_task.pop(task, None)


class _TaskFeatures(nn.Module):
    """The features of a batch under each of these tasks, one task's rows below another's."""

    def __init__(self, model: GatedModel, tasks: list[int]) -> None:
        super().__init__()
        vars(self).update(gated=model, tasks=tasks)  # Not as a child, which a plugin would put in eval mode.

    gated: GatedModel
    tasks: list[int]

    def get_features(self, x: Any) -> Tensor:
        return torch.cat([self.gated.dispatcher.prepared(task).module.get_features(x) for task in self.tasks])

    def forward(self, x: Any) -> None:
        networks = {task: self.gated.dispatcher.prepared(task).module for task in self.tasks}
        for task, network in networks.items():
            Call((x,)).run(network, task)
        self.features = torch.cat([network.features for network in networks.values()])


class _OfFeatures(_Distillation):
    """Each earlier task's features are compared with its own old ones: a new task has other units."""

    replaces = ("after_training_exp",)

    @property
    def teacher(self) -> GatedModel | None:
        return None if self.plugin.prev_model is None else self.plugin.prev_model.gated

    @teacher.setter
    def teacher(self, model: GatedModel | None) -> None:
        if model is None:
            self.plugin.prev_model = None
        else:
            tasks = sorted(model.known_train_tasks_labels)
            self.plugin.prev_model = _TaskFeatures(model.requires_grad_(False), tasks)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if self.model.active_task is None:
            self.teacher = self._copy_of_model()

    def _student(self) -> _TaskFeatures:
        return _TaskFeatures(self.model, self.plugin.prev_model.tasks)


class LFL(_OfFeatures, of=[LFLPlugin]):
    def __init__(self, plugin: Any, model: GatedModel) -> None:
        super().__init__(plugin, model)
        if not hasattr(model.net, "get_features"):
            raise ValueError(
                f"{self.name} compares features, and {type(model.net).__name__} has no `get_features(x)`. "
                "Give the network that method, or use LwFPlugin, which compares outputs."
            )

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        if self.teacher is not None:
            self.plugin.before_backward(StandIn(strategy, model=self._student()), **kwargs)


class FeatureDistillation(_OfFeatures, of=[FeatureDistillationPlugin]):
    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if "features" in vars(self.model.net):  # The plugin drops them too, so that the model can be copied.
            vars(self.model.net)["features"] = None
        super().after_training_exp(strategy, **kwargs)

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        if self.teacher is not None:
            student = self._student()
            student(strategy.mb_x)
            self.plugin.before_backward(StandIn(strategy, model=student, mb_task_id=None), **kwargs)
