"""Protect earlier tasks' weights by scaling their gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from adahat_avalanche.equations import free_unit_shares, network_sparsity
from adahat_avalanche.plugins.rates import RatePlugin
from adahat_avalanche.plugins.weight_decay import WeightDecay
from adahat_avalanche.randomness import preserved_randomness
from adahat_avalanche.rules import AdaptiveRule, AdjustmentRule

# From a fresh state and without decay, these leave a weight exactly as it is while its gradient is 0.
_STILL_AT_ZERO = (SGD, Adam, AdamW)


class GradientScalingPlugin(RatePlugin):
    """Eq. 3 and 8: multiplies each shared weight's gradient, and its decay, by the rule's rate.

    Under HAT's rule a weight in use does not move, whatever the optimizer.

    Args:
        rule: By default AdaHAT's.
    """

    def __init__(self, rule: AdjustmentRule | None = None) -> None:
        super().__init__(AdaptiveRule() if rule is None else rule)

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super().before_training_exp(strategy)
        assert self._decay is not None
        self._free_shares = free_unit_shares(self._usage[self._sizes[0] :])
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

    def _measure_sparsity(self) -> None:
        self._sparsity = network_sparsity(self._model.gates(), self._free_shares).item()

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
