"""A fixed sample of each task, and a strategy's answers to it, taken so that training does not notice."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adahat_avalanche._internal.data import batches
from adahat_avalanche._internal.model import GatedModel
from adahat_avalanche._internal.plugins.tasks import evaluating
from adahat_avalanche._internal.randomness import preserved_randomness, reseed
from adahat_avalanche._internal.validation import whole_number


@dataclass
class Sample:
    """The examples at `positions` of an experience's data set, in batches."""

    experience: Any
    positions: list[int]
    batches: list[list[Tensor]]

    @property
    def targets(self) -> Tensor:
        return torch.cat([batch[1] for batch in self.batches])

    def outputs(self, strategy: Any) -> Iterator[Tensor]:
        """Each batch's logits, from the strategy's own forward pass. Call it within `observing`."""
        stand_in = copy.copy(strategy)  # The real one may be in the middle of a batch of its own.
        stand_in.experience, stand_in.is_training = self.experience, False
        stand_in.adapted_dataset = self.experience.dataset
        for batch in self.batches:
            # The copy is for networks that overwrite their input.
            stand_in.mbatch = [column.to(strategy.device, copy=True) for column in batch]
            with evaluating(stand_in):
                output = stand_in.forward()
            yield output.cpu()

    def right(self, strategy: Any) -> Tensor:
        """Whether each example is classified correctly. Call it within `observing`."""
        return torch.cat([logits.argmax(1) for logits in self.outputs(strategy)]) == self.targets


class Sampler:
    """Draws the same sample of a task every time, so that checkpoints need hold no examples."""

    def __init__(self, name: str, stream: Iterable[Any], size: int, batch_size: int, seed: int) -> None:
        experiences = list(stream) if isinstance(stream, Iterable) else []
        if not experiences or not all(hasattr(experience, "dataset") for experience in experiences):
            raise ValueError(
                f"{name} must be a stream or a list of experiences, such as `benchmark.test_stream`; this "
                f"{type(stream).__name__} is empty or holds something else."
            )
        self.name = name
        self.experiences = {experience.current_experience: experience for experience in experiences}
        self.size = whole_number().check("sample_size", size)
        self.batch_size = whole_number().check("batch_size", batch_size)
        self.seed = whole_number(at_least=0).check("seed", seed)

    def require(self, task: int) -> None:
        if task not in self.experiences or len(self.experiences[task].dataset) == 0:
            raise ValueError(
                f"Experience {task} is being trained, but {self.name} has no examples of it. Give a stream "
                "of the same benchmark, with an experience for each that is trained."
            )

    def draw(self, task: int) -> Sample:
        experience = self.experiences[task]
        order = np.random.default_rng([self.seed, task]).permutation(len(experience.dataset))
        positions = sorted(order[: self.size].tolist())
        # Even batches, since some networks fail on a last batch of one.
        parts = ceil(len(positions) / self.batch_size)
        with preserved_randomness():
            reseed(self.seed, task)  # Some data sets have random transforms even for evaluation.
            (whole,) = batches(experience.dataset.eval().subset(positions), len(positions))
        split = zip(*(column.tensor_split(parts) for column in whole), strict=True)
        return Sample(experience, positions, [list(batch) for batch in split])


@contextmanager
def observing(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards every module's mode and the generators are as before."""
    modes = {module: module.training for module in model.modules()}
    constant = model.constant_weights() if isinstance(model, GatedModel) else nullcontext()
    try:
        with preserved_randomness(), torch.no_grad(), constant:
            model.eval()
            yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():
            if module.training != mode:
                module.training = mode


def share_of(right: Tensor) -> float:
    return int(right.sum()) / len(right)
