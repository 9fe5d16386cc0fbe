"""The paper's scores, as functions of an accuracy matrix.

Row `n` of a matrix lists the test accuracy on tasks `0..n` after training task `n`. Accuracies and scores
are fractions. A score describes the last row; pass `accuracy[:n]` for its value after `n` tasks.
"""

from collections.abc import Sequence
from statistics import fmean

from adahat_avalanche._internal.validation import FRACTIONS

AccuracyMatrix = Sequence[Sequence[float]]


def average_accuracy(accuracy: AccuracyMatrix) -> float:
    """Eq. 10: the mean accuracy over all tasks, after the last one."""
    return fmean(_last_row(accuracy))


def forgetting_ratio(accuracy: AccuracyMatrix, joint: Sequence[float], random: Sequence[float]) -> float:
    """Eq. 11: 0 for the accuracy of joint training, and -1 for that of a random guess.

    `joint` lists each task's accuracy under one model trained on exactly these tasks at once, and `random`
    under a random stratified guess.
    """
    final = _last_row(accuracy)
    _require_one_per_task("joint", joint, len(final))
    _require_one_per_task("random", random, len(final))
    if any(best == guess for best, guess in zip(joint, random, strict=True)):
        raise ValueError(
            "The forgetting ratio is undefined: on some task the joint model is exactly as accurate as a "
            "random guess. Train the joint model for longer."
        )
    tasks = zip(final, joint, random, strict=True)
    return fmean((ours - guess) / (best - guess) for ours, best, guess in tasks) - 1


def backward_transfer(accuracy: AccuracyMatrix) -> float:
    """Eq. 12: the mean change in a task's accuracy since it was learned. Forgetting makes it negative."""
    final = _last_row(accuracy, least_tasks=2)
    return fmean(final[task] - accuracy[task][task] for task in range(len(final) - 1))


def forward_transfer(accuracy: AccuracyMatrix, independent: Sequence[float]) -> float:
    """Eq. 13: how much better a task is learned after the others than alone, from the second task on.

    `independent` lists each task's accuracy, the first task's too, under a model trained on it alone.
    """
    tasks = len(_last_row(accuracy, least_tasks=2))
    _require_one_per_task("independent", independent, tasks)
    return fmean(accuracy[task][task] - independent[task] for task in range(1, tasks))


def _last_row(accuracy: AccuracyMatrix, least_tasks: int = 1) -> Sequence[float]:
    if len(accuracy) < least_tasks:
        raise ValueError(f"This score needs {least_tasks} or more tasks, but the matrix has {len(accuracy)}.")
    for task, row in enumerate(accuracy):
        if len(row) != task + 1:
            raise ValueError(
                f"Row {task} of the accuracy matrix has {len(row)} entries. It must list the accuracy on "
                f"tasks 0 to {task}, and no others."
            )
    FRACTIONS.check("The last row of the accuracy matrix", accuracy[-1])
    return accuracy[-1]


def _require_one_per_task(name: str, reference: Sequence[float], tasks: int) -> None:
    if len(reference) != tasks:
        raise ValueError(
            f"{name} must list one accuracy for each of the {tasks} tasks, not {len(reference)}."
        )
    FRACTIONS.check(name, reference)
