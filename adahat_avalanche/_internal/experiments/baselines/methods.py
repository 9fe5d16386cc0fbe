"""The methods that ours are compared with. Each takes `Naive`'s arguments, and its own settings.

The defaults are the paper's. It has no SI or MAS, so theirs are the values tuned on Permuted MNIST.
"""

import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from adahat_avalanche._internal import checkpoints
from adahat_avalanche._internal.experiments.baselines.plugins import (
    FastReplay,
    Freeze,
    FrozenTeacherLwF,
    MergedEWC,
    SharedMAS,
    SharedSI,
)
from adahat_avalanche._internal.experiments.baselines.weight_merging import Merge, MergeAdapters
from adahat_avalanche._internal.experiments.settings import Settings
from adahat_avalanche._internal.precision import MixedPrecision
from adahat_avalanche._internal.validation import number, whole_number

# The paper's values. Coupled, the decay would outweigh a gradient clipped this short, and no task be learned.
REGULARISATION: Settings = {"clip_norm": 1e-3, "weight_decay": 3.5e-4, "decoupled": True}


class Baseline(MixedPrecision):
    """`Naive` with mixed precision and checkpoints. As in Avalanche, a plugin makes it another method."""

    def _before_backward(self, **kwargs: Any) -> None:
        # LwF makes two more forward passes here.
        with self.autocast():
            super()._before_backward(**kwargs)

    def adapt_to(self, experiences: Sequence[Any]) -> None:
        """Give the model the heads that training on `experiences` would."""
        self.model.train()
        for experience in experiences:
            self.experience = experience
            self.model_adaptation()

    def save(self, path: str | os.PathLike[str]) -> None:
        checkpoints.save(self, path)

    def load(self, path: str | os.PathLike[str], finished: Sequence[Any]) -> None:
        """Go on, in a fresh strategy, from a checkpoint written after the `finished` experiences."""
        self.adapt_to(finished)
        checkpoints.load(self, path)
        # LwF's teacher and replay's examples follow from the weights and the data, so they are not stored.
        for plugin in self.plugins:
            if isinstance(plugin, FrozenTeacherLwF | FastReplay):
                for task, experience in enumerate(finished):
                    clock = SimpleNamespace(train_exp_counter=task)
                    plugin.after_training_exp(
                        SimpleNamespace(model=self.model, experience=experience, clock=clock)
                    )


def finetuning(**kwargs: Any) -> Baseline:
    return Baseline(**kwargs)


def freezing(**kwargs: Any) -> Baseline:
    return Baseline(plugins=[Freeze()], **kwargs)


def lwf(*, lwf_lambda: float = 0.1, temperature: float = 2.0, **kwargs: Any) -> Baseline:
    lwf_lambda = number(above=0).check("lwf_lambda", lwf_lambda)
    temperature = number(above=0).check("temperature", temperature)
    return Baseline(plugins=[FrozenTeacherLwF(lwf_lambda, temperature)], **kwargs)


def ewc(*, ewc_lambda: float = 5000.0, **kwargs: Any) -> Baseline:
    ewc_lambda = number(above=0).check("ewc_lambda", ewc_lambda)
    return Baseline(plugins=[MergedEWC(ewc_lambda)], **kwargs)


def si(*, si_lambda: float = 30.0, **kwargs: Any) -> Baseline:
    si_lambda = number(above=0).check("si_lambda", si_lambda)
    return Baseline(plugins=[SharedSI(si_lambda)], **kwargs)


def mas(*, mas_lambda: float = 0.01, **kwargs: Any) -> Baseline:
    mas_lambda = number(above=0).check("mas_lambda", mas_lambda)
    return Baseline(plugins=[SharedMAS(mas_lambda)], **kwargs)


def replay(*, mem_size: int = 200, **kwargs: Any) -> Baseline:
    number(at_least=1).check("mem_size", mem_size)
    return Baseline(plugins=[FastReplay(int(mem_size))], **kwargs)


def merging(*, lora_rank: int | None = None, plugins: Sequence[Any] = (), **kwargs: Any) -> Baseline:
    lora_rank = whole_number().or_none().check("lora_rank", lora_rank)
    return Baseline(plugins=[Merge() if lora_rank is None else MergeAdapters(lora_rank), *plugins], **kwargs)
