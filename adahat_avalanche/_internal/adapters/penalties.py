"""The plugins that hold important weights near their old values: EWC, MAS, SI and RWalk."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from avalanche.training.plugins import EWCPlugin, MASPlugin, RWalkPlugin, SynapticIntelligencePlugin
from avalanche.training.utils import ParamData

from adahat_avalanche._internal.adapters.adapter import Adapter
from adahat_avalanche._internal.adapters.stand_ins import SharedWeights, StandIn
from adahat_avalanche._internal.model import GatedModel


class _Penalty(Adapter):
    """The penalty covers the shared weights that finished tasks claim. No other weight matters to them."""

    guards = True

    def shown(self, strategy: Any) -> dict[str, Any]:
        return {"model": SharedWeights(self.model, takes_labels=False)}

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.plugin.after_training_exp(strategy, **kwargs)
        if self.model.active_task is None:  # Or more pieces of an online task are to come.
            self._clear_unclaimed()

    def forget(self, task: int) -> None:
        self._clear_unclaimed()

    def _clear_unclaimed(self) -> None:
        store = self.model.store
        claimed, weights = store.version.usage.masks(store.network.plan), store.network.shared()
        for name, record in _records([getattr(self.plugin, attribute) for attribute in self.kept]):
            if name in claimed:
                flags = claimed[name].expand_as(weights[name]).reshape(record.shape)
                record.data = torch.where(flags.to(record.data.device), record.data, 0)


def _records(value: Any) -> Iterator[tuple[str, ParamData]]:
    """Each `ParamData` in a nest of containers, with the name of its weight."""
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(item, ParamData):
            yield str(key), item
        elif isinstance(item, Mapping | list | tuple):
            yield from _records(item)


def _clock(strategy: Any, has_measured: bool) -> StandIn:
    """A plugin that joins a trained model must take its own first experience for the first."""
    return StandIn(strategy.clock, train_exp_counter=strategy.clock.train_exp_counter * has_measured)


class EWC(_Penalty, of=[EWCPlugin]):
    kept = "saved_params", "importances", "task_of_experience"

    def __init__(self, plugin: Any, model: GatedModel) -> None:
        super().__init__(plugin, model)
        plugin.task_of_experience = {}

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        number = strategy.clock.train_exp_counter
        self.plugin.saved_params.setdefault(number - 1, {})  # Online EWC deletes it, measured or not.
        self.plugin.task_of_experience[number] = self.task
        super().after_training_exp(strategy, **kwargs)

    def forget(self, task: int) -> None:
        super().forget(task)
        for number, owner in self.plugin.task_of_experience.items():
            if owner == task and self.plugin.mode == "separate":
                self.plugin.saved_params[number], self.plugin.importances[number] = {}, {}


class MAS(_Penalty, of=[MASPlugin]):
    kept = "params", "importance"

    def shown(self, strategy: Any) -> dict[str, Any]:
        return super().shown(strategy) | {"clock": _clock(strategy, bool(self.plugin.importance))}

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        # MAS takes a loss of exactly 0, which a task with one class has, for a missing one.
        strategy.loss = strategy.loss + 1e-30
        self.plugin.before_backward(strategy, **kwargs)


class SynapticIntelligence(_Penalty, of=[SynapticIntelligencePlugin]):
    """On a CPU the plugin's records of the weights are views, in which no weight seems to move."""

    kept = "ewc_data", "syn_data"

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.plugin.before_training_exp(strategy, **kwargs)
        _detach_from_weights(self.plugin.ewc_data[0])

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.plugin.before_training_iteration(strategy, **kwargs)
        _detach_from_weights(self.plugin.syn_data["old_theta"])

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        skipped = [weight for weight in strategy.model.parameters() if weight.grad is None]
        for weight in skipped:  # A layer that the task cannot change gets no gradient.
            weight.grad = torch.zeros_like(weight)
        self.plugin.after_training_iteration(strategy, **kwargs)
        for weight in skipped:
            weight.grad = None

    def restore(self, state: Any, device: torch.device) -> None:
        super().restore(state, torch.device("cpu"))  # Where the plugin keeps its records.


def _detach_from_weights(records: dict[str, ParamData]) -> None:
    for record in records.values():
        record.data = record.data.clone()


class RWalk(_Penalty, of=[RWalkPlugin]):
    kept = "iter_importance", "exp_scores", "exp_params", "exp_importance", "exp_penalties"

    def shown(self, strategy: Any) -> dict[str, Any]:
        return super().shown(strategy) | {"clock": _clock(strategy, self.plugin.exp_penalties is not None)}

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        # Go back to the last task's average, which no step that was since undone has touched.
        self.plugin.iter_importance = self.plugin.exp_importance
        self.plugin.before_training(strategy, **kwargs)  # Its path starts from this task's first weights.
        self.plugin.before_training_exp(strategy, **kwargs)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        for score in self.plugin.checkpoint_scores.values():
            score.data -= 1e-30  # It divides by the highest, which is 0 if no shared weight could move.
        super().after_training_exp(strategy, **kwargs)
