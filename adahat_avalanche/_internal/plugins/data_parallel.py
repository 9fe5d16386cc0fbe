"""Train a strategy in several processes, each on a share of every batch."""

from typing import Any

import torch
from avalanche.distributed import DistributedHelper
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from adahat_avalanche._internal import processes
from adahat_avalanche._internal.data.sharding import load_whole, share_out
from adahat_avalanche._internal.plugins.distributable import DistributablePlugin
from adahat_avalanche._internal.randomness import random_state, reseed, set_random_state


def join_data_parallel(strategy: Any) -> None:
    """In a distributed run, make the plugin the strategy's last, so that it sees every term of the loss."""
    if DistributedHelper.is_distributed and not isinstance(strategy.plugins[-1], DataParallelPlugin):
        others = [plugin for plugin in strategy.plugins if not isinstance(plugin, DataParallelPlugin)]
        # A new list, since Avalanche may be walking the old one.
        strategy.plugins = [*others, DataParallelPlugin()]


class DataParallelPlugin(DistributablePlugin):
    """Averages the gradients over the processes, and keeps their weights, losses and decisions alike."""

    def __init__(self) -> None:
        super().__init__()
        self._parallel: DistributedDataParallel | None = None

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._parallel = None  # One whose backward pass was interrupted refuses to make another.
        processes.align(strategy.model)

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        own = int(torch.randint(2**31, ())), strategy._stop_training
        self._seed, strategy._stop_training = processes.as_in_first(own)
        share_out(strategy.dataloader, self._seed)

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        trained = [p for group in strategy.optimizer.param_groups for p in group["params"] if p.requires_grad]
        if self._parallel is None or set(self._parallel.parameters()) != set(trained):
            module = _LossOf(trained)
            self._parallel = DistributedDataParallel(module, find_unused_parameters=True, init_sync=False)
        strategy.loss = self._parallel(strategy.loss)

    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        """A rule or an optimizer that draws random numbers must draw the same ones in every process."""
        self._own_draws = random_state()
        reseed(self._seed, strategy.clock.train_exp_iterations)

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        set_random_state(self._own_draws)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._parallel = None
        processes.align(strategy.model)

    def before_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        load_whole(strategy.dataloader)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DataParallelPlugin, ()


class _LossOf(nn.Module):
    """Shows `DistributedDataParallel` a step's parameters, and the finished loss as their output.

    A wrapper around the model would miss the penalties, the parameters that each task brings, and a plugin's
    further calls of the model.
    """

    def __init__(self, trained: list[Tensor]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(trained)

    def forward(self, loss: Tensor) -> Tensor:
        """With the value of all processes' mean, so that a NaN stops them together."""
        mean = loss.detach() / DistributedHelper.world_size
        torch.distributed.all_reduce(mean)
        return loss + (mean - loss.detach())
