"""The HAT family as Avalanche strategies: each is a method and an adjustment rule."""

from typing import Any, ClassVar

from adahat_avalanche._internal.gated_strategy import GatedStrategy
from adahat_avalanche._internal.methods import RationedAttention, SparseAttention
from adahat_avalanche._internal.protection.rules import (
    AdaptiveRule,
    AdjustmentRule,
    ConstantRule,
    NoRegRule,
    NoSumRule,
    RandomRule,
)
from adahat_avalanche._internal.signatures import passes_on
from adahat_avalanche._internal.validation import number

_preset = passes_on(GatedStrategy, but=("method", "rule"))


class _WithRule(GatedStrategy):
    rule: ClassVar[AdjustmentRule]

    @_preset
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(rule=self.rule, **kwargs)


class HAT(_WithRule):
    """Hard Attention to the Task (Serrà et al., 2018): a finished task never changes."""

    rule = ConstantRule(0)


class HATRandom(_WithRule):
    """HAT with a random rate from 0 to 1 for each weight in use."""

    rule = RandomRule()


class HATConst1(_WithRule):
    """HAT's gates with no protection: every rate is 1."""

    rule = ConstantRule(1)


class _WithAlpha(GatedStrategy):
    rule_for_alpha: ClassVar[type[AdaptiveRule | ConstantRule]]

    @_preset
    def __init__(self, *, alpha: float = 1e-6, **kwargs: Any) -> None:
        """The other arguments are those of `GatedStrategy`.

        Args:
            alpha: How far weights in use may move, above 0 and at most 1.
        """
        super().__init__(rule=self.rule_for_alpha(number(above=0, at_most=1).check("alpha", alpha)), **kwargs)


class AdaHAT(_WithAlpha):
    """Adaptive HAT (Wang et al., 2024): weights in use still move a little, the more the higher `alpha`."""

    rule_for_alpha = AdaptiveRule


class HATConstAlpha(_WithAlpha):
    """HAT with the rate `alpha` for every weight in use."""

    rule_for_alpha = ConstantRule


class AdaHATNoSum(_WithAlpha):
    """AdaHAT without the count of tasks that use a weight."""

    rule_for_alpha = NoSumRule


class AdaHATNoReg(_WithAlpha):
    """AdaHAT without the network's sparsity."""

    rule_for_alpha = NoRegRule


class RationedHAT(GatedStrategy):
    """HAT with a ration of free units for each task, which also reuses every unit of earlier tasks."""

    @_preset
    def __init__(
        self,
        *,
        expected_tasks: int | None = None,
        plasticity: float = 0.0,
        taper: bool = True,
        s_max: float = 400.0,
        **kwargs: Any,
    ) -> None:
        """The other arguments are those of `GatedStrategy`.

        Args:
            expected_tasks: A hint of how many tasks will come. More may come, and they still learn.
            plasticity: With 0, a finished task never changes. Up to 1, it is how far weights in use may move
                once the network is full.
            taper: Let the learning rate fall to 0 over the last 40% of each task, unless it has a scheduler.
        """
        super().__init__(method=RationedAttention(s_max, expected_tasks, plasticity, taper=taper), **kwargs)


class SparseHAT(GatedStrategy):
    """Hard attention on single weights: each task is a mask on weights that are never trained.

    Weights that are not pretrained keep only their signs. The masks learn at a rate of their own, so the
    optimizer and its learning rate matter only to heads, biases and normalisation layers.
    """

    @passes_on(GatedStrategy, but=("method", "rule", "s_max", "sparsity"))
    def __init__(self, *, taper: bool = True, **kwargs: Any) -> None:
        """The other arguments are those of `GatedStrategy`.

        Args:
            taper: Let the learning rate fall to 0 over the last 40% of each task, unless it has a scheduler.
        """
        super().__init__(method=SparseAttention(taper=taper), **kwargs)
