"""Our EWC with the differences that the authors' code of the paper's time has, on Permuted MNIST.

    python benchmarks/causes.py

That code is their repository continual-learning-arena-legacy. The runs, of seed 0, are stored in
benchmarks/results/mnist-causes and reused.
"""

import argparse
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from adahat_avalanche import average_accuracy, compare
from adahat_avalanche._internal.experiments.baselines import Baseline
from adahat_avalanche._internal.experiments.benchmarks import PERMUTED_MNIST
from adahat_avalanche._internal.experiments.networks import shared_parameters

RESULTS = Path(__file__).parent / "results" / "mnist-causes"


class RunningEWC(SupervisedPlugin):
    """EWC whose importance is the mean squared gradient over a task's training, not at its end.

    With `last_anchor`, all tasks' penalties pull towards the last task's weights. With `stale_gradient`, the
    gradient that is squared still has the previous step's in it, penalty included.
    """

    def __init__(self, ewc_lambda: float, last_anchor: bool, stale_gradient: bool) -> None:
        super().__init__()
        self.ewc_lambda, self.last_anchor, self.stale_gradient = ewc_lambda, last_anchor, stale_gradient
        self.importance: dict[nn.Parameter, torch.Tensor] = {}
        self.anchor: dict[nn.Parameter, torch.Tensor] = {}

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.squares = {w: torch.zeros_like(w) for w in shared_parameters(strategy.model).values()}
        self.stale: dict[nn.Parameter, torch.Tensor] = {}
        self.steps = 0

    @torch.no_grad()
    def after_backward(self, strategy: Any, **kwargs: Any) -> None:
        self.steps += 1
        for weight, squares in self.squares.items():
            measured = weight.grad + self.stale[weight] if weight in self.stale else weight.grad
            squares.addcmul_(measured, measured)
            if weight in self.anchor:
                weight.grad.addcmul_(
                    self.importance[weight], weight - self.anchor[weight], value=2 * self.ewc_lambda
                )
            if self.stale_gradient:
                self.stale[weight] = weight.grad.clone()

    @torch.no_grad()
    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        for weight, squares in self.squares.items():
            earlier, anchor = self.importance.get(weight, 0), weight.detach().clone()
            self.importance[weight] = earlier + squares / self.steps
            if weight in self.anchor and not self.last_anchor:  # As `MergedEWC` merges the tasks' penalties.
                anchor.lerp_(self.anchor[weight], (earlier / self.importance[weight]).nan_to_num())
            self.anchor[weight] = anchor


def running_ewc(
    *, ewc_lambda: float, last_anchor: bool = False, stale_gradient: bool = False, **arguments: Any
) -> Baseline:
    return Baseline(plugins=[RunningEWC(ewc_lambda, last_anchor, stale_gradient)], **arguments)


def normalised_mlp() -> nn.Module:
    network = nn.Sequential(nn.Flatten())
    for width_in, width_out in pairwise([28 * 28, 256, 100, 64]):
        network.extend([nn.Linear(width_in, width_out), nn.BatchNorm1d(width_out), nn.ReLU()])
    return network.append(nn.Linear(64, 10))


# Their penalty is halved, and their importance divided by the number of tensors in the shared network.
THEIRS = {"ewc_lambda": 5000 / (2 * 6), "last_anchor": True, "stale_gradient": True}
NORMALISED = replace(PERMUTED_MNIST, name="normalised-mnist", network=normalised_mlp)

STEPS = {
    "ewc-batch-norm": (NORMALISED, "ewc", {"ewc_lambda": 5000}),
    "ewc-theirs": (PERMUTED_MNIST, running_ewc, THEIRS),
    "ewc-theirs-batch-norm": (NORMALISED, running_ewc, THEIRS | {"ewc_lambda": 5000 / (2 * 12)}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", choices=STEPS, help="default: all")
    torch.set_flush_denormal(True)  # The squares of dead units' gradients would slow every step.
    for step in parser.parse_args().steps or STEPS:
        benchmark, method, settings = STEPS[step]
        (result,) = compare(
            benchmark, [method], out=RESULTS / step, seeds=1, references=False, report=False, **settings
        )
        print(f"{step}: {average_accuracy(result.accuracy):.2%}", flush=True)


if __name__ == "__main__":
    main()
