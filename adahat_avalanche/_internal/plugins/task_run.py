"""One task's training on one experience."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import length_hint
from typing import Any

import torch
from torch.optim import Optimizer

from adahat_avalanche._internal.methods.tapering import taper
from adahat_avalanche._internal.model import GatedModel
from adahat_avalanche._internal.plugins.host_copies import HostCopies
from adahat_avalanche._internal.plugins.losses import LossWatch
from adahat_avalanche._internal.plugins.pace import Pace, peak_rates
from adahat_avalanche._internal.plugins.routing import TrainingLabels
from adahat_avalanche._internal.plugins.streams import Piece
from adahat_avalanche._internal.protection.step_limits import StepLimits
from adahat_avalanche._internal.protection.weight_decay import WeightDecay
from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.tasks.method import Progress, Tensors
from adahat_avalanche._internal.tasks.training import Step, TaskInTraining


@dataclass
class Protection:
    """What to do around each of the optimizer's steps, and whether that lets claimed weights move."""

    before_step: list[Callable[[], None]]
    after_step: list[Callable[[], None]]
    decay: WeightDecay
    moves_claimed: bool


class TaskRun:
    """Follows the batches, answers this thread's calls of the model, and acts around the optimizer's steps.

    Args:
        companion: An optimizer for the parameters that the strategy's own cannot step.

    Attributes:
        step: The batch that is between its forward pass and its update, if any.
        limits: On the steps of what adapts a pretrained network.
        protections: By plugin. They may hold copies of the weights, so a commit or `forget` drops them.
        profile: The statistics by which the task is inferred, once taken, if training cannot change them.
        before_step, after_step: Called within `optimizer.step()`, so after any clipping and unscaling.
        scope: Closing it undoes all that the run has set up.
    """

    def __init__(
        self, strategy: Any, task: TaskInTraining, piece: Piece, companion: Optimizer | None
    ) -> None:
        self.task, self.piece, self.companion = task, piece, companion
        self._strategy, self.model, self.optimizer = strategy, strategy.model, strategy.optimizer
        self.losses, copies = LossWatch(self.model.store, task.label), HostCopies()
        self._labels = TrainingLabels(task.label, strategy, copies.of)
        self._batch: int | None = None  # The number of batches so far, within an epoch.
        self._batches = 0
        self._progress: Progress | None = None  # Of the gradients that the optimizer has yet to apply.
        self._depth = 0  # An optimizer's hooks fire twice where a subclass's step calls its parent's.
        self._pace = Pace(strategy)
        self.limits = StepLimits({})
        self.protections: dict[Any, Protection] = {}
        self._usage = task.usage
        self._peak_rates = {p: rate for p, rate in peak_rates(self.optimizer).items() if p.requires_grad}
        self.profile: Tensors | None = None
        self.step: Step | None = None
        self.before_step: list[Callable[[], None]] = [self._prepare_state]
        self.after_step: list[Callable[[], None]] = [self._settle_state]
        self.scope = ExitStack()
        self.scope.callback(self.after_step.clear)  # Which may hold copies of the weights.
        self.scope.callback(self.before_step.clear)
        self.scope.callback(self._pace.restore)
        self.scope.callback(self.model.store.drop_if_untrained, task)
        self.scope.callback(self.losses.clear)
        self.scope.enter_context(self.model.routed_by(self))
        self.scope.enter_context(copies.watching(strategy))
        self.scope.enter_context(strategy.optimizer.register_step_pre_hook(partial(self._on_step, 1)))
        self.scope.enter_context(strategy.optimizer.register_step_post_hook(partial(self._on_step, -1)))

    def __call__(self, model: GatedModel, call: Call, labels: Any) -> Any:
        choose = self._labels.between_epochs if self._batch is None else self._labels.of_batch
        learns = model.net.training or torch.is_grad_enabled()  # A metric's call does neither.
        return model.answer(call, choose(model, call, labels), self.step if learns else None)

    def go_on_from(self, last: TaskRun) -> None:
        """Take over what was worked out for the last piece, as far as it still holds."""
        self.limits = last.limits
        trains_alike = last.optimizer is self.optimizer and last._peak_rates == self._peak_rates
        if trains_alike and last._usage is self._usage:
            self.protections = last.protections

    def begin_epoch(self) -> None:
        self._batch = 0

    def begin_step(self) -> None:
        strategy = self._strategy
        if not self._batch:  # By now every plugin has had its chance to replace the loader.
            usual = math.ceil(len(strategy.adapted_dataset) / strategy.train_mb_size)
            self._batches = length_hint(strategy.dataloader, usual)
        self._batch = (self._batch or 0) + 1
        # Batches whose gradients are accumulated share one progress, since the method sees only their sum.
        if self._progress is None or all(p.grad is None for p in self.model.method_state.parameters()):
            epoch = strategy.clock.train_exp_epochs + 1
            self._progress = self._over_pieces(
                Progress(self._batch, self._batches, epoch, strategy.train_epochs)
            )
        self.step = Step(self.task, self._progress)

    def end_step(self) -> None:
        self.step = None

    def end_epoch(self) -> None:
        self.step = self._batch = None
        self.losses.check()

    def _over_pieces(self, within: Progress) -> Progress:
        """A task that comes in pieces is one epoch of all their steps."""
        if self.piece.count == 1:
            return within
        step = (self.piece.number - 1) * within.steps + (within.epoch - 1) * within.batches + within.batch
        return Progress(step, self.piece.count * within.steps, 1, 1)

    def _on_step(self, change: int, *_: Any) -> None:
        self._depth += change
        # An interrupt can leave an earlier run's hooks behind.
        if self._depth == max(change, 0) and self.model.router is self:
            with torch.no_grad():
                for action in self.before_step if self._depth else self.after_step:
                    action()

    def _prepare_state(self) -> None:
        # A fused optimizer's step is called even where the loss scaler has found an overflow.
        if getattr(self.optimizer, "found_inf", False):
            return
        if (progress := self._progress) is not None:
            method, state = self.task.method, self.task.state
            method.before_step(state, progress)
            self._pace.scale(method.lr_factor(progress))
            method.own_step(state, progress, self._pace.share_of_peak())
            self.limits.before_step(progress.steps, taper(progress.done))
        if self.companion is not None:
            self.companion.step()
            self.companion.zero_grad()

    def _settle_state(self) -> None:
        self._pace.restore()
        self.limits.after_step()
        self.task.method.after_step(self.task.state)
        self._progress = None
