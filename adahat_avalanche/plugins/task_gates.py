"""Take a gated model through each task: begin, anneal, finish."""

import math
import warnings
from itertools import chain
from typing import Any

from avalanche.distributed import DistributedHelper
from torch import Tensor
from torch.optim import Optimizer

from adahat_avalanche.arguments import require_between
from adahat_avalanche.equations import EMBEDDING_LIMIT, annealed_scale, gradient_compensation
from adahat_avalanche.gating import GatedModel
from adahat_avalanche.gating.ration import Ration
from adahat_avalanche.plugins import task_labels
from adahat_avalanche.plugins.optimizers import enrol_task, head_group, prefer_fused
from adahat_avalanche.plugins.step_hooks import StepHooks
from adahat_avalanche.randomness import preserved_randomness, random_state, set_random_state

_PROFILED_EXAMPLES = 1024


class TaskGatesPlugin(StepHooks):
    """Learns a task's gates (Eq. 1) with HAT's annealing and gradient compensation, and stores them.

    It wraps `strategy.model` in a `GatedModel` if it is not one. The other plugins add it to a strategy
    that lacks it; add it yourself to set `s_max`.

    Args:
        s_max: The scale that the gates reach at the end of each epoch.
    """

    infers_tasks = False  # Only a strategy that runs the model without task labels can set it.

    def __init__(self, s_max: float = 400.0) -> None:
        super().__init__()
        require_between("s_max", s_max, 1, math.inf)
        self.s_max = s_max
        self._head_group: int | None = None
        self._head: list[Tensor] = []
        self._dataset: Any = None  # Of the task in training.
        self._inputs: Tensor | None = None
        self._profiled = False
        self._batch = self._batches = 0
        self._random_state = random_state()  # It may join a strategy during `before_eval`.

    @classmethod
    def join(cls, strategy: Any) -> None:
        """Add a plugin of this class to a strategy that has none."""
        if not any(isinstance(plugin, cls) for plugin in strategy.plugins):
            strategy.plugins = [cls(), *strategy.plugins]  # A new list: Avalanche is walking the old one.

    def prepare(self, strategy: Any, experience: Any) -> int:
        """Check a training experience, place the gates if they are not yet there, and return its task."""
        if DistributedHelper.is_distributed:
            raise RuntimeError("The HAT family does not support distributed training. Use one process.")
        if len(experience.dataset) == 0:
            raise ValueError("This experience has no examples to train on. Leave it out of the stream.")
        model = self._gated_model(strategy)
        if self.infers_tasks:
            task_labels.require_evaluable(experience.dataset)
            task = max(model.known_train_tasks_labels, default=-1) + 1
            if model.active_task is not None and (
                self._dataset is None or self._dataset is experience.dataset
            ):
                task = model.active_task  # It was interrupted, and goes on.
        else:
            task = task_labels.task_to_train(experience)
            if not model.finished:
                task_labels.require_task_labels(experience)
        self._place_gates(strategy, experience.dataset.train())
        return task

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        self._gated_model(strategy).settle()

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        # This is the last callback before Avalanche looks for new parameters, and fails to group them.
        task = self.prepare(strategy, strategy.experience)
        model = self.model = strategy.model
        if self._head_group is None:
            self._head_group = head_group(strategy.optimizer, model)
        retired = list(chain(self._head, *model.backbone.heads.weights_and_biases()))
        if model.active_task not in (None, task):
            self._finish(strategy)  # It was interrupted, and keeps what it had learned.
        self._dataset, self._profiled = strategy.experience.dataset, False
        self._inputs = task_labels.probe_inputs(strategy)
        model.begin_task(
            task, task_labels.classes_in(strategy.adapted_dataset), self._ration(strategy.optimizer)
        )
        self._head = enrol_task(strategy.optimizer, model, self._head_group, retired)
        prefer_fused(strategy.optimizer)
        strategy.optimized_param_id = None  # Avalanche's record of the heads that were just replaced.

    def _ration(self, optimizer: Optimizer) -> Ration | None:
        """The units that a new task may use, if not all."""
        return None

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._batch = 0

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        if self._batch == 0:  # By now every plugin has had its chance to replace the loader.
            self._batches = len(strategy.dataloader)
        self._batch += 1
        self.model.scale = annealed_scale(self._batch, self._batches, self.s_max)

    def before_forward(self, strategy: Any, **kwargs: Any) -> None:
        self.model.step_gates = None
        self.model.step_gates = self.model.gates()

    def after_backward(self, strategy: Any, **kwargs: Any) -> None:
        self.model.step_gates = self.model.gates().detach()
        if not math.isfinite(loss := strategy.loss.item()):
            task = self.model.active_task
            self.model.abandon_task()
            raise FloatingPointError(
                f"The loss became {loss} while training task {task}. The model is as it was before this "
                "task. Check the data for NaN, lower the learning rate, or clip the gradients."
            )

    def pre_step(self, optimizer: Optimizer) -> None:
        embedding = self.model.embedding
        if embedding.grad is not None:
            embedding.grad *= gradient_compensation(embedding.detach(), self.model.scale, self.s_max)

    def post_step(self, optimizer: Optimizer) -> None:
        self.model.embedding.detach().clamp_(-EMBEDDING_LIMIT, EMBEDDING_LIMIT)

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        self.model.step_gates, self._profiled = None, False

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super().after_training_exp(strategy)
        self._finish(strategy)

    def _finish(self, strategy: Any) -> None:
        task = self.model.active_task
        # Of a task that was interrupted under another strategy, this one has no inputs.
        self.model.finish_task(task_labels.probe_inputs(strategy) if self._inputs is None else self._inputs)
        self._profile(strategy, task)
        self._dataset = self._inputs = None

    def profile_as_it_stands(self, strategy: Any) -> None:
        """Let the task in training be inferred too, for an evaluation in the middle of it."""
        if strategy.model.active_task is not None and not self._profiled:
            self._profile(strategy, strategy.model.active_task)

    def _profile(self, strategy: Any, task: int) -> None:
        self._profiled = True
        if self._dataset is None:
            return
        try:
            with preserved_randomness(), self.model.constant_weights():
                batch_size = max(strategy.train_mb_size, strategy.eval_mb_size, task_labels.PROBED_EXAMPLES)
                sample = task_labels.sample_batches(self._dataset, _PROFILED_EXAMPLES, batch_size)
                self.model.profile_task(task, sample, brief=not self.infers_tasks)
        except Exception as error:
            if self.infers_tasks:
                raise
            # Training with labels needs no evaluation transform on the training set, so it goes on.
            warnings.warn(
                f"infer_task will not know task {task}: its data failed with {error!r}.", stacklevel=2
            )

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._random_state = random_state()  # Even a loader that does not shuffle draws a seed.

    def after_eval_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        dataset, model = strategy.adapted_dataset, self._gated_model(strategy)
        if len(dataset) == 0:
            raise ValueError("This experience has no examples to evaluate. Leave it out of the stream.")
        self._place_gates(strategy, dataset)
        tasks = [0] if self.infers_tasks else task_labels.tasks_in(dataset)
        model.await_tasks(tasks, max(task_labels.classes_in(dataset)) + 1)

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        set_random_state(self._random_state)

    @staticmethod
    def _place_gates(strategy: Any, dataset: Any) -> None:
        if not strategy.model.has_gates:
            strategy.model.place_gates(task_labels.sample_inputs(dataset, task_labels.PROBED_EXAMPLES // 3))

    @staticmethod
    def _gated_model(strategy: Any) -> GatedModel:
        if not isinstance(strategy.model, GatedModel):
            strategy.model = GatedModel(strategy.model).train(strategy.is_training)
        return strategy.model
