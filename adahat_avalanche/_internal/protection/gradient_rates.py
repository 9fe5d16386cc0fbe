"""A rule's rates for a task's shared weights, step by step."""

from typing import Any

import torch
from torch import Tensor

from adahat_avalanche._internal.protection.rules import AdjustmentRule, LayerRule, LayerStep
from adahat_avalanche._internal.randomness import preserved_randomness

Rates = dict[str, Tensor]  # By the weight's name, in shapes that broadcast against it.


class CountRates:
    """From an `AdjustmentRule`, which is asked once a step, for all weights together."""

    def __init__(
        self, rule: AdjustmentRule, importances: dict[str, Tensor], weights: dict[str, Tensor], number: int
    ) -> None:
        counts = {name: c if rule.monotone else c.expand_as(weights[name]) for name, c in importances.items()}
        self._rule, self._number = rule, number
        self._shapes = {name: count.shape for name, count in counts.items()}
        self._sizes = [count.numel() for count in counts.values()]
        self._joined = torch.cat([count.flatten() for count in counts.values()] or [torch.zeros(0)]).float()
        with preserved_randomness():
            rates = rule.rate(
                torch.arange(3.0, device=self._joined.device), self._joined.new_full((), 0.5), 3
            )
        _require_rates(rule, rates, torch.Size([3]), "For the importances 0, 1 and 2")
        self._latest: Rates = {}
        self.partial = bool(((rates > 0) & (rates < 1)).any())

    def __call__(self, sparsity: Tensor) -> Rates:
        if not (self._latest and self._rule.steady):
            rates = self._rule.rate(self._joined, sparsity, self._number).split_with_sizes(self._sizes)
            pairs = zip(self._shapes.items(), rates, strict=True)
            self._latest = {name: rate.view(shape) for (name, shape), rate in pairs}
        return self._latest


class LayerRates:
    """From a `LayerRule`, which is asked for each weight that has a gradient."""

    partial = True

    def __init__(
        self,
        rule: LayerRule,
        importances: dict[str, Tensor],
        weights: dict[str, Tensor],
        number: int,
        memory: dict[str, dict[str, Tensor]],
    ) -> None:
        self._rule, self._weights, self._number, self._memory = rule, weights, number, memory
        self._importances = {name: c.float().expand_as(weights[name]) for name, c in importances.items()}
        self._checked: set[str] = set()

    def __call__(self, sparsity: Tensor) -> Rates:
        rates = {}
        for name, weight in self._weights.items():
            if weight.grad is not None:
                importance, memory = self._importances[name], self._memory.setdefault(name, {})
                step = LayerStep(
                    name, weight.detach(), weight.grad, importance, sparsity.clone(), self._number, memory
                )
                rates[name] = self._rule.rate(step)
                if name not in self._checked:
                    _require_rates(self._rule, rates[name], weight.shape, f"For {name}")
                    self._checked.add(name)
        return rates


def _require_rates(rule: Any, rates: Any, shape: torch.Size, case: str) -> None:
    fits = isinstance(rates, Tensor) and all(
        n in (1, size) for n, size in zip(rates.shape[::-1], shape[::-1], strict=False)
    )
    if not (fits and rates.ndim <= len(shape) and ((rates >= 0) & (rates <= 1)).all()):
        raise ValueError(
            f"{type(rule).__name__}.rate must return a tensor of rates from 0 to 1, one for each "
            f"weight. {case} it returned {rates!r}."
        )
