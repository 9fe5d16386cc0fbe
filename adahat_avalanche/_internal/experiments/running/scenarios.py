"""Turn a benchmark with task labels into a domain- or class-incremental one, which has none."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.scenarios.deprecated.generators import dataset_benchmark
from avalanche.benchmarks.utils.classification_dataset import _taskaware_classification_subset
from avalanche.models import MultiTaskModule
from torch import nn

from adahat_avalanche._internal.data import distinct
from adahat_avalanche._internal.experiments.networks import last_linear


@lru_cache(maxsize=1)
def without_task_labels(tasks: CLScenario, scenario: str) -> CLScenario:
    """Under "domain" every task counts its classes from 0; under "class", on from the last task's."""
    train, test, first = [], [], 0
    for learned, tested in zip(tasks.train_stream, tasks.test_stream, strict=True):
        classes = sorted({*distinct(learned.dataset.targets), *distinct(tested.dataset.targets)})
        mapping = [0] * (classes[-1] + 1)
        for place, label in enumerate(classes):
            mapping[label] = first + place
        train.append(_relabelled(learned.dataset, mapping))
        test.append(_relabelled(tested.dataset, mapping))
        first += len(classes) if scenario == "class" else 0
    return dataset_benchmark(train, test)


def _relabelled(dataset: Any, mapping: list[int]) -> Any:
    return _taskaware_classification_subset(dataset, class_mapping=mapping, task_labels=0)


def with_one_head(network: Callable[[], nn.Module], experiences: list[Any]) -> nn.Module:
    """A fresh network with one output for each class of these experiences."""
    net = network()
    if not isinstance(net, MultiTaskModule):  # Whose head for the label 0 grows by itself.
        classes = 1 + max(distinct(experience.dataset.targets)[-1] for experience in experiences)
        name, head = last_linear(net)
        net.set_submodule(name, nn.Linear(head.in_features, classes))
    return net
