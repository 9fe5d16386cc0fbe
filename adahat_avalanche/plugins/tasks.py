"""Take a gated model through each task: begin it, follow its steps, and commit it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import length_hint
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.distributed import DistributedHelper
from torch.optim import Optimizer

from adahat_avalanche.model import GatedModel
from adahat_avalanche.plugins import batches, profiling, streams
from adahat_avalanche.plugins.ending import when_training_ends
from adahat_avalanche.plugins.protecting import ProtectingPlugin
from adahat_avalanche.plugins.routing import EvaluationRouter, TaskRouter, TrainingRouter
from adahat_avalanche.protection import optimizers
from adahat_avalanche.protection.step_hooks import StepHooks
from adahat_avalanche.randomness import random_state, set_random_state
from adahat_avalanche.tasks import adoption
from adahat_avalanche.tasks.calibration import recalibrate
from adahat_avalanche.tasks.method import Method, Progress, described
from adahat_avalanche.tasks.sample import BatchSample
from adahat_avalanche.tasks.training import Step, TaskInTraining


class TaskPlugin(SupervisedPlugin):
    """Trains each task with `method`. It wraps `strategy.model` in a `GatedModel` if it is not one."""

    def __init__(self, method: Method, infer_tasks: bool | None = None) -> None:
        super().__init__()
        if not isinstance(method, Method):
            raise TypeError(f"method must be an instance of a Method subclass, not {method!r}.")
        described(method)  # Settings that cannot be saved fail now, and not after a task's training.
        self.method, self.infer_tasks = method, infer_tasks
        self._hooks = StepHooks(self._before_step, self._after_step)
        self._companion: Optimizer | None = None
        self._piece: streams.Piece | None = None  # Of the latest experience.
        self._options: dict[str, Any] = {}  # What `train` was given for its loader.
        self._progress: Progress | None = None  # Of the gradients that the optimizer has yet to apply.
        self._task: Any = None  # The `TaskInTraining` that it began.
        self._batch = 0
        self._outside_eval: tuple[Any, Any] = None, random_state()

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if DistributedHelper.is_distributed:
            raise RuntimeError("The HAT family does not support distributed training. Use one process.")
        when_training_ends(strategy, partial(self.release, strategy))
        if (model := self._model_of(strategy)).has_gates:
            model.store.open()
            model.store.declare_parameters(self.method)

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        model, experience = self._model_of(strategy), strategy.experience
        self.place_gates(strategy, experience, kwargs)
        model.store.open()
        piece = streams.Piece.of(experience, self._piece)
        labels_of = partial(batches.labels_of, strategy, options=kwargs)
        self._label, infers = streams.task_of(experience, piece, model, labels_of)
        if infers:
            profiling.require_profilable(strategy, piece.whole, kwargs)
            model.infers_tasks, strategy.experience = True, streams.with_task_label(experience, self._label)
        if model.active_task not in (None, self._label):  # It was left unfinished, and keeps what it learned.
            self._finish_as_it_stands(strategy, kwargs)
        self._piece, self._options, self._task = piece, kwargs, None

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        # This is the last callback before Avalanche looks for new parameters, and fails to group them.
        assert self._piece is not None
        model, optimizer, piece = strategy.model, strategy.optimizer, self._piece
        sample = self._first_batches(strategy, strategy.experience, strategy.adapted_dataset, kwargs)
        seen = (
            piece.whole
            if getattr(strategy.experience, "access_task_boundaries", False)
            else strategy.experience
        )
        classes = batches.classes_of(strategy, seen, sample, kwargs)
        optimizers.require_parameters_of(optimizer, model)
        optimizers.mark_task_owned([*model.store.network.head().values(), *model.method_state.parameters()])
        held, goes_on = optimizers.held(optimizer), piece.number > 1 and model.active_task == self._label
        trainable = [
            name for name, t in model.store.network.shared().items() if t in held and t.requires_grad
        ]
        self._task = model.store.begin(self._label, self.method, classes, sample[0][0], trainable)
        self._task.fingerprint = piece.fingerprint
        optimizers.enrol(optimizer, self._task.parameters)
        optimizers.prefer_fused(optimizer)
        if not goes_on:
            # Momentum from the last task would push on its weights, and Adam's scale would defeat the rates.
            optimizer.state.clear()
            self._companion = optimizers.companion_of(optimizer)
        strategy.optimized_param_id = None  # Avalanche's record of the parameters that were just replaced.
        model.loop.router = TaskRouter(self._label)

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._progress = None
        self._hooks.attach(strategy.optimizer)
        if not any(isinstance(plugin, ProtectingPlugin) for plugin in strategy.plugins):
            strategy.model.store.allow_forgetting()

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._batch, strategy.model.loop.router = 0, TrainingRouter(self._label, strategy)

    def before_forward(self, strategy: Any, **kwargs: Any) -> None:
        assert self._piece is not None
        if self._batch == 0:  # By now every plugin has had its chance to replace the loader.
            usual = math.ceil(len(strategy.adapted_dataset) / strategy.train_mb_size)
            self._batches = length_hint(strategy.dataloader, usual)
        self._batch += 1
        # Batches whose gradients are accumulated share one progress, since the method sees only their sum.
        if self._progress is None or all(p.grad is None for p in self._task.method_state.parameters()):
            batch = (self._piece.number - 1) * self._batches + self._batch
            epoch, epochs = strategy.clock.train_exp_epochs + 1, strategy.train_epochs
            self._progress = Progress(batch, self._piece.count * self._batches, epoch, epochs)
        strategy.model.dispatcher.step = Step(self._progress)

    def after_backward(self, strategy: Any, **kwargs: Any) -> None:
        if not math.isfinite(loss := strategy.loss.item()):
            strategy.model.store.roll_back()
            raise FloatingPointError(
                f"The loss became {loss} while training task {self._label}. The model is as it was before "
                "this task. Check the data for NaN, lower the learning rate, or clip the gradients."
            )

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        strategy.model.dispatcher.step = None

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        strategy.model.dispatcher.step, strategy.model.loop.router = None, TaskRouter(self._label)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        assert self._piece is not None
        self._hooks.detach()
        if self._piece.number >= self._piece.count:
            self._commit(strategy)

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        model = self._model_of(strategy)
        self._outside_eval = model.loop.router, random_state()  # Even a loader that does not shuffle draws.
        self.refresh(strategy)
        model.loop.router = EvaluationRouter(strategy)

    def after_eval_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self.place_gates(strategy, strategy.experience, kwargs)

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        strategy.model.loop.router, randomness = self._outside_eval
        set_random_state(randomness)

    def place_gates(self, strategy: Any, experience: Any, options: dict[str, Any]) -> None:
        """Discover the network's structure from a batch of this experience, unless that has been done."""
        if len(experience.dataset) == 0:
            raise ValueError("This experience has no examples. Leave it out of the stream.")
        if not (model := self._model_of(strategy)).has_gates:
            dataset = experience.dataset.train() if strategy.is_training else experience.dataset.eval()
            model.to(strategy.device).place_gates(
                self._first_batches(strategy, experience, dataset, options)[0][0]
            )

    def adopt(self, strategy: Any, experience: Any, options: dict[str, Any]) -> None:
        """Make the network, as it is, this experience's finished task."""
        self.place_gates(strategy, experience, options)
        model, piece = strategy.model, streams.Piece.of(experience, None)
        label, infers = streams.task_of(
            experience, piece, model, partial(batches.labels_of, strategy, options=options)
        )
        sample = self._first_batches(strategy, experience, experience.dataset.eval(), options)
        classes = batches.classes_of(strategy, experience, sample, options)
        adoption.adopt(model.store, label, classes, BatchSample(sample[0][0]).no_input(), piece.fingerprint)
        if infers:
            model.infers_tasks = True
        profiling.profile(strategy, experience, label, options)

    def refresh(self, strategy: Any) -> None:
        """Let an unfinished task be evaluated or saved as it would be stored now."""
        model = strategy.model
        task = model.store.version.training if model.has_gates else None
        if task is not None and task.refreshed_at != task.sample.steps:
            self._take_statistics(strategy, task, profile=bool(model.infers_tasks))
            task.refreshed_at = task.sample.steps

    def release(self, strategy: Any) -> None:
        """End the transaction and leave the optimizer alone, however `train` has ended."""
        self._hooks.detach()
        for plugin in strategy.plugins:
            if isinstance(plugin, ProtectingPlugin):
                plugin.release()
        strategy.model.loop.router = None
        if strategy.model.has_gates:
            strategy.model.dispatcher.step = None
            strategy.model.store.close()

    def _before_step(self) -> None:
        if self._progress is not None:
            self._task.method.before_step(self._task.state, self._progress)
        if self._companion is not None:
            self._companion.step()
            self._companion.zero_grad()

    def _after_step(self) -> None:
        self._task.method.after_step(self._task.state)
        self._progress = None

    def _finish_as_it_stands(self, strategy: Any, options: dict[str, Any]) -> None:
        store, experience = strategy.model.store, strategy.experience
        if not store.version.training.sample.batches:  # It was loaded, and checkpoints hold no examples.
            sample = self._first_batches(strategy, experience, experience.dataset.train(), options)
            store.version.training.sample.batches = [call for call, _ in sample]
        self._commit(strategy)

    def _commit(self, strategy: Any) -> None:
        store = strategy.model.store
        task = store.version.training
        store.require_sound(task)
        self._take_statistics(strategy, task, profile=True)
        store.commit(task)

    def _take_statistics(self, strategy: Any, task: TaskInTraining, profile: bool) -> None:
        recalibrate(task)
        if profile and self._piece is not None and task is self._task:  # Only then is its data at hand.
            profiling.profile(strategy, self._piece.whole, task.label, self._options)

    @staticmethod
    def _first_batches(
        strategy: Any, experience: Any, dataset: Any, options: dict[str, Any]
    ) -> list[batches.Batch]:
        size = strategy.train_mb_size if strategy.is_training else strategy.eval_mb_size
        if not (sample := batches.sample_batches(strategy, experience, dataset, max(size, 8), options)):
            raise ValueError(
                "This experience is too small for one batch. Leave it out, or pass drop_last=False."
            )
        return sample

    def _model_of(self, strategy: Any) -> GatedModel:
        if not isinstance(strategy.model, GatedModel):
            strategy.model = GatedModel(strategy.model).train(strategy.is_training)
        if self.infer_tasks is not None:
            strategy.model.infers_tasks = self.infer_tasks
        return strategy.model


@contextmanager
def evaluating(strategy: Any) -> Iterator[None]:
    """Within the block, a gated strategy's `forward` answers as it does in `eval`."""
    if not isinstance(model := strategy.model, GatedModel):
        yield
        return
    for plugin in strategy.plugins if model.infers_tasks else []:
        if isinstance(plugin, TaskPlugin):
            plugin.refresh(strategy)
    outer = model.loop.router
    try:
        model.loop.router = EvaluationRouter(strategy)
        yield
    finally:
        model.loop.router = outer
