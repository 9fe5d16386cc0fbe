"""The HAT family as Avalanche strategies: the same plugins, each with its own adjustment rule."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from avalanche.core import BasePlugin
from avalanche.training.plugins.evaluation import default_evaluator
from torch import nn
from torch.optim import Optimizer

from adahat_avalanche.arguments import require_between
from adahat_avalanche.gated_strategy import CROSS_ENTROPY, Criterion, Evaluator, GatedStrategy
from adahat_avalanche.plugins.rates import RatePlugin
from adahat_avalanche.plugins.rationed_gates import RationedGatesPlugin
from adahat_avalanche.plugins.task_gates import TaskGatesPlugin
from adahat_avalanche.plugins.update_scaling import UpdateScalingPlugin
from adahat_avalanche.rules import (
    AdaptiveRule,
    AdjustmentRule,
    ConstantRule,
    NoRegRule,
    NoSumRule,
    RandomRule,
)


class HAT(GatedStrategy):
    """Hard Attention to the Task (Serrà et al., 2018): a finished task never changes."""


class HATRandom(GatedStrategy):
    """HAT with a random rate from 0 to 1 for each weight in use."""

    default_rule = RandomRule()


class HATConst1(GatedStrategy):
    """HAT's gates with no protection: every rate is 1."""

    default_rule = ConstantRule(1)


class _AlphaStrategy(GatedStrategy):
    rule_for_alpha: ClassVar[type[AdaptiveRule | ConstantRule]]

    # Avalanche maps positional arguments onto this signature, so it repeats `Naive`'s.
    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: Optimizer,
        criterion: Criterion = CROSS_ENTROPY,
        train_mb_size: int = 1,
        train_epochs: int = 1,
        eval_mb_size: int | None = None,
        device: str | torch.device = "cpu",
        plugins: Sequence[BasePlugin] | None = None,
        evaluator: Evaluator = default_evaluator,
        eval_every: int = -1,
        alpha: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        require_between("alpha", alpha, 0, 1, open_below=True)
        super().__init__(
            model=model,
            optimizer=optimizer,
            criterion=criterion,
            train_mb_size=train_mb_size,
            train_epochs=train_epochs,
            eval_mb_size=eval_mb_size,
            device=device,
            plugins=plugins,
            evaluator=evaluator,
            eval_every=eval_every,
            rule=self.rule_for_alpha(alpha),
            **kwargs,
        )


class AdaHAT(_AlphaStrategy):
    """Adaptive HAT (Wang et al., 2024): weights in use still move a little, the more the higher `alpha`."""

    rule_for_alpha = AdaptiveRule


class HATConstAlpha(_AlphaStrategy):
    """HAT with the rate `alpha` for every weight in use."""

    rule_for_alpha = ConstantRule


class AdaHATNoSum(_AlphaStrategy):
    """AdaHAT without the count of tasks that use a weight."""

    rule_for_alpha = NoSumRule


class AdaHATNoReg(_AlphaStrategy):
    """AdaHAT without the network's sparsity."""

    rule_for_alpha = NoRegRule


class RationedHAT(GatedStrategy):
    """HAT with a ration of free units for each task, which also reuses every unit of earlier tasks.

    Args:
        expected_tasks: A hint of how many tasks will come. More may come, and they still learn.
        plasticity: With 0, a finished task never changes. Up to 1, it is how far weights in use may move
            once the network is full.
    """

    # Avalanche maps positional arguments onto this signature, so it repeats `Naive`'s.
    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: Optimizer,
        criterion: Criterion = CROSS_ENTROPY,
        train_mb_size: int = 1,
        train_epochs: int = 1,
        eval_mb_size: int | None = None,
        device: str | torch.device = "cpu",
        plugins: Sequence[BasePlugin] | None = None,
        evaluator: Evaluator = default_evaluator,
        eval_every: int = -1,
        expected_tasks: int | None = None,
        plasticity: float = 0.0,
        **kwargs: Any,
    ) -> None:
        self.expected_tasks, self.plasticity = expected_tasks, plasticity
        super().__init__(
            model=model,
            optimizer=optimizer,
            criterion=criterion,
            train_mb_size=train_mb_size,
            train_epochs=train_epochs,
            eval_mb_size=eval_mb_size,
            device=device,
            plugins=plugins,
            evaluator=evaluator,
            eval_every=eval_every,
            **kwargs,
        )

    def _gates_and_scaling(
        self, s_max: float, rule: AdjustmentRule | None
    ) -> tuple[TaskGatesPlugin, RatePlugin]:
        if rule is not None:
            raise ValueError("RationedHAT takes no rule. Set `plasticity`, or use GatedStrategy.")
        return RationedGatesPlugin(s_max, self.expected_tasks), UpdateScalingPlugin(self.plasticity)
