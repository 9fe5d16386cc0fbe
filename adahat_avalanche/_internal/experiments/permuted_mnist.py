"""Avalanche's `PermutedMNIST`, example for example, without the second a task that it takes to build."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLScenario, GenericCLScenario
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from avalanche.benchmarks.datasets.external_datasets.mnist import get_mnist_dataset
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.classification_dataset import TaskAwareSupervisedClassificationDataset
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from avalanche.benchmarks.utils.transform_groups import DefaultTransformGroups
from torch.utils.data import Subset
from torchvision.transforms import Normalize

from adahat_avalanche._internal.data.labels import labels_at


@lru_cache(maxsize=1)  # A worker's runs on one seed share it, and so what is derived from it.
def permuted_mnist(n_tasks: int, seed: int, dataset_root: Path | None = None) -> CLScenario:
    generator = np.random.RandomState(seed)
    shuffles = [PixelsPermutation(torch.from_numpy(generator.permutation(28 * 28))) for _ in range(n_tasks)]
    streams = {
        name: ([_task(digits, task, shuffle) for task, shuffle in enumerate(shuffles)], range(n_tasks))
        for name, digits in zip(("train", "test"), get_mnist_dataset(dataset_root), strict=True)
    }
    return GenericCLScenario(stream_definitions=streams)


def _task(digits: Any, task: int, shuffle: PixelsPermutation) -> Any:
    # Avalanche numbers the classes across tasks, and lists a task's examples in the order of a set of those.
    classes = [number % 10 for number in set(range(10 * task, 10 * task + 10))]
    order = np.concatenate([np.flatnonzero(digits.targets == digit) for digit in classes])
    targets, tasks = digits.targets.numpy()[order], ConstantSequence(task, len(order))
    return TaskAwareSupervisedClassificationDataset(
        [Subset(digits, order)],  # type: ignore[arg-type]
        data_attributes=[
            _Labels(targets, "targets"),
            _Labels(tasks, "targets_task_labels", use_in_getitem=True),
        ],
        frozen_transform_groups=DefaultTransformGroups((shuffle, None)),
        transform_groups=DefaultTransformGroups((Normalize((0.1307,), (0.3081,)), None)),
    )


class _Labels(DataAttribute):
    """Labels that Avalanche can list at once. It lists each task's several times."""

    def __iter__(self) -> Iterator[int]:
        return iter(labels_at(self, np.arange(len(self))).tolist())
