"""What an experience holds, read from its data: not every Avalanche experience carries attributes."""

from collections.abc import Iterable, Sized
from typing import Any

import torch
from torch import Tensor

from adahat_avalanche.data import batches, distinct
from adahat_avalanche.randomness import preserved_randomness

PROBED_EXAMPLES = 24  # Enough to find and check a task's live rows, and quick on a large network.
_NO_TASK_LABELS = (
    "The HAT family needs to know each example's task, but {finding}. Build the benchmark with "
    "`return_task_id=True` (`task_labels=True` for `nc_benchmark`), or give your own data sets task labels "
    "with `task_incremental_benchmark`. Or pass `infer_tasks=True`: each experience is then a new task, and "
    "evaluation infers the task."
)


def tasks_in(dataset: Any) -> list[int]:
    if not hasattr(dataset, "targets_task_labels"):
        raise ValueError(_NO_TASK_LABELS.format(finding="this data set has no task labels"))
    return distinct(dataset.targets_task_labels)


def classes_in(dataset: Any) -> list[int]:
    if hasattr(dataset, "targets"):
        return distinct(dataset.targets)
    with preserved_randomness():
        return sorted({int(dataset[index][1]) for index in range(len(dataset))})


def task_to_train(experience: Any) -> int:
    """The one task of a training experience."""
    tasks = tasks_in(experience.dataset)
    if len(tasks) > 1:
        raise ValueError(
            f"This experience mixes tasks {tasks}, and gates are learned for one task at a time. "
            "Give each task an experience of its own."
        )
    return tasks[0]


def require_task_labels(experience: Any) -> None:
    """Refuse a stream whose experiences all have Avalanche's stand-in for no label, which is 0."""
    stream = experience.origin_stream
    if not isinstance(stream, Sized) or len(stream) < 2:
        return
    if all(len(other.dataset) == 0 or tasks_in(other.dataset) == [0] for other in stream):  # type: ignore[attr-defined]
        finding = f"all {len(stream)} experiences of this benchmark have task label 0"
        raise ValueError(_NO_TASK_LABELS.format(finding=finding))


def sample_inputs(dataset: Any, count: int) -> Tensor:
    """A batch of inputs from all over a data set, which may be sorted by class."""
    indices = torch.linspace(0, len(dataset) - 1, min(count, len(dataset))).long().tolist()
    with preserved_randomness():
        return dataset.collate_fn([dataset[index] for index in indices])[0]


def probe_inputs(strategy: Any) -> Tensor:
    return sample_inputs(strategy.adapted_dataset, PROBED_EXAMPLES).to(strategy.device)


def sample_batches(dataset: Any, count: int, batch_size: int) -> Iterable[list[Tensor]]:
    """Batches of examples from all over a data set, always the same ones, as they are evaluated."""
    if len(dataset) > count:
        chosen = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[:count]
        dataset = dataset.subset(chosen.tolist())
    return batches(dataset.eval(), batch_size)


def require_evaluable(dataset: Any) -> None:
    try:
        with preserved_randomness():
            next(iter(sample_batches(dataset, 16, 16)))
    except Exception as error:
        raise ValueError(
            f"infer_tasks takes a task's statistics from `dataset.eval()`, which gives no batch ({error}). "
            "Give the training set an evaluation transform that yields tensors of one size."
        ) from error
