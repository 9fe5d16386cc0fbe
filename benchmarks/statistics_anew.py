"""What taking the running statistics anew changes on Split CIFAR-100: one run, tested with each kind.

python benchmarks/statistics_anew.py METHOD [--epochs N]
"""

import argparse
from statistics import fmean
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from cropped_resnet import CROPPED_CIFAR100

from adahat_avalanche._internal.experiments.benchmarks import first_tasks
from adahat_avalanche._internal.experiments.catalog import HAT_FAMILY
from adahat_avalanche._internal.experiments.running.jobs import Job, find_method
from adahat_avalanche._internal.experiments.running.training import Learner, repeatable


class AsGathered(SupervisedPlugin):
    """Keeps each task's running statistics as its last epoch left them."""

    def __init__(self) -> None:
        super().__init__()
        self.by_task: dict[int, dict[str, torch.Tensor]] = {}

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        buffers = strategy.model.net.named_buffers()
        self.by_task[strategy.model.active_task] = {n: t.clone() for n, t in buffers if "running_" in n}


def measure(method: str, epochs: int) -> None:
    settings = {"epochs": epochs, "precision": "bf16"} | (
        {"expected_tasks": 20} if "rationed" in method else {}
    )
    job, gathered = Job.of(CROPPED_CIFAR100, *find_method(method)).changed(settings), AsGathered()
    with repeatable():
        tasks, network = job.tasks_and_network()
        train, test = first_tasks(tasks, job.settings["tasks"])
        learner = Learner(job.build_strategy, network, job.settings)
        learner.strategy.plugins.append(gathered)
        for task, experience in enumerate(train):
            learner.train(task, experience)
    anew = fmean(learner.test(test))
    for task, statistics in gathered.by_task.items():
        for name, tensor in statistics.items():
            learner.strategy.model.store.version.finished[task].own[name].copy_(tensor)
    print(f"| {method} | {epochs} | {100 * fmean(learner.test(test)):.2f} | {100 * anew:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("method", choices=HAT_FAMILY)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    measure(arguments.method, arguments.epochs)
