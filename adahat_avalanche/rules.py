"""Adjustment rules: how much of a shared weight's gradient gets through (Eq. 3 and 8)."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from adahat_avalanche.arguments import require_between


class AdjustmentRule(ABC):
    """Turns the importance of weights to earlier tasks into rates between 0 and 1."""

    monotone: ClassVar[bool] = False
    """Set it when equally important weights get equal rates, and more important ones no higher.

    `rate` is then asked once per unit instead of once per weight, which is much faster.
    """

    @property
    def freezes(self) -> bool:
        """Whether every weight in use always has the rate 0. Any other change to one is then undone too."""
        return False

    @abstractmethod
    def rate(self, importance: Tensor, sparsity: float, task_number: int) -> Tensor:
        """Return a rate for each entry of `importance`, at every training step.

        Args:
            importance: How many other tasks use each weight; 0 for a free one.
            sparsity: R of Eq. 6 at this step.
            task_number: The place of the task in training, counted from 1.
        """


@dataclass(frozen=True)
class ConstantRule(AdjustmentRule):
    """One rate for every weight in use: 0 is HAT (Eq. 4), alpha HAT-const-alpha, 1 HAT-const-1."""

    value: float
    monotone = True

    def __post_init__(self) -> None:
        require_between("A constant rate", self.value, 0, 1)

    @property
    def freezes(self) -> bool:
        return self.value == 0

    def rate(self, importance: Tensor, sparsity: float, task_number: int) -> Tensor:
        return torch.where(importance > 0, float(self.value), 1.0)


@dataclass(frozen=True)
class RandomRule(AdjustmentRule):
    """HAT-random: a fresh uniform rate for every weight in use, at every step."""

    def rate(self, importance: Tensor, sparsity: float, task_number: int) -> Tensor:
        return torch.rand_like(importance).masked_fill_(importance == 0, 1.0)


@dataclass(frozen=True)
class AdaptiveRule(AdjustmentRule):
    """AdaHAT (Eq. 9): the rate falls with a weight's importance and with the network's sparsity."""

    alpha: float = 1e-6
    epsilon: float = 0.1
    monotone = True

    def __post_init__(self) -> None:
        require_between("alpha", self.alpha, 0, math.inf, open_below=True)
        require_between("epsilon", self.epsilon, 0, math.inf, open_below=True)

    def rate(self, importance: Tensor, sparsity: float, task_number: int) -> Tensor:
        r = self.alpha / (sparsity + self.epsilon)
        return (importance / r).add_(1).reciprocal_()  # r / (importance + r), and exactly 1 if free


class NoSumRule(AdaptiveRule):
    """AdaHAT-no-sum: every weight in use is as important as the task's number."""

    def rate(self, importance: Tensor, sparsity: float, task_number: int) -> Tensor:
        return super().rate(importance.sign() * task_number, sparsity, task_number)


class NoRegRule(AdaptiveRule):
    """AdaHAT-no-reg: the network's sparsity is taken to be 0."""

    def rate(self, importance: Tensor, sparsity: float, task_number: int) -> Tensor:
        return super().rate(importance, 0.0, task_number)
