"""Scale the optimizer's update, which means the same under every optimizer, as a scaled gradient does not."""

from typing import Any

import torch
from torch import Tensor

from adahat_avalanche.plugins.protecting import ProtectingPlugin
from adahat_avalanche.protection.weight_decay import WeightDecay
from adahat_avalanche.tasks.training import TaskInTraining


class UpdateScalingPlugin(ProtectingPlugin):
    """Multiplies each update by the method's `step_factors`, and by default a claimed weight's by 0."""

    def prepare(self, strategy: Any, task: TaskInTraining, decay: WeightDecay) -> bool:
        peak_rates = {
            parameter: max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr"))
            for group in strategy.optimizer.param_groups
            for parameter in group["params"]
        }
        claimed = task.usage.masks(task.plan)
        factors = {task.shared[name]: (~flags).float() for name, flags in claimed.items()}
        factors |= task.method.step_factors(task, peak_rates)
        self._rates = {name: factors[weight].clamp(max=1) for name, weight in task.shared.items()}
        self._factors: dict[Tensor, Tensor] = {
            weight: factor.to(weight.dtype)
            for weight, factor in factors.items()
            if weight in peak_rates and weight.requires_grad and (factor != 1).any()
        }
        self._before = {weight: weight.detach().clone() for weight in self._factors}
        # Where every factor is 0 or 1, this first copy serves for all steps.
        self._scaled = [weight for weight, factor in self._factors.items() if (factor * (factor - 1)).any()]
        return any((claimed[name] & (rate > 0)).any() for name, rate in self._rates.items())

    def protect_before_step(self) -> None:
        assert self._decay is not None
        for weight in self._scaled:
            self._before[weight].copy_(weight)
        self._decay.take_over({})  # Only what the method exempts is spared. The rest is part of the update.

    def protect_after_step(self) -> None:
        assert self._decay is not None
        self._decay.hand_back()
        for weight, factor in self._factors.items():
            torch.lerp(self._before[weight], weight, factor, out=weight)

    def release(self) -> None:
        super().release()
        self._factors, self._before, self._scaled = {}, {}, []
