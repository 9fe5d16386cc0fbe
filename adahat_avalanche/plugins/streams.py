"""Which task an experience is. Not every Avalanche experience carries attributes, so this reads its data."""

import copy
import hashlib
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.benchmarks.utils.flat_data import ConstantSequence

from adahat_avalanche.data import distinct
from adahat_avalanche.model import GatedModel
from adahat_avalanche.randomness import preserved_randomness, reseed
from adahat_avalanche.structure.calls import tensors_in

_HASHED_EXAMPLES = 8
_EITHER = (
    "Pass `infer_tasks=True` to make each experience a new task, or `infer_tasks=False` to take the labels "
    "as they are, so that task 0 trains on."
)


@dataclass(frozen=True)
class Piece:
    """An online stream cuts an experience into pieces. Any other experience is its own only piece.

    Args:
        whole: The experience that it was cut from.
        fingerprint: A hash by which the whole is known again.
        number: Its place among the `count` pieces of that, from 1.
    """

    whole: Any
    fingerprint: str
    number: int = 1
    count: int = 1

    @classmethod
    def of(cls, experience: Any, previous: "Piece | None") -> "Piece":
        if not isinstance(experience, OnlineCLExperience):
            return cls(experience, _fingerprint(experience.dataset.train()))
        piece = experience.logging()  # Which shows where it was cut from, to know when to store the task.
        number = 1 if piece.is_first_subexp or previous is None else previous.number + 1
        # Avalanche does not always flag the last piece.
        count = number if piece.is_last_subexp else piece.sub_stream_length or number + 1
        whole = piece.origin_experience or experience
        known = previous.fingerprint if previous is not None and previous.whole is whole else None
        return cls(whole, known or _fingerprint(whole.dataset.train()), number, count)


def labels_in(dataset: Any) -> list[int]:
    return distinct(getattr(dataset, "targets_task_labels", []))


def task_of(experience: Any, piece: Piece, model: GatedModel) -> tuple[int, bool]:
    """The label of the task that an experience trains, and whether tasks are to be inferred from now on."""
    labels, data = labels_in(experience.dataset), piece.fingerprint
    version = model.store.version
    tasks: dict[int, Any] = {
        **version.finished,
        **({version.training.label: version.training} if version.training else {}),
    }
    sees_boundaries = not isinstance(experience, OnlineCLExperience) or experience.access_task_boundaries
    if model.infers_tasks is None and labels in ([], [0]):
        of_stream = (
            _labels_in_stream(piece.whole) if sees_boundaries or hasattr(experience, "task_labels") else []
        )
        infers = _must_infer(labels, of_stream, tasks, data, sees_boundaries)
    else:
        infers = bool(model.infers_tasks)
    if not infers:
        if len(labels) > 1:
            raise ValueError(
                f"This experience mixes tasks {labels}, and one task is learned at a time. Give each task an "
                "experience of its own, or pass `infer_tasks=True` to learn this one as a single task."
            )
        return (labels or [0])[0], False
    if not sees_boundaries:
        raise _no_boundaries()
    if (continued := getattr(experience, "continues_task", None)) is not None:
        return continued, True
    for label, task in tasks.items():
        # A task that an earlier release left unfinished has no fingerprint.
        if task is not None and (
            task.fingerprint == data or (label == model.active_task and not task.fingerprint)
        ):
            return label, True
    return max(tasks, default=-1) + 1, True


def _must_infer(
    labels: list[int], of_stream: list[list[int]], tasks: dict[int, Any], data: str, sees_boundaries: bool
) -> bool:
    """Label 0 is also how Avalanche says "no label", so the stream or the model must show what it means."""
    if any(any(its_labels) for its_labels in of_stream):
        return False
    if tasks.keys() - {0}:
        if labels and len(of_stream) < 2:
            return False
        raise ValueError(
            f"This stream has no task labels, but the model's tasks {sorted(tasks)} had. {_EITHER}"
        )
    if not sees_boundaries:
        raise _no_boundaries()
    if not labels or len(of_stream) > 1:
        return True
    if tasks and tasks[0].fingerprint != data and (tasks[0].fingerprint or not hasattr(tasks[0], "sample")):
        raise ValueError(
            "This data is new, and has task label 0 like the one task that the model has learned. It may be "
            f"a new task, or more of that one. {_EITHER}"
        )
    return False


def _labels_in_stream(experience: Any) -> list[list[int]]:
    """Those of each experience in its stream, up to the first real label, if the stream can be read ahead."""
    stream, found = experience.origin_stream, []
    for other in stream if isinstance(stream, Sized) else []:  # type: ignore[attr-defined]
        found.append(labels_in(other.dataset))
        if any(found[-1]):
            break
    return found


def _no_boundaries() -> ValueError:
    return ValueError(
        "This online stream shows neither task labels nor where a task ends. Split it with "
        "`access_task_boundaries=True`, or pass `infer_tasks=False` to go by its data's task labels."
    )


def _fingerprint(dataset: Any) -> str:
    """A hash of a data set's length and some of its examples, by which it is known again in any process."""
    digest = hashlib.sha256(str(len(dataset)).encode())
    with preserved_randomness():
        reseed(0)
        for index in np.linspace(0, len(dataset) - 1, _HASHED_EXAMPLES).astype(int).tolist():
            for value in _leaves(dataset[index]):
                digest.update(value)
    return digest.hexdigest()[:16]


def _leaves(example: Any) -> list[bytes]:
    values = example.values() if hasattr(example, "values") and hasattr(example, "keys") else example
    plain = [
        repr(value).encode() for value in values if isinstance(value, int | float | str | list | np.generic)
    ]
    arrays = [value.tobytes() for value in values if isinstance(value, np.ndarray)]
    return (
        plain + arrays + [tensor.detach().cpu().double().numpy().tobytes() for tensor in tensors_in(example)]
    )


def with_task_label(experience: Any, label: int) -> Any:
    """The experience with this label on its examples, so that a replay buffer knows whose they are."""
    if labels_in(experience.dataset) in ([], [label]):
        return experience
    labelled = copy.copy(experience)
    labels = ConstantSequence(label, len(experience.dataset))
    labelled._dataset = experience.dataset.update_data_attribute("targets_task_labels", labels)
    labelled.as_given = experience
    return labelled
