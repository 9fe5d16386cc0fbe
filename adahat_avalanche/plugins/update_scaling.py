"""Scale the optimizer's update, which means the same under every optimizer, as a scaled gradient does not."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from adahat_avalanche.arguments import require_between
from adahat_avalanche.gating import GatedModel
from adahat_avalanche.gating.ration import free_column_shares
from adahat_avalanche.gating.rationed_work import rationed_forwards
from adahat_avalanche.plugins import task_labels
from adahat_avalanche.plugins.rates import RatePlugin
from adahat_avalanche.rules import AdaptiveRule, ConstantRule

_TUNING_BOOST = 16.0  # A gain or a shift is one number where a unit's weights are hundreds.
_HIGHEST_LR = 0.016  # No boost takes a learning rate past this: SGD would diverge.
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
        model.narrowed = rationed_forwards(model, task_labels.probe_inputs(strategy), self.rule.freezes)
        boosts = _boosts(model, rows > 0, units > 0)
        protection = {model.backbone.tensors[name]: rate for name, rate in self._rates()}
        self._step_rates: dict[Tensor, Tensor] = {}
        for group in strategy.optimizer.param_groups:
            peak = max(float(group.get(key, 0)) for key in ("lr", "initial_lr", "max_lr"))
            limit = max(1, _HIGHEST_LR / peak) if peak else 1
            for weight in group["params"]:
                rate = protection.get(weight, weight.new_ones(()))
                if weight in boosts:
                    rate = torch.where(rate == 1, boosts[weight].clamp(max=limit), rate)
                if weight.requires_grad and (rate != 1).any():
                    self._step_rates[weight] = rate.to(weight.dtype)
        self._before = {weight: weight.detach().clone() for weight in self._step_rates}
        # Where every rate is 0 or 1, this first copy serves for all steps.
        self._scaled = [weight for weight, rate in self._step_rates.items() if (rate * (rate - 1)).any()]

    @torch.no_grad()
    def pre_step(self, optimizer: Optimizer) -> None:
        assert self._decay is not None
        for weight in self._scaled:
            self._before[weight].copy_(weight)
        self._decay.take_over({})  # The gates alone are spared; for the rest it is part of the update.

    @torch.no_grad()
    def post_step(self, optimizer: Optimizer) -> None:
        assert self._decay is not None
        self._decay.hand_back()
        for weight, rate in self._step_rates.items():
            torch.lerp(self._before[weight], weight, rate, out=weight)


def _boosts(model: GatedModel, used_rows: Tensor, used: Tensor) -> dict[Tensor, Tensor]:
    """How many times as long the steps of free weights are, so that few move a unit as far as many would."""
    assert model.active_task is not None
    opened = model.units(model.active_task)
    shares = free_column_shares(model.plan, used_rows, used, opened)
    boosts = {model.backbone.tensors[name]: share.rsqrt() for name, share in shares.items()}
    if model.plan.head_gate is not None:
        head = model.backbone.heads.classifiers[str(model.active_task)].classifier
        boosts[head.weight] = model.plan.by_gate(opened)[model.plan.head_gate].float().mean().rsqrt()
    if model.tuning is not None and not model.pretrained:  # Pretrained units are close to right already.
        boosts[model.tuning] = model.tuning.new_tensor(_TUNING_BOOST)
    return boosts
