"""Protect earlier tasks' weights by scaling their gradients."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from adahat_avalanche.equations import free_unit_shares, importance, network_sparsity
from adahat_avalanche.gating import GatedModel
from adahat_avalanche.plugins.step_hooks import StepHooks
from adahat_avalanche.plugins.task_gates import TaskGatesPlugin
from adahat_avalanche.plugins.weight_decay import WeightDecay
from adahat_avalanche.randomness import preserved_randomness
from adahat_avalanche.rules import AdaptiveRule, AdjustmentRule

# From a fresh state and without decay, these leave a weight exactly as it is while its gradient is 0.
_STILL_AT_ZERO = (SGD, Adam, AdamW)


class GradientScalingPlugin(StepHooks):
    """Eq. 3 and 8: multiplies each shared weight's gradient, and its decay, by the rule's rate.

    Under HAT's rule a weight in use does not move, whatever the optimizer.

    Args:
        rule: By default AdaHAT's.
    """

    def __init__(self, rule: AdjustmentRule | None = None) -> None:
        super().__init__()
        self.rule = AdaptiveRule() if rule is None else rule
        if not isinstance(self.rule, AdjustmentRule):
            raise TypeError(f"rule must be an instance of an AdjustmentRule subclass, not {rule!r}.")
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
        rows, units = model.usage()
        self._usage, self._sizes = torch.cat([rows, units]), [len(rows), len(units)]
        self._free_shares = free_unit_shares(units)
        self._task_number = len(model.known_train_tasks_labels) + bool(model.pretrained)
        if not self.rule.monotone:
            weights = model.plan.per_weight(rows, units, importance)
            self._importances = {n: values.expand_as(model.backbone.tensors[n]) for n, values in weights}
        if self._decay is not None:
            self._decay.hand_back()  # In case the last task was interrupted in the middle of a step.
        self._decay = WeightDecay(strategy.optimizer, exempt=model.embedding)
        self._measure_sparsity()
        self._require_sound_rates(strategy.optimizer, self._decay)

    def pre_step(self, optimizer: Optimizer) -> None:
        assert self._decay is not None
        self._measure_sparsity()
        tensors = self._model.backbone.tensors
        rates = {tensors[name]: rate for name, rate in self._rates()}
        self._decay.take_over(rates)
        for weight, rate in rates.items():
            if weight.grad is not None:
                weight.grad.mul_(rate)

    def post_step(self, optimizer: Optimizer) -> None:
        assert self._decay is not None
        self._decay.hand_back()
        if type(optimizer) not in _STILL_AT_ZERO:
            self._restore_frozen(self._model)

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

    def _measure_sparsity(self) -> None:
        self._sparsity = network_sparsity(self._model.gates(), self._free_shares).item()

    def _restore_frozen(self, model: GatedModel) -> None:
        if self.rule.freezes:
            model.restore_weights_in_use()

    def _require_sound_rates(self, optimizer: Optimizer, decay: WeightDecay) -> None:
        with preserved_randomness():
            rates = self.rule.rate(torch.arange(3.0, device=self._usage.device), self._sparsity, 3)
        if not (isinstance(rates, Tensor) and rates.shape == (3,) and ((rates >= 0) & (rates <= 1)).all()):
            raise ValueError(
                f"{type(self.rule).__name__}.rate must return a tensor of rates from 0 to 1, one for each "
                f"importance. For the importances 0, 1 and 2 it returned {rates!r}."
            )
        if decay.in_use and not decay.understood and ((rates > 0) & (rates < 1)).any():
            raise ValueError(
                f"The weight decay of {type(optimizer).__name__} would get past the adjustment rates. Set "
                "weight_decay=0, or use an optimizer from torch.optim."
            )
