"""The accuracies that the forgetting ratio (Eq. 11) and forward transfer (Eq. 13) are measured against."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from avalanche.benchmarks import CLScenario
from avalanche.core import SupervisedPlugin
from torch import nn
from torch.utils.data import ConcatDataset

from adahat_avalanche._internal.data import batches
from adahat_avalanche._internal.experiments.baselines import Baseline
from adahat_avalanche._internal.experiments.benchmarks import first_tasks
from adahat_avalanche._internal.experiments.running.training import Learner, repeatable
from adahat_avalanche._internal.experiments.settings import DEFAULTS, SETUP, changed

_TRAINING = {name: value for name, value in DEFAULTS.items() if name not in ("tasks", *SETUP)}


def joint_accuracy(
    benchmark: CLScenario, network: Callable[[], nn.Module], tasks: int | None = None, **settings: Any
) -> list[float]:
    """Each task's test accuracy under one model that is trained on all the tasks at once, in mixed batches.

    Args:
        benchmark: An Avalanche benchmark with task labels.
        network: Returns a fresh network: an Avalanche multi-task model, or any that ends in `nn.Linear`.
        tasks: Use only this many of the first tasks.
        settings: How to train, as for `run`: `epochs`, `batch_size`, `lr`, `seed`, `device` and so on.
    """
    train, test = first_tasks(benchmark, tasks)
    settings = changed({**_TRAINING, "method": "joint"}, settings)
    with repeatable():
        learner = Learner(partial(Baseline, plugins=[_AllTasksAtOnce(train)]), network, settings)
        learner.strategy.adapt_to(train)
        learner.train(0, train[0])
        return learner.test(test)


def independent_accuracy(
    benchmark: CLScenario, network: Callable[[], nn.Module], tasks: int | None = None, **settings: Any
) -> list[float]:
    """Each task's test accuracy under a model trained on it alone. The arguments are `joint_accuracy`'s."""
    settings = changed({**_TRAINING, "method": "independent"}, settings)
    accuracies = []
    with repeatable():
        for task, (train, test) in enumerate(zip(*first_tasks(benchmark, tasks), strict=True)):
            learner = Learner(Baseline, network, settings)
            learner.train(task, train)
            accuracies += learner.test([test])
    return accuracies


def random_accuracy(benchmark: CLScenario, tasks: int | None = None) -> list[float]:
    """Each task's expected test accuracy for a guess that draws classes in its training proportions.

    Experiences with one task label share a head, so their classes are guessed among together.
    """
    train, test = first_tasks(benchmark, tasks)
    by_label: dict[int, Counter[int]] = defaultdict(Counter)
    for experience in train:
        by_label[experience.dataset.targets_task_labels[0]].update(map(int, experience.dataset.targets))
    accuracies = []
    for dataset in (experience.dataset for experience in test):
        guessed, actual = by_label[dataset.targets_task_labels[0]], Counter(map(int, dataset.targets))
        hits = sum(guessed[label] * count for label, count in actual.items())
        accuracies.append(hits / (guessed.total() * actual.total()))
    return accuracies


class _AllTasksAtOnce(SupervisedPlugin):
    """Avalanche's `JointTraining` would give every head every task's classes, and fetch examples singly."""

    def __init__(self, experiences: Sequence[Any]) -> None:
        super().__init__()
        self.dataset: ConcatDataset = ConcatDataset(experience.dataset.train() for experience in experiences)

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        strategy.dataloader = batches(self.dataset, strategy.train_mb_size, shuffle=True)
