"""What the methods that mask single weights have in common."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.methods.packing import pack, unpack
from adahat_avalanche._internal.methods.tapering import Tapered
from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.initialisation import fan_in
from adahat_avalanche._internal.structure.plan import Layer, Plan
from adahat_avalanche._internal.tasks.method import Progress, Tensors
from adahat_avalanche._internal.tasks.training import TaskInTraining

_SAMPLE = 8192  # A layer's quantiles are read from this many scores, so to about half a percent.
_NEARLY_ZERO = 1e-5
_PRIME = 2654435761  # As a stride, it falls in step with no row or kernel.


@dataclass
class WeightMasks(Tapered):
    """A task is a mask on each weight matrix, and a shift of each bias.

    It trains `scores.<weight>` and `shift.<bias>`, and stores the scores as `mask.<weight>`, packed. What the
    user has frozen stays as the last task had it.
    """

    stored: ClassVar[tuple[str, ...]] = ("shift.",)
    """How the names begin of the entries that are stored beside the masks."""

    def begin(self, task: TaskInTraining) -> Tensors:
        state = {key: t for key, t in task.previous.items() if key.partition(".")[2] not in task.trainable}
        for layer in task.plan.layers:
            if layer.weight in task.trainable:
                state[f"scores.{layer.weight}"] = nn.Parameter(self.first_scores(task, layer))
            if layer.bias in task.trainable:
                state[f"shift.{layer.bias}"] = nn.Parameter(task.network.new_zeros(layer.rows.units))
        return state

    def first_scores(self, task: TaskInTraining, layer: Layer) -> Tensor:
        """The scores with which a task begins, in the shape of the layer's weight."""
        raise NotImplementedError

    def flags(self, name: str, state: Tensors) -> Tensor:
        """Which weights of this name the task in training would keep, if it ended now."""
        return state[f"scores.{name}"] > 0

    def masked(self, name: str, weight: Tensor, state: Tensors, progress: Progress) -> Tensor:
        """The weight as a training step sees it."""
        return StraightThrough.apply(weight, state[f"scores.{name}"], self.flags(name, state))

    def weights(self, plan: Plan, shared: Tensors, state: Tensors, progress: Progress | None) -> Tensors:
        adapted = {name: shared[name].detach() + shift for name, shift in entries(state, "shift").items()}
        if progress is not None:
            adapted |= {n: self.masked(n, shared[n], state, progress) for n in entries(state, "scores")}
        masks = self._masks(state) if progress is None else _stored(state)
        adapted |= {name: shared[name] * flags for name, flags in masks}
        # Weight normalisation divides by each row's length, and a mask may leave a row empty.
        return adapted | {name: adapted[name] + _NEARLY_ZERO for name in plan.normalised if name in adapted}

    def claims(self, plan: Plan, state: Tensors) -> Claims:
        whole = dict.fromkeys(plan.shared, torch.tensor(True))
        return Claims.of_weights(plan, whole | dict(self._masks(state)))

    def finish(self, task: TaskInTraining) -> Tensors:
        packed = {f"mask.{name}": pack(flags) for name, flags in self._masks(task.state)}
        return {key: t for key, t in task.state.items() if key.startswith(self.stored)} | packed

    def carried_over(self, state: Tensors) -> Tensors:
        return {}  # Scores are as large as the network.

    def _masks(self, state: Tensors) -> Iterator[tuple[str, Tensor]]:
        yield from _stored(state)
        yield from ((name, self.flags(name, state)) for name in entries(state, "scores"))


class StraightThrough(torch.autograd.Function):
    """`weight * mask`, with the mask's gradient handed to the scores that it was made from."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(weight, mask := mask.to(weight.dtype))
        return weight * mask

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (weight, mask), (by_weight, by_scores, _) = ctx.saved_tensors, ctx.needs_input_grad
        return gradient * mask if by_weight else None, gradient * weight if by_scores else None, None


def entries(state: Tensors, kind: str) -> dict[str, Tensor]:
    """The state's entries `<kind>.<weight>`, by the weight's name."""
    prefix = f"{kind}."
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def _stored(state: Tensors) -> Iterator[tuple[str, Tensor]]:
    return ((name, unpack(packed)) for name, packed in entries(state, "mask").items())


def sample_of(scores: Tensor) -> Tensor:
    """The scores at the same places each time, and all of them if they are few."""
    return scores.detach().take(_places(scores.numel(), scores.device))


def threshold(sample: Tensor, share: float) -> Tensor:
    """The value above which this share of the sample lies."""
    return sample.kthvalue(max(1, round((1 - share) * len(sample)))).values


def rows_of(claims: Claims, plan: Plan, layer: Layer) -> Tensor:
    """The claims on one layer's rows."""
    return dict(plan.by_layer(claims.rows))[layer]


def is_pretrained(task: TaskInTraining, layer: Layer) -> bool:
    return bool(rows_of(task.pretrained, task.plan, layer).any())


def make_signed_constant(
    task: TaskInTraining, density: Callable[[Sequence[int]], float], gain: float = 1.0
) -> None:
    """Make the free weights of each layer differ in their signs alone.

    At their size, a signal grows by `gain` if a share `density(layer.shape)` of them carries it.
    """
    claimed = task.usage.masks(task.plan)
    for layer in task.plan.layers:
        weight = task.shared[layer.weight]
        if layer.weight in task.trainable and not claimed[layer.weight].all():
            signs = weight.sign()
            if not layer.is_table and not signs.all():  # A table's padding row must stay 0.
                signs = torch.where(signs == 0, torch.randn_like(weight).sign(), signs)
            sized = signs * gain * (fan_in(layer) * density(layer.shape)) ** -0.5
            torch.where(claimed[layer.weight], weight, sized, out=weight)


@lru_cache(maxsize=256)
def _places(size: int, device: torch.device) -> Tensor:
    return torch.arange(min(size, _SAMPLE), device=device) * _PRIME % size
