"""What the diagnostics find, as plain data.

A `task` is the number of an experience in its stream, whatever its task label. Accuracies are fractions. A
list of records is in the order of training, so the last is of the task that was learned last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from adahat_avalanche._internal.validation import FRACTIONS


@dataclass(frozen=True)
class TaskSpeed:
    """A task's sample, by learning speed. Entry `k` counts the examples that were right after `k` epochs.

    Attributes:
        examples: All the examples of that speed.
        learned: Those that were right when the task's training ended. The others had nothing to forget.
        remembered: Those of `learned` that are right now.
    """

    task: int
    examples: list[int]
    learned: list[int]
    remembered: list[int]

    def __post_init__(self) -> None:
        counts = list(zip(self.remembered, self.learned, self.examples, strict=True))
        if not counts or not all(0 <= kept <= learned <= examples for kept, learned, examples in counts):
            raise ValueError(f"Task {self.task} needs 0 <= remembered <= learned <= examples at each speed.")

    @property
    def epochs(self) -> int:
        return len(self.examples) - 1

    @property
    def fast_remembered(self) -> float | None:
        """The share remembered of the examples that were right after every epoch, if there are any."""
        return _share(self.remembered[-1], self.learned[-1]) if self.epochs else None

    @property
    def slow_remembered(self) -> float | None:
        """The share remembered of the other learned examples, if there are any."""
        return _share(sum(self.remembered[:-1]), sum(self.learned[:-1]))


@dataclass(frozen=True)
class TaskCurve:
    """A task's `accuracy` at some training `steps`: first as its own training ended, and last now."""

    task: int
    steps: list[int]
    accuracy: list[float]

    def __post_init__(self) -> None:
        FRACTIONS.check("accuracy", self.accuracy)
        if not 0 < len(self.steps) == len(self.accuracy) or self.steps != sorted(self.steps):
            raise ValueError(f"Task {self.task} needs rising steps, and one accuracy for each.")

    @property
    def lowest(self) -> float:
        """The lowest accuracy seen while later tasks were trained; before any is, the present one."""
        return min(self.accuracy[1:] or self.accuracy)


def worst_case_accuracy(curves: Sequence[TaskCurve]) -> float:
    """The mean of each earlier task's lowest accuracy and of the last task's present one."""
    if not curves:
        raise ValueError("There are no curves. Pass what `StabilityGapPlugin.measure` returns.")
    return fmean(curve.lowest for curve in curves)


@dataclass(frozen=True)
class TaskProbe:
    """A task's accuracy under the model's head, and under a new one fitted to the same features.

    Attributes:
        head: The model's own accuracy now.
        head_within_task: The same if it may choose among the task's classes only, as the probe does.
        probe: The accuracy of a probe on the present features.
        head_when_learned: `head` as the task's training ended.
        probe_when_learned: `probe` as the task's training ended.
    """

    task: int
    head: float
    head_within_task: float
    probe: float
    head_when_learned: float
    probe_when_learned: float

    def __post_init__(self) -> None:
        accuracies = [value for name, value in vars(self).items() if name != "task"]
        FRACTIONS.check("A probe's accuracies", accuracies)


@dataclass(frozen=True)
class Diagnostics:
    """The three diagnostics of a run, with a record for each task. They are empty until it is finished."""

    learning_speed: list[TaskSpeed]
    stability_gap: list[TaskCurve]
    linear_probe: list[TaskProbe]

    def __post_init__(self) -> None:
        if len({tuple(record.task for record in records) for records in vars(self).values()}) > 1:
            raise ValueError("The three diagnostics must be of the same tasks.")

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Diagnostics:
        """The inverse of `dataclasses.asdict`. Fields that a later release has added are passed over."""

        def read(kind: Any, name: str) -> list[Any]:
            return [kind(*(record[field] for field in kind.__dataclass_fields__)) for record in stored[name]]

        return cls(
            read(TaskSpeed, "learning_speed"),
            read(TaskCurve, "stability_gap"),
            read(TaskProbe, "linear_probe"),
        )


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
