"""Protect earlier tasks' weights by scaling their gradients."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from adahat_avalanche._internal.plugins.protecting import ProtectingPlugin
from adahat_avalanche._internal.plugins.task_gates import join_task_gates
from adahat_avalanche._internal.plugins.task_run import Protection, TaskRun
from adahat_avalanche._internal.protection.gradient_rates import CountRates, LayerRates
from adahat_avalanche._internal.protection.rules import AdaptiveRule, AdjustmentRule, LayerRule
from adahat_avalanche._internal.protection.weight_decay import WeightDecay
from adahat_avalanche._internal.structure.calls import map_tensors
from adahat_avalanche._internal.structure.claims import collapsed
from adahat_avalanche._internal.tasks.training import TaskInTraining

Memory = dict[str, dict[str, Tensor]]
# From a fresh state and without decay, these leave a weight exactly as it is while its gradient is 0.
_STILL_AT_ZERO = SGD, Adam, AdamW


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
        self._notes: tuple[Memory, TaskInTraining] | None = None  # The same, within a task.

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        join_task_gates(strategy)

    before_eval = before_training

    def protection(self, run: TaskRun, decay: WeightDecay) -> Protection:
        task, rule, model = run.task, self.rule, run.model
        importances = collapsed(task.usage.per_weight(task.plan))
        number = task.others + 1 + bool(model.pretrained)
        rates_at: CountRates | LayerRates
        if isinstance(rule, LayerRule):
            rates_at = LayerRates(rule, importances, task.shared, number, self._notes_on(task))
        else:
            rates_at = CountRates(rule, importances, task.shared, number)
        if decay.in_use and not decay.understood and rates_at.partial and not rule.freezes:
            raise ValueError(
                f"The weight decay of {type(run.optimizer).__name__} would get past the adjustment rates. "
                "Set weight_decay=0, or use an optimizer from torch.optim."
            )

        def scale_gradients() -> None:
            penalty = None if (step := model.router.step) is None else step.penalty
            sparsity = task.network.new_zeros() if penalty is None else penalty.detach()
            self._rates = rates_at(sparsity.float())
            rates = {task.shared[name]: rate for name, rate in self._rates.items()}
            decay.take_over(rates)
            if scaled := {weight.grad: rate for weight, rate in rates.items() if weight.grad is not None}:
                torch._foreach_mul_(list(scaled), list(scaled.values()))

        may_stray = rule.freezes and type(run.optimizer) not in _STILL_AT_ZERO
        after_step = [model.store.revert_claimed_weights] if may_stray else []
        return Protection([scale_gradients], after_step, decay, moves_claimed=not rule.freezes)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._keep_notes()

    def state_dict(self) -> Memory:
        self._keep_notes()
        return self._memory

    def load_state_dict(self, memory: Memory) -> None:
        self._memory, self._notes = deepcopy(memory), None

    def _notes_on(self, task: TaskInTraining) -> Memory:
        self._keep_notes()
        so_far = self._notes[0] if self._notes and task.sample.steps else self._memory  # It may be going on.
        self._notes = map_tensors(lambda t: t.to(task.network.device, copy=True), so_far), task
        return self._notes[0]

    def _keep_notes(self) -> None:
        """They count once their task is committed, which after a failure is when the next one begins."""
        if isinstance(self.rule, LayerRule) and self._notes and self._notes[1].committed:
            (self._memory, _), self._notes = self._notes, None
            for name, memory in self._memory.items():
                self.rule.end_task(name, memory)
