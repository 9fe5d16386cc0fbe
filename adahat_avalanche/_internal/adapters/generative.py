"""Generative replay."""

import warnings
from copy import deepcopy
from typing import Any

import torch
from avalanche.training.plugins import GenerativeReplayPlugin

from adahat_avalanche._internal.adapters.adapter import Adapter
from adahat_avalanche._internal.adapters.stand_ins import StandIn
from adahat_avalanche._internal.model import GatedModel


class GenerativeReplay(Adapter, of=[GenerativeReplayPlugin]):
    """The plugin gives a generated example the new task's label. It gets that of the task it resembles."""

    guards = True

    def __init__(self, plugin: Any, model: GatedModel) -> None:
        super().__init__(plugin, model)
        if plugin.generator_strategy is None:
            raise ValueError(
                f"{self.name} would use the gated model as its generator, but `generate` does not say which "
                "task to draw from. Pass a `generator_strategy` that trains a generator of its own."
            )

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self.plugin.untrained_solver |= not self.model.tasks
        if not self.plugin.untrained_solver and self.model.active_task is None:
            self.plugin.old_model = deepcopy(self.model)  # Before it gains a task that has learned nothing.

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.plugin.before_training_exp(StandIn(strategy, model=getattr(self.plugin, "old_model", None)))

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        real = len(strategy.mb_x)
        self.plugin.before_training_iteration(strategy, **kwargs)
        if len(strategy.mb_x) > real:
            self._label_from(real, strategy)

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        def forward() -> None:  # Weighted replay calls this on a batch that is all generated.
            self._label_from(0, strategy)
            strategy.mb_output = strategy.forward()

        output = strategy.mb_output
        self.plugin.before_backward(StandIn(strategy, forward=forward), **kwargs)
        strategy.mb_output = output

    def _label_from(self, start: int, strategy: Any) -> None:
        labels = strategy.mbatch[-1][:start].long()
        strategy.mbatch[-1] = torch.cat(
            [labels, self.plugin.old_model.infer_task(strategy.mb_x[start:]).to(labels)]
        )

    def forget(self, task: int) -> None:
        self.plugin.old_model = None
        warnings.warn(
            f"{self.name}'s generator cannot unlearn task {task}, and goes on drawing examples like its own. "
            "Give the strategy a plugin with a new generator if that matters.",
            stacklevel=3,
        )

    def lost(self) -> list[str]:
        return [] if self.plugin.untrained_solver else [self.name]
