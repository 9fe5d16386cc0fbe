"""Which task an experience is. Not every Avalanche experience carries attributes, so this reads its data."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData
from torch import Tensor

from adahat_avalanche._internal.model import GatedModel
from adahat_avalanche._internal.plugins.batches import labels_in
from adahat_avalanche._internal.randomness import preserved_randomness, reseed
from adahat_avalanche._internal.structure.calls import is_record
from adahat_avalanche._internal.task_inference.inference import require_examples

LabelsOf = Callable[[Any], list[int]]  # From an experience to its task labels.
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
        options: What `train` was given for the data loader.
        number: Its place among the `count` pieces of the whole, from 1.
        shows_whole: Whether the stream lets a strategy look at the whole, for its classes.
        label: Its task's, once `task_of` has been asked.
    """

    whole: Any
    fingerprint: str
    options: dict[str, Any]
    number: int = 1
    count: int = 1
    shows_whole: bool = False
    label: int = 0

    @classmethod
    def of(cls, experience: Any, previous: Piece | None, options: dict[str, Any]) -> Piece:
        if not isinstance(experience, OnlineCLExperience):
            return cls(experience, _fingerprint(experience.dataset.train()), options)
        piece = experience.logging()  # Which shows where it was cut from, to know when to store the task.
        number = 1 if piece.is_first_subexp or previous is None else previous.number + 1
        # Avalanche does not always flag the last piece.
        count = number if piece.is_last_subexp else piece.sub_stream_length or number + 1
        whole = piece.origin_experience or experience
        known = previous.fingerprint if previous is not None and previous.whole is whole else None
        fingerprint = known or _fingerprint(whole.dataset.train())
        return cls(whole, fingerprint, options, number, count, experience.access_task_boundaries)

    def follows(self, other: Piece) -> bool:
        """Whether all that was learned from the other about their whole holds for this one too."""
        return self.whole is other.whole and self.shows_whole and other.shows_whole


def task_of(experience: Any, piece: Piece, model: GatedModel, labels_of: LabelsOf) -> tuple[int, bool]:
    """The label of the task that an experience trains, and whether tasks are to be inferred from now on."""
    labels, data = labels_of(experience), piece.fingerprint
    tasks = model.store.version.tasks
    sees_boundaries = not isinstance(experience, OnlineCLExperience) or experience.access_task_boundaries
    infers = bool(model.infers_tasks)
    if model.infers_tasks is None and not any(labels) and not (piece.number > 1 and model.active_task == 0):
        infers = _must_infer(labels, _labels_in_stream(piece.whole, labels_of), tasks, data, sees_boundaries)
    if infers:
        require_examples(model.store)
    if not infers or not sees_boundaries:
        if infers and not any(labels) and not any(map(any, _labels_in_stream(piece.whole, labels_of))):
            raise _no_boundaries()
        if len(labels) > 1:
            raise ValueError(
                f"This experience mixes tasks {labels}, and one task is learned at a time. Give each task an "
                "experience of its own, or pass `infer_tasks=True` to learn this one as a single task."
            )
        return (labels or [0])[0], infers
    if (continued := getattr(experience, "continues_task", None)) is not None:
        return continued, True
    for label, task in tasks.items():
        # A task that an earlier release left unfinished has no fingerprint.
        if task.fingerprint == data or (label == model.active_task and not task.fingerprint):
            return label, True
    return max(tasks, default=-1) + 1, True


def _must_infer(
    labels: list[int], of_stream: list[list[int]], tasks: Mapping[int, Any], data: str, sees_boundaries: bool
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


def _labels_in_stream(experience: Any, labels_of: LabelsOf) -> list[list[int]]:
    """Those of each experience in its stream, up to the first real label, if the stream can be read ahead."""
    stream: Any = copy.copy(getattr(experience, "_origin_stream", None))
    found = []
    if getattr(stream, "slice_ids", None) is not None:  # A slice says less than the stream that it is from.
        stream.slice_ids = None
    for other in stream if isinstance(getattr(stream, "exps_iter", stream), Sized) else []:
        found.append(labels_of(other))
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


def _leaves(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        yield value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif hasattr(value, "tobytes"):  # An array or an image.
        yield value.tobytes()
    elif isinstance(value, int | float | str | bytes | PurePath):
        yield repr(value).encode()
    elif isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    elif is_record(value):
        yield from _leaves(vars(value))


def with_task_label(experience: Any, label: int) -> Any:
    """The experience with this label on its examples, so that a replay buffer knows whose they are."""
    if labels_in(experience.dataset) in ([], [label]):
        return experience
    labelled = copy.copy(experience)
    # A replay buffer cannot join a bare `ConstantSequence` to other labels.
    labels = FlatData([ConstantSequence(label, len(experience.dataset))])
    labelled._dataset = experience.dataset.update_data_attribute("targets_task_labels", labels)
    if "targets_task_labels" in vars(labelled.dataset):  # Avalanche leaves this attribute as it was.
        labelled.dataset.targets_task_labels = labelled.dataset._data_attributes["targets_task_labels"]
    labelled.as_given = experience
    return labelled
