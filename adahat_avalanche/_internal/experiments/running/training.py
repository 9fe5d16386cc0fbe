"""Training and testing under one protocol, so that two runs differ in nothing but their settings."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from avalanche.distributed import DistributedHelper
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from adahat_avalanche._internal.devices import usable_device
from adahat_avalanche._internal.experiments.networks import with_task_heads
from adahat_avalanche._internal.experiments.settings import Settings
from adahat_avalanche._internal.gated_strategy import GatedStrategy
from adahat_avalanche._internal.kernels.centre_tap import use_centre_taps
from adahat_avalanche._internal.plugins.data_parallel import join_data_parallel
from adahat_avalanche._internal.plugins.distributable import DistributablePlugin
from adahat_avalanche._internal.plugins.fast_data import FastDataPlugin
from adahat_avalanche._internal.randomness import preserved_randomness, reseed

StrategyBuilder = Callable[..., SupervisedTemplate]

_TEST_BATCH_SIZE = 500


class Learner:
    """A fresh network and its strategy. Use it within `repeatable()`, since it seeds the global generators.

    The initial weights follow from the seed, and an epoch's order from the seed, the task and the epoch.
    So they are the same for every method, and a resumed run draws what an unbroken one would.
    """

    def __init__(self, build: StrategyBuilder, network: Callable[[], nn.Module], settings: Settings) -> None:
        self.seed = settings["seed"]
        reseed(self.seed)
        model = with_task_heads(network()) if settings["scenario"] == "task" else network()
        self.strategy = _new_strategy(build, model, settings)
        _require_divisible_steps(self.strategy, settings)
        self._protocol = _Protocol(self.seed, settings["clip_norm"])
        plugins = self.strategy.plugins
        if not isinstance(self.strategy, GatedStrategy):  # Which has both already.
            use_centre_taps(model.modules())
            plugins.insert(0, FastDataPlugin())
        plugins.insert(0, self._protocol)
        if not self.strategy.evaluator.metrics:  # Even with nothing to measure, it costs time at every step.
            self.strategy.plugins = [plugin for plugin in plugins if plugin is not self.strategy.evaluator]

    def train(self, task: int, experience: Any) -> None:
        reseed(self.seed, task)
        self._protocol.task = task
        join_data_parallel(self.strategy)
        self.strategy.train(experience)

    def test(self, experiences: Sequence[Any]) -> list[float]:
        self._protocol.accuracies = []
        self.strategy.eval(list(experiences))
        return self._protocol.accuracies


@contextmanager
def repeatable() -> Iterator[None]:
    """Choose deterministic GPU kernels, and afterwards restore the caller's choice and random generators."""
    # Not `cudnn.flags`: it resets all other flags, TF32 too, and can raise once `fp32_precision` is set.
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    try:
        # Benchmarking picks kernels by their timing, which differs from run to run.
        cudnn.deterministic, cudnn.benchmark = True, False
        with preserved_randomness():
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def strategy_keywords(settings: Settings, model: Any = None, optimizer: Any = None) -> dict[str, Any]:
    """What every method is built with."""
    return {
        "model": model,
        "optimizer": optimizer,
        "criterion": nn.CrossEntropyLoss(),
        "train_mb_size": max(1, settings["batch_size"] // DistributedHelper.world_size),
        "train_epochs": settings["epochs"],
        "eval_mb_size": _TEST_BATCH_SIZE,
        "device": settings["device"],
        "evaluator": None,
    } | ({} if settings["precision"] == "fp32" else {"precision": settings["precision"]})


def _new_strategy(build: StrategyBuilder, model: nn.Module, settings: Settings) -> SupervisedTemplate:
    usable_device(device := settings["device"])
    adam = torch.optim.AdamW if settings["decoupled"] else torch.optim.Adam
    optimizer = adam(
        model.to(device).parameters(), settings["lr"], weight_decay=settings["weight_decay"], fused=True
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers specified")
        return build(**strategy_keywords(settings, model, optimizer))


def _require_divisible_steps(strategy: SupervisedTemplate, settings: Settings) -> None:
    """Several processes share each batch, so that a run means the same on any number of them."""
    count = DistributedHelper.world_size
    if settings["batch_size"] % count:
        raise ValueError(
            f"{count} processes cannot share a batch of {settings['batch_size']}. Change batch_size."
        )
    has_own_loop = type(strategy).training_epoch is not SupervisedTemplate.training_epoch
    if count > 1 and has_own_loop and not isinstance(strategy, GatedStrategy):
        raise ValueError(f"{settings['method']} has a training loop of its own. Run it without torchrun.")


class _Protocol(DistributablePlugin):
    def __init__(self, seed: int, clip_norm: float) -> None:
        super().__init__()
        self.seed = seed
        self.clip_norm = clip_norm
        self.task = 0
        self.accuracies: list[float] = []

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        strategy.optimizer.state.clear()

    def before_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        reseed(self.seed, self.task, strategy.clock.train_exp_epochs)

    def after_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self.clip_norm:
            trained = [p for group in strategy.optimizer.param_groups for p in group["params"]]
            nn.utils.clip_grad_norm_(trained, self.clip_norm, foreach=trained[0].is_cpu or None)

    def after_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if not strategy.loss.isfinite():
            raise FloatingPointError(
                f"The loss of task {self.task} is {strategy.loss.item()}. Lower lr, or the weight of the "
                "method's penalty."
            )

    def before_eval_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._hits: list[torch.Tensor] = []

    def after_eval_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._hits.append(strategy.mb_output.argmax(dim=1) == strategy.mb_y)

    def after_eval_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.accuracies.append(fmean(torch.cat(self._hits).tolist()))
