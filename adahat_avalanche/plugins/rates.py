"""A rule's rates for a model's weights, and HAT's promise that a weight in use stays as it is."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from adahat_avalanche.equations import importance
from adahat_avalanche.gating import GatedModel
from adahat_avalanche.plugins.step_hooks import StepHooks
from adahat_avalanche.plugins.task_gates import TaskGatesPlugin
from adahat_avalanche.plugins.weight_decay import WeightDecay
from adahat_avalanche.randomness import preserved_randomness
from adahat_avalanche.rules import AdjustmentRule


class RatePlugin(StepHooks):
    """A base for the plugins that apply the rates, to the gradient or to the update."""

    def __init__(self, rule: AdjustmentRule) -> None:
        super().__init__()
        if not isinstance(rule, AdjustmentRule):
            raise TypeError(f"rule must be an instance of an AdjustmentRule subclass, not {rule!r}.")
        self.rule = rule
        self._decay: WeightDecay | None = None
        self._sparsity = 0.0

    def rates(self) -> dict[str, Tensor]:
        """The rate of every shared weight and bias at the latest training step; empty before the first."""
        if self._decay is None:
            return {}
        with preserved_randomness():
            return {name: rate.expand_as(self._model.backbone.tensors[name]) for name, rate in self._rates()}

    def capacity(self) -> float:
        """Eq. 14: the mean of `rates`, which is 1 while nothing is protected."""
        rates = self.rates().values()
        total = sum(float(rate.sum(dtype=torch.float64)) for rate in rates)
        return total / sum(rate.numel() for rate in rates) if rates else 1.0

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        TaskGatesPlugin.join(strategy)

    before_eval = before_training

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super().before_training_exp(strategy)
        model: GatedModel = strategy.model
        self._model = model
        self._restore_frozen(model)
        if not self.rule.freezes:
            model.keep_pretrained_weights()
        rows, units = model.usage()
        self._usage, self._sizes = torch.cat([rows, units]), [len(rows), len(units)]
        self._task_number = len(model.known_train_tasks_labels) + bool(model.pretrained)
        if not self.rule.monotone:
            weights = model.plan.per_weight(rows, units, importance)
            self._importances = {n: values.expand_as(model.backbone.tensors[n]) for n, values in weights}
        if self._decay is not None:
            self._decay.hand_back()  # In case the last task was interrupted in the middle of a step.
        self._decay = WeightDecay(strategy.optimizer, exempt=model.embedding)

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._restore_frozen(strategy.model)  # Another plugin may have written to the weights.

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super().after_training_exp(strategy)
        self._restore_frozen(strategy.model)

    def after_training(self, strategy: Any, **kwargs: Any) -> None:
        self._restore_frozen(strategy.model)
        strategy.model.settled = None  # Between calls to `train`, the weights are the user's to edit.

    def _rates(self) -> Iterator[tuple[str, Tensor]]:
        def rate(values: Tensor) -> Tensor:
            return self.rule.rate(values, self._sparsity, self._task_number)

        if not self.rule.monotone:
            return ((name, rate(values)) for name, values in self._importances.items())
        # The rate of the less important unit is the higher one.
        rows, units = rate(self._usage).split_with_sizes(self._sizes)
        return self._model.plan.per_weight(rows, units, torch.maximum)

    def _restore_frozen(self, model: GatedModel) -> None:
        if self.rule.freezes:
            model.restore_weights_in_use()
