"""Eq. 10 to 13 as Avalanche metrics. A task is a training experience."""

from collections.abc import Sequence

from adahat_avalanche._internal import scores
from adahat_avalanche._internal.metrics.history import AccuracyScore
from adahat_avalanche._internal.validation import Requirement

_REFERENCE = Requirement(
    "a list with each task's accuracy as a fraction from 0 to 1",
    lambda accuracies: len(accuracies) > 0 and all(0 <= accuracy <= 1 for accuracy in accuracies),
)


class AverageAccuracy(AccuracyScore):
    """Eq. 10: the mean accuracy over the tasks trained so far, each with the same weight."""

    def score(self, stream: str) -> float | None:
        return scores.average_accuracy(self.matrix(stream, self.tasks))


class BackwardTransfer(AccuracyScore):
    """Eq. 12: the mean change in accuracy since each earlier task was last trained."""

    def score(self, stream: str) -> float | None:
        earlier = [task for task in self.tasks if task not in self.latest]
        return scores.backward_transfer(self.matrix(stream, earlier + self.latest)) if earlier else None


class ForgettingRatio(AccuracyScore):
    """Eq. 11, logged once as many tasks are trained as the joint model was trained on.

    `joint` and `random` list the reference accuracies on `stream`, in the order of training.
    """

    def __init__(self, joint: Sequence[float], random: Sequence[float], stream: str = "test") -> None:
        super().__init__()
        self.joint = list(map(float, _REFERENCE.check("joint", joint)))
        self.random = list(map(float, _REFERENCE.check("random", random)))
        self.stream = stream
        # References that cannot give a ratio fail here, and not after the last task.
        scores.forgetting_ratio([self.joint[: n + 1] for n in range(len(joint))], self.joint, self.random)

    def score(self, stream: str) -> float | None:
        if stream != self.stream or len(self.tasks) != len(self.joint):
            return None
        return scores.forgetting_ratio(self.matrix(stream, self.tasks), self.joint, self.random)


class ForwardTransfer(AccuracyScore):
    """Eq. 13, which is not Avalanche's forward transfer: the gain over learning each task alone.

    `independent` lists the reference accuracies on `stream`, in the order of training.
    """

    def __init__(self, independent: Sequence[float], stream: str = "test") -> None:
        super().__init__()
        self.independent = list(map(float, _REFERENCE.check("independent", independent)))
        self.stream = stream

    def score(self, stream: str) -> float | None:
        if stream != self.stream or not 2 <= len(self.tasks) <= len(self.independent):
            return None
        # An earlier task that was trained again is the latest one, so the last row is no diagonal entry.
        accuracy = self.matrix(stream, [*self.tasks, self.tasks[-1]])[:-1]
        return scores.forward_transfer(accuracy, self.independent[: len(self.tasks)])
