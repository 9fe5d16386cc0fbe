"""What a run notes beside its accuracies: a gated strategy's state, and the diagnostics."""

from collections.abc import Callable
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.diagnostics.learning_speed import LearningSpeedPlugin
from adahat_avalanche._internal.diagnostics.linear_probe import LinearProbePlugin
from adahat_avalanche._internal.diagnostics.plugin import DiagnosticPlugin
from adahat_avalanche._internal.diagnostics.stability_gap import StabilityGapPlugin
from adahat_avalanche._internal.experiments.results import Result
from adahat_avalanche._internal.model import GatedModel
from adahat_avalanche._internal.plugins.distributable import DistributablePlugin
from adahat_avalanche._internal.structure.calls import tensors_in

_CAPACITIES_PER_TASK = 8  # Each costs a pass over the weights.
_GRID_SIDE = 24


class GateRecorder(DistributablePlugin):
    """Fills in a result's `capacity`, `rates` and `masks`."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result

    def after_training_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        step, steps = steps_of_task(strategy)
        if (steps - step) % ceil(steps / _CAPACITIES_PER_TASK) == 0:
            capacity = _rounded(strategy.scaling.capacity(), digits=4)
            self.result.capacity.append([strategy.clock.train_iterations, capacity])
        if step == steps:
            rates = strategy.scaling.rates()
            self.result.rates = {name: _grid(rate) for name, rate in rates.items() if rate.dim() > 1}

    def after_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        masks = strategy.model.masks(strategy.model.tasks[-1])
        self.result.masks.append(
            {gate: "".join(map(str, mask.int().tolist())) for gate, mask in masks.items()}
        )


class EpochRecorder(DistributablePlugin):
    """Fills in a result's `epochs`, and calls `notify` after each."""

    def __init__(self, result: Result, notify: Callable[[], None]) -> None:
        super().__init__()
        self.result, self.notify = result, notify
        self._batches: list[tuple[Tensor, Tensor]] = []

    def before_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._epoch = {"task": len(self.result.accuracy), "epoch": strategy.clock.train_exp_epochs}

    def after_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        # A strategy may blend the labels, or add replayed examples after the batch's own.
        labels = strategy.mb_y.argmax(1) if strategy.mb_y.ndim > 1 else strategy.mb_y
        hits = strategy.mb_output[: len(labels)].argmax(1) == labels
        self._batches.append((strategy.loss.detach().sum() * len(hits), hits))

    def after_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if not self._batches:  # The method takes no gradient steps.
            return
        losses, batches = zip(*self._batches, strict=True)
        hits, self._batches = torch.cat(batches), []
        means = {"loss": float(sum(losses)) / len(hits), "accuracy": int(hits.sum()) / len(hits)}
        self.result.epochs.append(self._epoch | {"step": strategy.clock.train_iterations} | means)
        self.notify()


def model_bytes(model: nn.Module) -> int:
    """The size of the tensors that the model needs to predict, given the task's label."""
    needed: Any = [*model.parameters(), *model.buffers()]
    if isinstance(model, GatedModel):
        tasks = model.store.version.finished.values()
        needed = [model.store.network.shared(), *((task.state, task.own) for task in tasks)]
    return sum(tensor.nbytes for tensor in tensors_in(needed))


def diagnostic_plugins(
    train: list[Any], test: list[Any], seed: int, head: str | None = None
) -> dict[str, DiagnosticPlugin[Any]]:
    """The plugins, at their defaults, under the names of the fields of `Diagnostics` that they fill."""
    return {
        "learning_speed": LearningSpeedPlugin(train, seed=seed),
        "stability_gap": StabilityGapPlugin(test, seed=seed),
        "linear_probe": LinearProbePlugin(train, test, head=head, seed=seed),
    }


def steps_of_task(strategy: Any) -> tuple[int, int]:
    """The steps made and planned in this task, as a plugin that follows Avalanche's clock sees them."""
    return strategy.clock.train_exp_iterations, len(strategy.dataloader) * strategy.train_epochs


def _grid(rate: Tensor) -> list[list[float]]:
    rate = rate.reshape(*rate.shape[:2], -1)[:, :, 0]
    rows, columns = (torch.linspace(0, size - 1, min(size, _GRID_SIDE)).round().long() for size in rate.shape)
    return [[_rounded(value, digits=2) for value in row] for row in rate[rows][:, columns].tolist()]


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
