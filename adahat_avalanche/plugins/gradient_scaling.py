"""Protect earlier tasks' weights by scaling their gradients."""

from copy import deepcopy
from typing import Any

from torch import Tensor

from adahat_avalanche.plugins.protecting import STILL_AT_ZERO, ProtectingPlugin
from adahat_avalanche.plugins.task_gates import join_task_gates
from adahat_avalanche.protection.gradient_rates import CountRates, LayerRates
from adahat_avalanche.protection.rules import AdaptiveRule, AdjustmentRule, LayerRule
from adahat_avalanche.protection.weight_decay import WeightDecay
from adahat_avalanche.structure.calls import map_tensors
from adahat_avalanche.tasks.training import TaskInTraining

Memory = dict[str, dict[str, Tensor]]


class GradientScalingPlugin(ProtectingPlugin):
    """Eq. 3 and 8: multiplies each shared weight's gradient, and its decay, by the rule's rate.

    Under HAT's rule a weight in use does not move, whatever the optimizer.

    Args:
        rule: By default AdaHAT's.
    """

    def __init__(self, rule: AdjustmentRule | LayerRule | None = None) -> None:
        super().__init__()
        if not isinstance(rule, AdjustmentRule | LayerRule | None):
            raise TypeError(
                f"rule must be an instance of an AdjustmentRule or LayerRule subclass, not {rule!r}."
            )
        self.rule = AdaptiveRule() if rule is None else rule
        self._memory: Memory = {}  # A `LayerRule`'s, as of the last finished task.
        self._working_memory: Memory = self._memory

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        join_task_gates(strategy)

    before_eval = before_training

    def prepare(self, strategy: Any, task: TaskInTraining, decay: WeightDecay) -> bool:
        self._keep_memory()
        self._task, self._model = task, strategy.model
        self._stored_task = self._model.store.version.finished.get(task.label)
        importances, number = task.usage.per_weight(task.plan), task.others + 1 + bool(self._model.pretrained)
        self._rates_at: CountRates | LayerRates
        if isinstance(self.rule, LayerRule):
            memory = self._working_memory if task.sample.steps else self._memory  # A task may be going on.
            self._working_memory = map_tensors(lambda t: t.to(strategy.device, copy=True), memory)
            self._rates_at = LayerRates(self.rule, importances, task.shared, number, self._working_memory)
        else:
            self._rates_at = CountRates(self.rule, importances, task.shared, number)
        if decay.in_use and not decay.understood and self._rates_at.partial and not self.rule.freezes:
            raise ValueError(
                f"The weight decay of {type(strategy.optimizer).__name__} would get past the adjustment "
                "rates. Set weight_decay=0, or use an optimizer from torch.optim."
            )
        self._strays = self.rule.freezes and type(strategy.optimizer) not in STILL_AT_ZERO
        return not self.rule.freezes

    def protect_before_step(self) -> None:
        assert self._decay is not None
        step = self._model.dispatcher.step
        penalty = None if step is None else step.penalty(self._task)
        self._rates = self._rates_at(0.0 if penalty is None else penalty.item())
        rates = {self._task.shared[name]: rate for name, rate in self._rates.items()}
        self._decay.take_over(rates)
        for weight, rate in rates.items():
            if weight.grad is not None:
                weight.grad.mul_(rate)

    def protect_after_step(self) -> None:
        assert self._decay is not None
        self._decay.hand_back()
        if self._strays:
            self._model.store.revert_claimed_weights()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super().after_training_exp(strategy)
        self._keep_memory()

    def state_dict(self) -> Memory:
        return self._memory

    def load_state_dict(self, memory: Memory) -> None:
        self._memory = self._working_memory = deepcopy(memory)

    def _keep_memory(self) -> None:
        """Take over what a `LayerRule` noted during a task, once that task has been committed."""
        if not isinstance(self.rule, LayerRule) or self._working_memory is self._memory:
            return
        if self._model.store.version.finished.get(self._task.label) is not self._stored_task:
            for name, memory in self._working_memory.items():
                self.rule.end_task(name, memory)
            self._memory = self._working_memory
