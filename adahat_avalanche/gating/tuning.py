"""A rationed task's tuning: one vector with a gain for each gated unit, then a shift for each bias.

It lets the task adapt units whose weights it may not change. All zeros, it changes nothing.
"""

from collections.abc import Mapping

from torch import Tensor

from adahat_avalanche.gating.plan import Plan


def tuning_size(plan: Plan) -> int:
    return plan.n_units + sum(plan.bias_sizes.values())


def gained(units: Tensor, tuning: Tensor | None) -> Tensor:
    """The gates, each times its gain."""
    return units if tuning is None else units * (1 + tuning[: len(units)])


def shifted(plan: Plan, weights: Mapping[str, Tensor], tuning: Tensor | None) -> dict[str, Tensor]:
    """The biases, each plus its shift."""
    if tuning is None:
        return {}
    shifts = tuning[plan.n_units :].split_with_sizes(list(plan.bias_sizes.values()))
    return {name: weights[name] + shift for name, shift in zip(plan.bias_sizes, shifts, strict=True)}
