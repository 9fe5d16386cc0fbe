"""Take a gated model through each task: begin it, follow its steps, and commit it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from adahat_avalanche._internal import processes
from adahat_avalanche._internal.model import GatedModel, unwrapped
from adahat_avalanche._internal.plugins import batches, fine_tuning, profiling, stages, streams
from adahat_avalanche._internal.plugins.data_parallel import join_data_parallel
from adahat_avalanche._internal.plugins.distributable import DistributablePlugin
from adahat_avalanche._internal.plugins.masked_logits import require_masks_unread
from adahat_avalanche._internal.plugins.pace import trained_by
from adahat_avalanche._internal.plugins.protecting import ProtectingPlugin
from adahat_avalanche._internal.plugins.routing import EvaluationRouter
from adahat_avalanche._internal.plugins.task_run import TaskRun
from adahat_avalanche._internal.protection import optimizers
from adahat_avalanche._internal.randomness import preserved_randomness
from adahat_avalanche._internal.tasks import adoption, beginning
from adahat_avalanche._internal.tasks.calibration import recalibrate
from adahat_avalanche._internal.tasks.method import Method, to_config
from adahat_avalanche._internal.tasks.sample import BatchSample
from adahat_avalanche._internal.tasks.training import TaskInTraining


class TaskPlugin(DistributablePlugin):
    """Trains each task with `method`. It wraps `strategy.model` in a `GatedModel` if it is not one."""

    def __init__(self, method: Method, infer_tasks: bool | None = None) -> None:
        super().__init__()
        if not isinstance(method, Method):
            raise TypeError(f"method must be an instance of a Method subclass, not {method!r}.")
        to_config(method)  # Settings that cannot be saved fail now, and not after a task's training.
        self.method, self.infer_tasks = method, infer_tasks
        self._piece: Any = None  # The latest experience's `streams.Piece`.
        self._run: Any = None  # Its `TaskRun`.

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        self.open(strategy)
        stages.hold(self.transaction(strategy), strategy, stages.TRAINING)

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self._end_run()
        self.place_gates(strategy, strategy.experience, kwargs)
        self.open(strategy)
        piece = self._piece_of(strategy, strategy.experience, self._piece, kwargs)
        if not processes.all_agree((piece.label, piece.fingerprint, strategy.model.tasks)):
            raise ValueError(
                "The processes differ in this experience's data, or in their finished tasks. Build the "
                "benchmark from one seed in all of them, and load the same checkpoint in each."
            )
        if strategy.model.infers_tasks:
            strategy.experience = streams.with_task_label(strategy.experience, piece.label)
        if strategy.model.active_task not in (None, piece.label):
            self._commit_unfinished(strategy, kwargs)
        self._piece = piece

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        # This is the last callback before Avalanche looks for new parameters, and fails to group them.
        model, optimizer, piece, last = strategy.model, strategy.optimizer, self._piece, self._run
        optimizers.require_parameters_of(optimizer, model)
        optimizers.mark_task_owned([*model.store.network.head().values(), *model.method_state.parameters()])
        goes_on = piece.number > 1 and model.active_task == piece.label
        is_new = piece.label not in model.known_train_tasks_labels
        is_ready = (
            goes_on and last and last.task is model.store.version.training and piece.follows(last.piece)
        )
        task = last.task if is_ready else self._begin(strategy, kwargs)
        optimizers.enrol(optimizer, task.parameters)
        optimizers.prefer_fused(optimizer)
        if not goes_on:
            # Momentum from the last task would push on its weights, and Adam's scale would defeat the rates.
            optimizer.state.clear()
        companion = last.companion if goes_on and last else optimizers.companion_of(optimizer)
        strategy.optimized_param_id = None  # Avalanche's record of the parameters that were just replaced.
        self._run = TaskRun(strategy, task, piece, companion)
        model.forget_listeners.add(self)
        if is_ready:
            self._run.go_on_from(last)
        else:
            fine_tuning.start(strategy, self._run, is_new)

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if not any(isinstance(plugin, ProtectingPlugin) for plugin in strategy.plugins):
            strategy.model.store.unfreeze_claimed()

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._run.begin_epoch()

    def before_forward(self, strategy: Any, **kwargs: Any) -> None:
        self._run.begin_step()

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        if self._run.task.sample.steps == 1:
            require_masks_unread(strategy, self._run.task)

    def after_backward(self, strategy: Any, **kwargs: Any) -> None:
        self._run.losses.add(strategy.loss)

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        self._run.end_step()

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._run.end_epoch()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if self._piece.number >= self._piece.count:
            self._commit(strategy)

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        gated_model(strategy)
        join_data_parallel(strategy)
        self.refresh(strategy)
        stages.hold(self.evaluation(strategy), strategy, stages.EVALUATION)

    def after_eval_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self.place_gates(strategy, strategy.experience, kwargs)

    def open(self, strategy: Any) -> None:
        """Open the model's transaction, unless it is open or the model has yet to see a batch."""
        join_data_parallel(strategy)
        if (model := gated_model(strategy)).has_gates and model.store.version.transaction is None:
            if not model.known_train_tasks_labels:
                processes.align(model)
            model.store.open()
            beginning.declare_parameters(model.store, self.method)

    @contextmanager
    def transaction(self, strategy: Any) -> Iterator[None]:
        """Close the transaction and leave the optimizer alone, however the block ends."""
        try:
            yield
        finally:
            self._end_run()
            if strategy.model.has_gates:
                strategy.model.store.close()

    @contextmanager
    def evaluation(self, strategy: Any) -> Iterator[None]:
        """Within the block, the strategy's `forward` answers as in `eval`, and no random draw lasts."""
        with (
            preserved_randomness(),
            strategy.model.routed_by(EvaluationRouter(strategy, self.infers(strategy))),
        ):
            yield

    def infers(self, strategy: Any) -> bool:
        """Whether evaluation infers the task."""
        return bool(strategy.model.infers_tasks if self.infer_tasks is None else self.infer_tasks)

    def place_gates(self, strategy: Any, experience: Any, options: dict[str, Any]) -> None:
        """Discover the network's structure from a batch of this experience, unless that has been done."""
        if len(experience.dataset) == 0:
            raise ValueError("This experience has no examples. Leave it out of the stream.")
        if not (model := gated_model(strategy)).has_gates:
            dataset = experience.dataset.train() if strategy.is_training else experience.dataset.eval()
            model.to(strategy.device)
            model.place_gates(batches.first_batches(strategy, experience, dataset, options)[0][0])

    def adopt(self, strategy: Any, experience: Any, options: dict[str, Any]) -> None:
        """Make the network, as it is, this experience's finished task."""
        self.place_gates(strategy, experience, options)
        piece = self._piece_of(strategy, experience, None, options)
        sample = batches.first_batches(strategy, experience, experience.dataset.eval(), options)
        classes = batches.classes_of(strategy, experience, sample, options)
        empty_batch = BatchSample(sample[0][0]).empty_batch()
        adoption.adopt(strategy.model.store, piece.label, classes, empty_batch, piece.fingerprint)
        profiling.profile(strategy, piece)

    def refresh(self, strategy: Any) -> None:
        """Let an unfinished task be evaluated or saved as it would be stored now."""
        task = strategy.model.store.version.training if strategy.model.has_gates else None
        if self._run is not None:
            self._run.losses.check()
        if task is not None and task.refreshed_at != task.sample.steps:
            self._take_statistics(strategy, profile=self.infers(strategy))
            task.refreshed_at = task.sample.steps

    def forget(self, task: int) -> None:
        if self._run is not None:
            self._run.protections = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}  # Its hooks are on this optimizer, and on no copy.

    def _piece_of(
        self, strategy: Any, experience: Any, previous: Any, options: dict[str, Any]
    ) -> streams.Piece:
        """The experience with its task's label. The model notes whether its tasks are inferred."""
        model, piece = strategy.model, streams.Piece.of(experience, previous, options)
        if self.infer_tasks is not None:
            model.infers_tasks = self.infer_tasks
        labels_of = partial(batches.labels_of, strategy, options=options)
        label, infers = streams.task_of(experience, piece, model, labels_of)
        if infers:
            profiling.require_profilable(strategy, piece)
            model.infers_tasks = True
        return replace(piece, label=label)

    def _begin(self, strategy: Any, options: dict[str, Any]) -> TaskInTraining:
        store, experience, piece = strategy.model.store, strategy.experience, self._piece
        sample = batches.first_batches(strategy, experience, strategy.adapted_dataset, options)
        classes = batches.classes_of(
            strategy, piece.whole if piece.shows_whole else experience, sample, options
        )
        trained = trained_by(strategy.optimizer)
        trainable = [name for name, tensor in store.network.shared().items() if tensor in trained]
        task = beginning.begin(store, piece.label, self.method, classes, sample[0][0], trainable)
        task.fingerprint = piece.fingerprint
        return task

    def _end_run(self) -> None:
        if self._run is not None:
            self._run.scope.close()

    def _commit_unfinished(self, strategy: Any, options: dict[str, Any]) -> None:
        """A task that was cut short keeps what it has learned."""
        sample, experience = strategy.model.store.version.training.sample, strategy.experience
        if not sample.batches:  # It was loaded, and checkpoints hold no examples.
            first = batches.first_batches(strategy, experience, experience.dataset.train(), options)
            sample.batches = [call for call, _ in first]
        self._commit(strategy)

    def _commit(self, strategy: Any) -> None:
        def take_statistics() -> None:
            self._take_statistics(strategy, profile=True)
            processes.align(strategy.model)  # Running statistics follow each process's own batches.

        processes.align(strategy.model)  # A plugin may have stepped differently in each.
        strategy.model.store.commit(take_statistics, processes.as_in_first)
        if self._run is not None:  # Or these copies would outlive `forget`.
            self._run.profile, self._run.protections, self._run.task.profile = None, {}, {}

    def _take_statistics(self, strategy: Any, profile: bool) -> None:
        recalibrate(task := strategy.model.store.version.training)
        if profile and self._run is not None and task is self._run.task:  # Only then is its data at hand.
            self._run.profile = profiling.profile(strategy, self._run.piece, self._run.profile)


def gated_model(strategy: Any) -> GatedModel:
    strategy.model = unwrapped(strategy.model)
    if not isinstance(strategy.model, GatedModel):
        strategy.model = GatedModel(strategy.model).train(strategy.is_training)
    return strategy.model


@contextmanager
def evaluating(strategy: Any) -> Iterator[None]:
    """Within the block, a strategy's `forward` answers as it does in `eval`, whether or not it is gated."""
    plugin = next((p for p in strategy.plugins if isinstance(p, TaskPlugin)), None)
    if plugin is not None and plugin.infers(strategy):
        plugin.refresh(strategy)
    with nullcontext() if plugin is None else plugin.evaluation(strategy):
        yield
