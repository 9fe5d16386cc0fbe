"""`GatedStrategy`: the plugins of the HAT family, assembled into an Avalanche strategy."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, TypeAlias

import torch
from avalanche.core import BasePlugin
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.evaluation import default_evaluator
from torch import Tensor, nn
from torch.optim import Optimizer

from adahat_avalanche import checkpoints
from adahat_avalanche.arguments import require_between
from adahat_avalanche.callbacks import LeanCallbacks
from adahat_avalanche.gating import GatedModel
from adahat_avalanche.plugins.fast_data import FastDataPlugin
from adahat_avalanche.plugins.gradient_scaling import GradientScalingPlugin
from adahat_avalanche.plugins.mask_regularization import MaskRegularizationPlugin
from adahat_avalanche.plugins.rates import RatePlugin
from adahat_avalanche.plugins.schedule_restart import ScheduleRestart
from adahat_avalanche.plugins.task_gates import TaskGatesPlugin
from adahat_avalanche.precision import MixedPrecision
from adahat_avalanche.rules import (
    AdjustmentRule,
    ConstantRule,
)

Criterion = Callable[[Tensor, Tensor], Tensor]
Evaluator: TypeAlias = EvaluationPlugin | Callable[[], EvaluationPlugin] | None
CROSS_ENTROPY = nn.CrossEntropyLoss()


class GatedStrategy(MixedPrecision, LeanCallbacks):
    """What the family has in common, and the strategy for a rule of your own.

    It takes all of `Naive`'s arguments, in their order, and these:

    Args:
        rule: How much of a protected weight's gradient gets through; by default none.
        s_max: The scale that the gates reach at the end of each epoch.
        sparsity: The weight of the penalty on using free units, the paper's c.
        pretrained: Keep what the network already knows; see `GatedModel`.
        precision: "fp32", or "bf16" or "fp16" for autocast.
        fast_data: Serve whole batches where the data set allows it; see `FastDataPlugin`.
        infer_tasks: Do without task labels: each experience is a new task, and evaluation infers the task.
    """

    default_rule: ClassVar[AdjustmentRule] = ConstantRule(0)
    model: GatedModel
    _saved_while_ending: list[str | os.PathLike[str]] | None = None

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
        rule: AdjustmentRule | None = None,
        s_max: float = 400.0,
        sparsity: float = 0.1,
        pretrained: bool | Iterable[str] = False,
        precision: str = "fp32",
        fast_data: bool = True,
        infer_tasks: bool = False,
        **base_kwargs: Any,
    ) -> None:
        require_between("train_mb_size", train_mb_size, 1, float("inf"))
        require_between("train_epochs", train_epochs, 1, float("inf"))
        require_between(
            "eval_mb_size", train_mb_size if eval_mb_size is None else eval_mb_size, 1, float("inf")
        )
        if not isinstance(model, GatedModel):
            model = GatedModel(model, pretrained=pretrained)
        elif pretrained and not model.pretrained:
            raise ValueError("This GatedModel was built without `pretrained=True`. Pass it there instead.")
        theirs = list(plugins or [])
        for plugin in theirs:
            if isinstance(plugin, TaskGatesPlugin | MaskRegularizationPlugin | RatePlugin):
                raise ValueError(
                    f"{type(self).__name__} has a {type(plugin).__name__} already. Set it with the "
                    "strategy's `s_max`, `sparsity` and `rule`."
                )
        self._gates, self.scaling = self._gates_and_scaling(s_max, rule)
        self._gates.infers_tasks = infer_tasks
        super().__init__(
            model=model,
            optimizer=optimizer,
            criterion=criterion,
            train_mb_size=train_mb_size,
            train_epochs=train_epochs,
            eval_mb_size=eval_mb_size,
            device=device,
            plugins=[
                self._gates,  # First, so that the user's plugins see a task begun or finished.
                *([FastDataPlugin()] if fast_data else []),
                *theirs,
                *(ScheduleRestart(p.scheduler) for p in theirs if ScheduleRestart.needed_by(p)),
                MaskRegularizationPlugin(sparsity),
                self.scaling,
            ],
            evaluator=evaluator,
            eval_every=eval_every,
            precision=precision,
            **base_kwargs,
        )

    def _gates_and_scaling(
        self, s_max: float, rule: AdjustmentRule | None
    ) -> tuple[TaskGatesPlugin, RatePlugin]:
        return TaskGatesPlugin(s_max), GradientScalingPlugin(self.default_rule if rule is None else rule)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint. If that is interrupted, a file that was at `path` stays as it was."""
        checkpoints.save(self, path)
        if self._saved_while_ending is not None:
            self._saved_while_ending.append(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint, with a strategy built as the saved one was."""
        checkpoints.load(self, path)

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> dict[str, Any]:
        # Avalanche uses up a generator before it trains, and then trains nothing.
        listed = list(experiences) if isinstance(experiences, Iterator) else experiences
        if not self.model.has_gates:  # Plugins may list the parameters as soon as training starts.
            for first in islice(listed if isinstance(listed, Iterable) else [listed], 1):
                self._gates.prepare(self, first)
        return super().train(listed, eval_streams, **kwargs)

    def eval_epoch(self, **kwargs: Any) -> None:
        with self.model.constant_weights():
            super().eval_epoch(**kwargs)

    def logits(self) -> Tensor:
        task: Any = self.model.active_task
        if not self._gates.infers_tasks:
            # Avalanche drops the task labels on experiences without the attribute, such as validation splits.
            task = self.mb_task_id
        elif not self.is_training:
            self._gates.profile_as_it_stands(self)
            task = "infer"
        with self.model.backbone.quick_kernels():
            return self.model(self.mb_x, task)

    def criterion(self) -> Tensor:
        if getattr(self._criterion, "label_smoothing", 0):
            return self._criterion(self.model.backbone.heads.for_smoothing(self.mb_output), self.mb_y)
        return super().criterion()

    def _after_training_exp(self, **kwargs: Any) -> None:
        # A plugin that saves here comes before the clock and the schedulers have ended the task.
        paths = self._saved_while_ending = []
        try:
            super()._after_training_exp(**kwargs)
        finally:
            self._saved_while_ending = None
        for path in paths:
            self.save(path)

    def make_optimizer(self, **kwargs: Any) -> None:
        """Nothing: `TaskGatesPlugin` has enrolled the task, and what the user left out stays out."""
