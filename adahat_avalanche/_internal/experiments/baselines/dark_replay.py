"""Avalanche's DER++ (Buzzega et al., 2020), on a network with a head for each task."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from avalanche.models import avalanche_forward
from avalanche.training.supervised.der import DER, ClassBalancedBufferWithLogits
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from adahat_avalanche._internal.experiments.baselines.taper import Taper
from adahat_avalanche._internal.precision import MixedPrecision
from adahat_avalanche._internal.validation import number, whole_number

_MASKED = -1000.0  # What Avalanche's heads give to a class that they do not have.


def der(
    *, mem_size: int = 2000, alpha: float = 0.5, beta: float = 0.5, taper: bool = True, **kwargs: Any
) -> DarkReplay:
    """`alpha` weighs the loss on the stored logits, and `beta` that on the stored labels."""
    strategy = DarkReplay(plugins=[Taper()] * taper, **kwargs)
    # Avalanche lets no argument of DER's through the constructor of a class that is mixed in before it.
    strategy.storage_policy = _Memory(whole_number().check("mem_size", mem_size))
    strategy.alpha = number(at_least=0).check("alpha", alpha)
    strategy.beta = number(at_least=0).check("beta", beta)
    return strategy


class DarkReplay(MixedPrecision, DER):
    """Avalanche's would call the network without a task label, and needs all heads to be of one width."""

    def forward(self) -> Tensor:
        return _widened(super().forward(), self.width)

    @cached_property
    def width(self) -> int:
        return 1 + max(int(max(experience.dataset.targets)) for experience in self.experience.origin_stream)

    def _before_training_epoch(self, **kwargs: Any) -> None:
        if len(memory := self.storage_policy.buffer):  # Avalanche replays none unless they fill a batch.
            sampler = RandomSampler(memory, num_samples=self.batch_size_mem * len(self.dataloader))
            self.replay_loader = iter(DataLoader(memory.train(), self.batch_size_mem, sampler=sampler))
        super()._before_training_epoch(**kwargs)


class _Memory(ClassBalancedBufferWithLogits):
    def update(self, strategy: Any, **kwargs: Any) -> None:
        """It is offered no more examples than it holds: Avalanche computes the logits of all, one by one."""
        dataset = strategy.experience.dataset
        offered = dataset.subset(torch.randperm(len(dataset))[: self.max_size].tolist())
        stand_in = SimpleNamespace(
            experience=SimpleNamespace(dataset=offered),
            model=_OneTask(strategy.model, dataset.targets_task_labels[0], strategy.width),
            train_mb_size=strategy.train_mb_size,
            device=strategy.device,
        )
        super().update(stand_in, **kwargs)


class _OneTask(nn.Module):
    def __init__(self, model: nn.Module, label: int, width: int) -> None:
        super().__init__()
        self.model, self.label, self.width = model, label, width

    def forward(self, x: Tensor) -> Tensor:
        return _widened(avalanche_forward(self.model, x, self.label), self.width)


def _widened(logits: Tensor, width: int) -> Tensor:
    return nn.functional.pad(logits, (0, max(0, width - logits.shape[1])), value=_MASKED)
