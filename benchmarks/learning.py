"""Does each network in the zoo learn as well with gates as without?

python benchmarks/learning.py [--epochs N] [NAME ...]

The task is scikit-learn's ten digits: 1,347 to train on and 450 to test. The rate falls along a cosine, so
that the last step's accuracy is a steady measure.
"""

import argparse
import warnings
from typing import Any

import torch
from avalanche.benchmarks import tensors_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.models import avalanche_forward
from avalanche.training import Naive
from avalanche.training.plugins import LRSchedulerPlugin
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from zoo import ZOO, Network

from adahat_avalanche import HAT
from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.tasks.method import Progress
from adahat_avalanche._internal.tasks.training import Step

BATCH_SIZE = 32


def accuracy(logits: torch.Tensor, labels: torch.Tensor) -> float:
    return 100 * (logits.argmax(1) == labels).float().mean().item()


class SoftAccuracy(SupervisedPlugin):
    """The accuracy with the gates as training left them."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        super().__init__()
        self.x, self.y = x, y

    @torch.no_grad()
    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.clock.train_exp_epochs == strategy.train_epochs - 1:
            last_step = Step(strategy.model.eval().store.version.training, Progress(1, 1, 1, 1))
            self.value = accuracy(last_step.run(Call((self.x,))), self.y)


def measure(network: Network, epochs: int) -> list[float]:
    pixels, labels = load_digits(return_X_y=True)
    digits = torch.tensor((pixels - pixels.mean()) / pixels.std(), dtype=torch.float32).view(-1, 1, 8, 8)
    x, x_test, y, y_test = train_test_split(
        network.inputs(digits), torch.tensor(labels), stratify=labels, random_state=0
    )
    experience = tensors_benchmark([(x, y)], [(x_test, y_test)], task_labels=[0]).train_stream[0]
    soft = SoftAccuracy(x_test, y_test)
    final = []
    for kind, plugins in [(Naive, []), (HAT, [soft])]:
        torch.manual_seed(0)
        net = network.build()
        optimizer = torch.optim.Adam(net.parameters(), lr=2e-3, fused=True)
        plugins.append(LRSchedulerPlugin(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)))
        settings = {"train_mb_size": BATCH_SIZE, "train_epochs": epochs, "evaluator": None}
        strategy = kind(model=net, optimizer=optimizer, plugins=plugins, **settings)
        strategy.train(experience, drop_last=True)
        with torch.no_grad():
            logits = avalanche_forward(strategy.model.eval(), x_test, torch.zeros_like(y_test))
        final.append(accuracy(logits, y_test))
    return [final[0], soft.value, final[1]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ZOO))
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "No loggers specified")
    print("| Network | Ungated | Soft gates | Binary gates |\n| --- | --- | --- | --- |")
    for name in arguments.names:
        print(
            "|",
            " | ".join([name, *(f"{value:.1f}" for value in measure(ZOO[name], arguments.epochs))]),
            "|",
            flush=True,
        )
