"""`GatedStrategy`: a method and its protection, assembled into an Avalanche strategy."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from avalanche.core import BasePlugin
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.evaluation import default_evaluator
from torch import Tensor, nn
from torch.optim import Optimizer

from adahat_avalanche._internal import checkpoints
from adahat_avalanche._internal.adapters.adapter import adapters_of
from adahat_avalanche._internal.adapters.saving import PluginStates
from adahat_avalanche._internal.callbacks import LeanCallbacks
from adahat_avalanche._internal.methods import HardAttention
from adahat_avalanche._internal.model import GatedModel, unwrapped
from adahat_avalanche._internal.plugins.fast_data import FastDataPlugin
from adahat_avalanche._internal.plugins.gradient_scaling import GradientScalingPlugin
from adahat_avalanche._internal.plugins.mask_regularization import MaskRegularizationPlugin
from adahat_avalanche._internal.plugins.protecting import ProtectingPlugin
from adahat_avalanche._internal.plugins.schedule_restart import ScheduleRestart
from adahat_avalanche._internal.plugins.task_gates import TaskGatesPlugin
from adahat_avalanche._internal.plugins.tasks import TaskPlugin, gated_model
from adahat_avalanche._internal.plugins.update_scaling import UpdateScalingPlugin
from adahat_avalanche._internal.precision import MixedPrecision
from adahat_avalanche._internal.protection.rules import AdjustmentRule, ConstantRule, LayerRule
from adahat_avalanche._internal.randomness import preserved_randomness
from adahat_avalanche._internal.structure.pretrained import submodule_names
from adahat_avalanche._internal.tasks.method import Method
from adahat_avalanche._internal.validation import BOOLEAN, number

Criterion = Callable[[Any, Any], Tensor]
type Evaluator = EvaluationPlugin | Callable[[], EvaluationPlugin] | None
CROSS_ENTROPY = nn.CrossEntropyLoss()
_NEGLIGIBLE_LOGIT = 20


class GatedStrategy(MixedPrecision, LeanCallbacks):
    """What the family has in common, and the strategy for a rule or a method of your own."""

    model: GatedModel
    _saved_while_ending: list[Callable[[], None]] | None = None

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
        peval_mode: str = "epoch",
        method: Method | None = None,
        rule: AdjustmentRule | LayerRule | None = None,
        s_max: float = 400.0,
        sparsity: float = 0.1,
        pretrained: bool | Iterable[str] | None = None,
        precision: str = "fp32",
        fast_data: bool = True,
        infer_tasks: bool | None = None,
        **base_kwargs: Any,
    ) -> None:
        """The arguments up to `peval_mode` are those of Avalanche's `Naive`, in their order.

        Args:
            method: What each task learns; by default the paper's gates.
            rule: How much of a protected weight's gradient gets through; by default none.
            s_max: The scale that the paper's gates reach at the end of each epoch.
            sparsity: The weight of the method's penalty, such as that on using free units: the paper's c.
            pretrained: Whose weights are kept: all parts, none or those named. By default, the trained ones.
            precision: "fp32", or "bf16" or "fp16" for autocast.
            fast_data: Serve whole batches where the data set allows it; see `FastDataPlugin`.
            infer_tasks: With True, each experience is a new task, and evaluation infers the task. With False,
                task labels are taken as they are. By default, tasks are inferred if the stream has no labels.
        """
        number(at_least=1).check("train_mb_size", train_mb_size)
        number(at_least=1).check("train_epochs", train_epochs)
        number(at_least=1).or_none().check("eval_mb_size", eval_mb_size)
        if not isinstance(model := unwrapped(model), GatedModel):
            model = GatedModel(model, pretrained=pretrained)
        elif pretrained is not None and model.pretrained_parts.names is None:
            model.pretrained_parts.names = submodule_names(model.net, pretrained)
        elif pretrained and not model.pretrained:
            raise ValueError("This GatedModel takes its network not to be pretrained. Build a new one.")
        if method is not None and s_max != HardAttention.s_max:
            raise ValueError("s_max is a setting of the default method. Give your method its own settings.")
        theirs = list(plugins or [])
        for plugin in theirs:
            if isinstance(plugin, TaskPlugin | MaskRegularizationPlugin | ProtectingPlugin):
                raise ValueError(
                    f"{type(self).__name__} has a {type(plugin).__name__} already. Set it with the "
                    "strategy's `s_max`, `sparsity` and `rule`."
                )
        BOOLEAN.or_none().check("infer_tasks", infer_tasks)
        self._tasks = TaskGatesPlugin(s_max) if method is None else TaskPlugin(method)
        self._tasks.infer_tasks = infer_tasks
        by_rule = rule is not None or method is None
        self.scaling = GradientScalingPlugin(rule or ConstantRule(0)) if by_rule else UpdateScalingPlugin()
        super().__init__(
            model=model,
            optimizer=optimizer,
            criterion=criterion,
            train_mb_size=train_mb_size,
            train_epochs=train_epochs,
            eval_mb_size=eval_mb_size,
            device=device,
            plugins=[
                self._tasks,  # First, so that the user's plugins see a task begun or finished.
                *([FastDataPlugin()] if fast_data else []),
                *theirs,
                *(ScheduleRestart(p.scheduler) for p in theirs if ScheduleRestart.needed_by(p)),
                MaskRegularizationPlugin(sparsity),
                self.scaling,
            ],
            evaluator=evaluator,
            eval_every=eval_every,
            peval_mode=peval_mode,
            precision=precision,
            **base_kwargs,
        )
        self._plugin_states = PluginStates()
        self._take_in_plugins()

    def save(self, path: str | os.PathLike[str], *, examples: bool | None = None) -> None:
        """Write a checkpoint. If that is interrupted, a file that was at `path` stays as it was.

        Args:
            examples: True includes the training examples in plugins' buffers, which a resumed run needs.
                False leaves them out, and so does the default, with a warning.
        """
        BOOLEAN.or_none().check("examples", examples)
        self._tasks.refresh(self)
        checkpoints.save(self, path, self._plugin_states.state(self, examples))
        if self._saved_while_ending is not None:
            self._saved_while_ending.append(lambda: self.save(path, examples=examples))

    def load(self, path: str | os.PathLike[str], *, examples: bool = True) -> None:
        """Go on from a checkpoint, with a strategy built as the saved one was.

        Args:
            examples: False empties plugins' buffers. Otherwise `train` refuses to go on if the checkpoint
                lacks the examples that they held.
        """
        BOOLEAN.check("examples", examples)
        if self.model.active_task is not None and self.model.store.version.transaction:
            raise RuntimeError(
                "A checkpoint cannot be loaded while a task trains. To go back to earlier weights within the "
                "task, use `strategy.model.load_state_dict`."
            )
        self._take_in_plugins()
        with self.model.store.closed() if self.model.has_gates else nullcontext():
            states = checkpoints.load(self, path)
        with preserved_randomness():
            self._plugin_states.restore(self, states, examples)

    def adopt(self, experience: Any, **kwargs: Any) -> None:
        """Take the trained network, with its own classifier, as this experience's finished task.

        Nothing is trained. Call it before `train`. `kwargs` go to the data loader, as in `eval`.
        """
        self._tasks.adopt(self, experience, kwargs)

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> dict[str, Any]:
        # Avalanche uses up a generator before it trains, and then trains nothing.
        listed = list(experiences) if isinstance(experiences, Iterator) else experiences
        self._take_in_plugins()
        for adapter in adapters_of(self):
            adapter.get_ready()
        # Its plugin holds the transaction too, but not through the callbacks of one that was put in front.
        with self.model.routed_by(None), self._tasks.transaction(self):
            self.is_training = True
            if not self.model.has_gates:  # Plugins may list the parameters as soon as training starts.
                for first in islice(listed if isinstance(listed, Iterable) else [listed], 1):
                    self._tasks.place_gates(self, first, kwargs)
            self._tasks.open(self)
            return super().train(listed, eval_streams, **kwargs)

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        self._take_in_plugins()
        with self.model.routed_by(self.model.router):  # An interrupt may come between two of its stages.
            return super().eval(exp_list, **kwargs)

    def eval_epoch(self, **kwargs: Any) -> None:
        with self.model.constant_weights():
            super().eval_epoch(**kwargs)

    def criterion(self) -> Tensor:
        if not getattr(self._criterion, "label_smoothing", 0) or self.mb_output.ndim != 2:
            return super().criterion()
        # Smoothing towards a fixed mask value would drag all logits down, so masked ones follow the mean.
        own = self.mb_output > self.model.store.network.mask_value
        mean = (self.mb_output * own).sum(1, keepdim=True) / own.sum(1, keepdim=True)
        return self._criterion(torch.where(own, self.mb_output, mean - _NEGLIGIBLE_LOGIT), self.mb_y)

    def _take_in_plugins(self) -> None:
        """Give each plugin its adapter, or refuse it. `plugins` and `model` may change at any time."""
        gated_model(self)
        adapters_of(self)
        self._plugin_states.watch(self)

    def _before_training_exp(self, **kwargs: Any) -> None:
        super()._before_training_exp(**kwargs)
        for adapter in adapters_of(self):
            adapter.warn_if_idle()

    def _after_training_exp(self, **kwargs: Any) -> None:
        # A plugin that saves here comes before the clock and the schedulers have ended the task.
        try:
            saves = self._saved_while_ending = []
            super()._after_training_exp(**kwargs)
        finally:
            self._saved_while_ending = None
        for save in saves:
            save()

    def make_optimizer(self, **kwargs: Any) -> None:
        """Nothing: `TaskPlugin` has enrolled the task, and what the user left out stays out."""
