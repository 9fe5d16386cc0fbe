"""Are the examples that were learned quickly the ones that are remembered?"""

from collections.abc import Iterable
from typing import Any

import torch
from avalanche.models import TrainEvalModel
from torch import Tensor

from adahat_avalanche._internal.diagnostics.plugin import DiagnosticPlugin
from adahat_avalanche._internal.diagnostics.records import TaskSpeed
from adahat_avalanche._internal.diagnostics.samples import Sample, Sampler, observing


class LearningSpeedPlugin(DiagnosticPlugin[TaskSpeed]):
    """Gives each example a learning speed: the share of its task's epochs at whose end it was right.

    Args:
        stream: The examples to follow: the benchmark's training stream, or its test stream.
        sample_size: The most examples to follow in each task.
        batch_size: The most examples in one forward pass.
        seed: Chooses the sample.
    """

    _saved = ("_epochs", "_epochs_right", "_learned")

    def __init__(
        self, stream: Iterable[Any], *, sample_size: int = 2000, batch_size: int = 256, seed: int = 0
    ) -> None:
        self._sampler = Sampler("stream", stream, sample_size, batch_size, seed)
        super().__init__(self._sampler)
        self._epochs: dict[int, int] = {}
        self._epochs_right: dict[int, Tensor] = {}
        self._learned: dict[int, Tensor] = {}
        self._held: dict[int, Sample] = {}

    def speeds(self, task: int) -> dict[int, float]:
        """The speed of each sampled example of a task, by its position in the experience's data set."""
        if not self._epochs.get(task):
            trained = [task for task, epochs in self._epochs.items() if epochs]
            raise ValueError(f"No epoch of task {task} has been seen. The tasks with one are {trained}.")
        counts = zip(self._sample(task).positions, self._epochs_right[task].tolist(), strict=True)
        return {position: count / self._epochs[task] for position, count in counts}

    def after_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        with observing(strategy.model):
            if isinstance(strategy.model, TrainEvalModel):
                # iCaRL's class means come only after the last epoch. This picks its other classifier.
                strategy.model.training = True
            for task in self._latest:
                self._epochs_right[task] += self._sample(task).right(strategy)
                self._epochs[task] += 1

    def _switch(self, strategy: Any, ended: list[int]) -> None:
        self._learned |= {task: self._sample(task).right(strategy) for task in ended}
        self._held = {}
        for task in self._latest:
            self._epochs[task] = 0
            self._epochs_right[task] = torch.zeros(len(self._sample(task).positions), dtype=torch.int32)

    def _record(self, strategy: Any, task: int) -> TaskSpeed:
        right = self._sample(task).right(strategy)
        learned = right if task in self._latest else self._learned[task]
        speed, bins = self._epochs_right[task], self._epochs[task] + 1
        groups = speed, speed[learned], speed[learned & right]
        return TaskSpeed(task, *(group.bincount(minlength=bins).tolist() for group in groups))

    def _sample(self, task: int) -> Sample:
        sample = self._held.get(task) or self._sampler.draw(task)
        if task in self._latest:  # An earlier task's is seldom needed, and would fill the memory.
            self._held[task] = sample
        return sample
