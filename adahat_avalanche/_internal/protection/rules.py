"""Adjustment rules: how much of a shared weight's gradient gets through (Eq. 3 and 8)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from adahat_avalanche._internal.equations import adjustment_rate
from adahat_avalanche._internal.validation import number


class AdjustmentRule(ABC):
    """Turns the importance of weights to earlier tasks into rates between 0 and 1."""

    monotone: ClassVar[bool] = False
    """Set it when equally important weights get equal rates, and more important ones no higher.

    `rate` is then asked once for all the weights of a row or a kernel that are alike, which is much faster.
    """

    @property
    def steady(self) -> bool:
        """Whether the rates are the same at every step of a task. `rate` is then asked only at the first."""
        return False

    @property
    def freezes(self) -> bool:
        """Whether every weight in use always has the rate 0. Finished tasks then never change."""
        return False

    @abstractmethod
    def rate(self, importance: Tensor, sparsity: Tensor, task_number: int) -> Tensor:
        """Return a rate for each entry of `importance`, at every training step.

        Args:
            importance: How many other tasks use each weight; 0 for a free one.
            sparsity: R of Eq. 6 at this step, as a tensor of one number.
            task_number: The place of the task in training, counted from 1.
        """


@dataclass(frozen=True)
class LayerStep:
    """One shared weight or bias at one training step, as a `LayerRule` sees it.

    Attributes:
        name: Its name in the network.
        weight: Its values. Do not edit them.
        gradient: Its gradient, after any clipping and before the rate. Do not edit it.
        importance: How many other tasks use each of its entries, in its shape.
        sparsity: R of Eq. 6 at this step, as a tensor of one number.
        task_number: The place of the task in training, counted from 1.
        memory: The rule's own tensors for this weight. They last from task to task, and are in checkpoints.
    """

    name: str
    weight: Tensor
    gradient: Tensor
    importance: Tensor
    sparsity: Tensor
    task_number: int
    memory: dict[str, Tensor]


class LayerRule(ABC):
    """A rule that sees each weight's name, values and gradient, and may keep its own importances."""

    freezes = False
    """Set it if every weight in use always has the rate 0. Finished tasks then never change."""

    @abstractmethod
    def rate(self, layer: LayerStep) -> Tensor:
        """Return rates from 0 to 1 that broadcast against `layer.weight`, once at every training step."""

    def end_task(self, name: str, memory: dict[str, Tensor]) -> None:  # noqa: B027
        """Runs for each weight when a task is finished, and may edit its memory."""


@dataclass(frozen=True)
class ConstantRule(AdjustmentRule):
    """One rate for every weight in use: 0 is HAT (Eq. 4), alpha HAT-const-alpha, 1 HAT-const-1."""

    value: float
    monotone = True

    def __post_init__(self) -> None:
        number(at_least=0, at_most=1).check("A constant rate", self.value)

    @property
    def steady(self) -> bool:
        return type(self).rate is ConstantRule.rate

    @property
    def freezes(self) -> bool:
        return self.value == 0

    def rate(self, importance: Tensor, sparsity: Tensor, task_number: int) -> Tensor:
        return torch.where(importance > 0, float(self.value), 1.0)


@dataclass(frozen=True)
class RandomRule(AdjustmentRule):
    """HAT-random: a fresh uniform rate for every weight in use, at every step."""

    def rate(self, importance: Tensor, sparsity: Tensor, task_number: int) -> Tensor:
        return torch.rand_like(importance).masked_fill_(importance == 0, 1.0)


@dataclass(frozen=True)
class AdaptiveRule(AdjustmentRule):
    """AdaHAT (Eq. 9): the rate falls with a weight's importance and with the network's sparsity."""

    alpha: float = 1e-6
    epsilon: float = 0.1
    monotone = True

    def __post_init__(self) -> None:
        number(above=0).check("alpha", self.alpha)
        number(above=0).check("epsilon", self.epsilon)

    def rate(self, importance: Tensor, sparsity: Tensor, task_number: int) -> Tensor:
        return adjustment_rate(importance, sparsity, self.alpha, self.epsilon)


class NoSumRule(AdaptiveRule):
    """AdaHAT-no-sum: every weight in use is as important as the task's number."""

    def rate(self, importance: Tensor, sparsity: Tensor, task_number: int) -> Tensor:
        return super().rate(importance.sign() * task_number, sparsity, task_number)


class NoRegRule(AdaptiveRule):
    """AdaHAT-no-reg: the network's sparsity is taken to be 0."""

    def rate(self, importance: Tensor, sparsity: Tensor, task_number: int) -> Tensor:
        return adjustment_rate(importance, 0.0, self.alpha, self.epsilon)
