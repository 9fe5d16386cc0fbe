"""Scale the optimizer's update, which means the same under every optimizer, as a scaled gradient does not."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from adahat_avalanche.arguments import require_between
from adahat_avalanche.gating.ration import free_column_shares
from adahat_avalanche.plugins.rates import RatePlugin
from adahat_avalanche.rules import AdaptiveRule, ConstantRule

_TUNING_RATE = 16.0  # A gain or a shift is one number where a unit's weights are hundreds.
_FULL = 0.99  # The share of units in use from which a network counts as full.


class UpdateScalingPlugin(RatePlugin):
    """Holds weights in use still, and lengthens the steps of free ones, the more the fewer a unit has.

    Args:
        plasticity: In a full network, a weight that n tasks use takes `plasticity / (n + plasticity)`
            of each update: AdaHAT's rate (Eq. 9).
    """

    def __init__(self, plasticity: float) -> None:
        super().__init__(ConstantRule(0))
        require_between("plasticity", plasticity, 0, 1)
        self.plasticity = plasticity

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        model = strategy.model
        rows, units = model.usage()
        full = not len(units) or (units > 0).float().mean() >= _FULL
        self.rule = AdaptiveRule(self.plasticity, epsilon=1) if self.plasticity and full else ConstantRule(0)
        super().before_training_exp(strategy)
        shares = free_column_shares(model.plan, rows > 0, units > 0, model.units(model.active_task))
        self._step_rates: dict[Tensor, Tensor] = {}
        for name, rate in self._rates():
            weight = model.backbone.tensors[name]
            if name in shares:
                rate = torch.where((rate == 1) & (shares[name] > 0), shares[name].rsqrt(), rate)
            if weight.requires_grad:
                self._step_rates[weight] = rate.to(weight.dtype)
        if model.tuning is not None:
            self._step_rates[model.tuning] = model.tuning.new_tensor(_TUNING_RATE)
        self._before = [torch.empty_like(weight) for weight in self._step_rates]

    @torch.no_grad()
    def pre_step(self, optimizer: Optimizer) -> None:
        assert self._decay is not None
        for before, weight in zip(self._before, self._step_rates, strict=True):
            before.copy_(weight)
        self._decay.take_over({})  # The gates alone are spared; for the rest it is part of the update.

    @torch.no_grad()
    def post_step(self, optimizer: Optimizer) -> None:
        assert self._decay is not None
        self._decay.hand_back()
        for before, (weight, rate) in zip(self._before, self._step_rates.items(), strict=True):
            torch.lerp(before, weight, rate, out=weight)
