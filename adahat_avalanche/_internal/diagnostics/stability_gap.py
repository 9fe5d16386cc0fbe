"""How far do earlier tasks drop while a new one is learned? De Lange et al. call it the stability gap."""

from collections.abc import Iterable
from typing import Any

from adahat_avalanche._internal.diagnostics.plugin import DiagnosticPlugin
from adahat_avalanche._internal.diagnostics.records import TaskCurve
from adahat_avalanche._internal.diagnostics.samples import Sample, Sampler, observing, share_of
from adahat_avalanche._internal.validation import whole_number

# A drop can come and go in the first steps after a switch, so tests begin dense: 1, 2, 3, 4, 6, 8, 11...
_THINNING_STEPS = frozenset(round(2 ** (half / 2)) for half in range(80))


class StabilityGapPlugin(DiagnosticPlugin[TaskCurve]):
    """Tests earlier tasks between the training steps of a new one.

    Args:
        stream: The examples to test on, usually the benchmark's test stream.
        every: The steps between tests. By default they come at steps 1, 2, 3, 4, 6, 8, 11, 16... of a task.
        max_tasks: The most earlier tasks to follow through one task's training: the previous one, and those
            that have gone untested for longest. None follows all, at a cost that grows with their number.
        sample_size: The most examples to test in each task.
        batch_size: The most examples in one forward pass.
        seed: Chooses the sample.
    """

    _saved = ("_curves", "_followed", "_step", "_switch_step")

    def __init__(
        self,
        stream: Iterable[Any],
        *,
        every: int | None = None,
        max_tasks: int | None = 4,
        sample_size: int = 500,
        batch_size: int = 256,
        seed: int = 0,
    ) -> None:
        self._sampler = Sampler("stream", stream, sample_size, batch_size, seed)
        super().__init__(self._sampler)
        self.every = whole_number().or_none().check("every", every)
        self.max_tasks = whole_number().or_none().check("max_tasks", max_tasks)
        self._curves: dict[int, dict[int, float]] = {}
        self._followed: list[int] = []
        self._step = self._switch_step = 0
        self._held: dict[int, Sample] = {}

    def after_training_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._step += 1
        since = self._step - self._switch_step
        if self._followed and (since % self.every == 0 if self.every else since in _THINNING_STEPS):
            with observing(strategy.model):
                self._test(strategy, self._followed)

    def _switch(self, strategy: Any, ended: list[int]) -> None:
        self._curves |= {task: {} for task in ended}
        self._test(strategy, self._followed)
        # A task that has just ended has no test yet, and so comes first.
        waiting = sorted(self._earlier, key=lambda task: max(self._curves[task], default=-1))
        followed = waiting[: self.max_tasks]
        self._test(strategy, {*ended, *followed} - {*self._followed})
        self._followed, self._switch_step = followed, self._step

    def _record(self, strategy: Any, task: int) -> TaskCurve:
        before = {} if task in self._latest else self._curves[task]
        curve = before | {self._step: self._accuracy(strategy, task)}
        return TaskCurve(task, list(curve), list(curve.values()))

    def _test(self, strategy: Any, tasks: Iterable[int]) -> None:
        for task in tasks:
            self._curves[task][self._step] = self._accuracy(strategy, task)

    def _accuracy(self, strategy: Any, task: int) -> float:
        if task not in self._held:
            self._held[task] = self._sampler.draw(task)
        return share_of(self._held[task].right(strategy))
