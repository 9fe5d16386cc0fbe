"""Follows a strategy's training and evaluation, and keeps the accuracies that the paper's scores need."""

import copy
import math
from abc import abstractmethod
from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training import JointTraining
from torch import Tensor

from adahat_avalanche._internal.data import distinct
from adahat_avalanche._internal.metrics.publishing import publish

# An experience's number in its stream, then its task labels. Its twin in another stream has the same.
Task = tuple[int, ...]


class AccuracyScore(PluginMetric[float | None]):
    """A score of the accuracy matrix, logged after each evaluation at which all that it needs is known."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    @abstractmethod
    def score(self, stream: str) -> float | None:
        """The score on `stream`. It is None or NaN while undefined, or short of an accuracy."""

    def matrix(self, stream: str, tasks: list[Task]) -> list[list[float]]:
        """The accuracy matrix of `tasks`, with NaN for all but the known diagonal and last row."""
        when_learned, now = self.when_learned.get(stream, {}), self.now.get(stream, {})
        rows = [[math.nan] * n + [when_learned.get(task, math.nan)] for n, task in enumerate(tasks[:-1])]
        return [*rows, [now.get(task, math.nan) for task in tasks]]

    def result(self) -> float | None:
        """The score at the last evaluation, if there was one."""
        return self._result

    def reset(self) -> None:
        self.tasks: list[Task] = []
        self.latest: list[Task] = []  # What the last training learned: one task, unless it was joint.
        self.trainings = 0
        # By stream: each task's accuracy right after its training, and under the present weights.
        self.when_learned: dict[str, dict[Task, float]] = {}
        self.now: dict[str, dict[Task, float]] = {}
        self._result: float | None = None

    def state_dict(self) -> dict[str, Any]:
        names = "tasks", "latest", "trainings", "when_learned", "now"
        return copy.deepcopy({name: getattr(self, name) for name in names})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        for name in self.state_dict():
            setattr(self, name, copy.deepcopy(state[name]))

    def before_training(self, strategy: Any) -> None:
        if strategy.clock.train_exp_counter == 0:  # The evaluator may have served another strategy.
            self.reset()

    def before_training_exp(self, strategy: Any) -> None:
        experiences = strategy._experiences if isinstance(strategy, JointTraining) else [strategy.experience]
        self.latest = [_task_of(experience) for experience in experiences]
        self.tasks += [task for task in self.latest if task not in self.tasks]
        self._weights_change()

    def before_training_epoch(self, strategy: Any) -> None:
        self._weights_change()  # Early stopping goes back to its best weights here.

    def before_training_iteration(self, strategy: Any) -> None:
        self._weights_change()

    def after_training_exp(self, strategy: Any) -> None:
        self.trainings += 1
        self.now.clear()  # Plugins consolidate the model here.

    def before_eval(self, strategy: Any) -> None:
        self._evaluated_streams: dict[str, None] = {}

    def before_eval_exp(self, strategy: Any) -> None:
        self._correct: Tensor | int = 0
        self._examples = 0

    def after_eval_iteration(self, strategy: Any) -> None:
        self._correct += (_classes(strategy.mb_output) == _classes(strategy.mb_y)).sum()
        self._examples += len(strategy.mb_y)

    def after_eval_exp(self, strategy: Any) -> None:
        stream, task = strategy.experience.origin_stream, _task_of(strategy.experience)
        self._evaluated_streams[stream.name] = None
        holds_all_tasks = stream.name == "test" and getattr(stream.benchmark, "complete_test_set_only", False)
        if self._examples and not holds_all_tasks:
            accuracy = int(self._correct) / self._examples
            self.now.setdefault(stream.name, {})[task] = accuracy
            if task in self.latest:
                self.when_learned.setdefault(stream.name, {})[task] = accuracy

    def after_eval(self, strategy: Any) -> list[MetricValue]:
        saw_every_task = self.tasks and self.trainings >= strategy.clock.train_exp_counter
        values = []
        for stream in self._evaluated_streams:
            score = self.score(stream) if saw_every_task else None
            self._result = None if score is None or math.isnan(score) else score
            values += publish(self, strategy, f"{self}/eval_phase/{stream}_stream", self._result)
        return values

    def __str__(self) -> str:
        return type(self).__name__

    def _weights_change(self) -> None:
        self.now.clear()
        for accuracies in self.when_learned.values():
            for task in self.latest:
                accuracies.pop(task, None)


def _task_of(experience: Any) -> Task:
    experience = getattr(experience, "as_given", experience)  # Where tasks are inferred, it is relabelled.
    experience = getattr(experience, "origin_experience", experience)  # An online stream cuts a task up.
    if experience is None:  # It blends tasks, so no other stream holds its twin.
        return ()
    return (experience.current_experience, *distinct(getattr(experience.dataset, "targets_task_labels", [])))


def _classes(values: Tensor) -> Tensor:
    return values.argmax(1) if values.ndim > 1 else values
