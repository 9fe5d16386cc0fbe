"""SparseHAT's method: no shared weight is trained, and each task learns which of them it uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from adahat_avalanche._internal.methods.packing import unpack
from adahat_avalanche._internal.methods.weight_masks import (
    WeightMasks,
    entries,
    is_pretrained,
    make_signed_constant,
    rows_of,
    sample_of,
    threshold,
)
from adahat_avalanche._internal.protection.step_limits import size_of
from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.plan import Layer, Plan
from adahat_avalanche._internal.tasks.method import Progress, Tensors
from adahat_avalanche._internal.tasks.training import TaskInTraining

# Scores are in units of the noise that they start with.
_ON_PER_ROOT = 22  # A layer of n weights uses this many times √n of them,
_DENSITIES = 0.05, 0.45  # but no smaller or larger a share than these.
_LEAST_IN_ROW = 16  # Where rows are short, the share is raised for each to have this many.
_LEAST_IN_KERNELS = 2**15  # A convolution uses more, since each of its weights works at many positions.
_SMALL_LAYER = 4096  # A mask on fewer weights says too little, so their rows get a gain too.
_SPREAD = 2.0  # The deviation to which a convolution's scores are rescaled for the next task.
_LEVELS = 24  # They are kept in a byte each, at this many levels to a deviation.
_INHERITED = 3.0  # Without those scores: what a weight's score gains if the last task used it.
_SETTLED = 3.0  # The score of a weight that is known to be wanted.
_PRETRAINED = 2.0  # What a pretrained weight of its layer's usual size has to lose before its gate narrows.
_RATE, _STEPS_AT_RATE = 0.1, 1000  # After those the rate falls, or noise alone would flip the gates.
_WARM_UP = 0.1  # The share of those steps in which it rises, while the new head is still random.
_SOFTNESS = 1.0  # The range of scores over which a gate opens, as a task begins.
_HARD_FROM = 0.7  # The share of a task's steps after which its gates are binary.
_HALF = torch.tensor(0.5, device="cpu")  # Any device takes it as a number, with no copy to wait for.
_MOMENTS = "mean", "square", "step"
_ADAM: dict[str, Any] = {"beta1": 0.5, "beta2": 0.999, "eps": 1e-12, "weight_decay": 0, "fused": True}


@dataclass
class SparseAttention(WeightMasks):
    """Hard attention on single weights: a task uses those whose score is above 0.

    The scores have an Adam of their own, whatever the user's optimizer is, and its moments are in the state.
    """

    fine_tunes = True
    stored = "shift.", "gain."

    def begin(self, task: TaskInTraining) -> Tensors:
        state = dict(super().begin(task))
        make_signed_constant(task, _density)
        for layer in task.plan.layers:
            if layer.weight in task.trainable and _hands_on_scores(task, layer):
                state[f"last.{layer.weight}"] = torch.zeros_like(task.shared[layer.weight], dtype=torch.int8)
            if layer.size < _SMALL_LAYER and layer.weight in task.trainable:
                gains = task.network.new_zeros(layer.rows.units)
                state[f"gain.{layer.weight}"] = nn.Parameter(layer.on_rows(gains))
        return _with_moments(state)

    def first_scores(self, task: TaskInTraining, layer: Layer) -> Tensor:
        weight = task.shared[layer.weight]
        if is_pretrained(task, layer):  # Every gate is open, and those of small weights close soonest.
            sizes = weight.abs().float()
            return _SOFTNESS / 2 + _PRETRAINED * sizes / (sizes.square().mean().sqrt() + 1e-12)
        scores = torch.randn_like(weight, dtype=torch.float32)
        if _has_fixed_sizes(task, layer):
            return scores.add_(_SETTLED)
        last = task.state.get(f"last.{layer.weight}")
        if last is not None and last.any():  # `forget` wipes them.
            scores.div_(_LEVELS).add_(last, alpha=_SPREAD / _LEVELS)
        elif (inherited := task.previous.get(f"mask.{layer.weight}")) is not None:
            scores.add_(unpack(inherited), alpha=_INHERITED)
        elif (spread := weight.abs().std()) > 0:  # The network as it came, with its small weights pruned.
            scores.mul_(0.1).add_(weight.abs() / spread)
        return scores.sub_(threshold(sample_of(scores), _density(layer.shape)))

    def sizes(self, task: TaskInTraining) -> Tensors:
        sizes = {}
        for layer in task.plan.layers:
            if is_pretrained(task, layer):
                sizes[f"gain.{layer.weight}"] = task.network.new_zeros() + 1
                if layer.bias is not None:
                    sizes[f"shift.{layer.bias}"] = size_of(task.shared[layer.bias])
        return {name: size for name, size in sizes.items() if name in task.state}

    def resume(self, state: Tensors) -> Tensors:
        scores = {}
        for name, packed in entries(state, "mask").items():
            # Spread out, or a shift that is meant to close a few gates would close all.
            limits = torch.where(unpack(packed), 2 * _SETTLED, -2 * _SETTLED)
            scores[f"scores.{name}"] = nn.Parameter(limits * torch.rand_like(limits))
        return _with_moments({key: t for key, t in state.items() if not key.startswith("mask.")} | scores)

    def after_resume(self, task: TaskInTraining) -> None:
        # With random scores, noise would close the gates of large pretrained weights.
        for layer in task.plan.layers:
            if (scores := task.state.get(f"scores.{layer.weight}")) is not None and is_pretrained(
                task, layer
            ):
                scores.copy_(torch.where(scores > 0, self.first_scores(task, layer), scores - _SOFTNESS / 2))

    def carried_over(self, state: Tensors) -> Tensors:
        return {f"last.{name}": _as_bytes(state[f"scores.{name}"]) for name in entries(state, "last")}

    def weights(self, plan: Plan, shared: Tensors, state: Tensors, progress: Progress | None) -> Tensors:
        adapted = dict(super().weights(plan, shared, state, progress))
        return adapted | {name: adapted[name] * (1 + gain) for name, gain in entries(state, "gain").items()}

    def masked(self, name: str, weight: Tensor, state: Tensors, progress: Progress) -> Tensor:
        softness = max(1e-6, _SOFTNESS * (1 - progress.done / _HARD_FROM))
        return _SoftlyGated.apply(weight.detach(), state[f"scores.{name}"], softness)

    def claims(self, plan: Plan, state: Tensors) -> Claims:
        return Claims.everything(plan)

    def own_step(self, state: Tensors, progress: Progress, pace: float) -> None:
        trained = {name: s for name, s in entries(state, "scores").items() if s.grad is not None}
        if not (rows := [_adam_operands(name, state) for name in trained]):
            return
        scores, gradients, means, squares, steps = map(list, zip(*rows, strict=True))
        rate = pace * _rate(progress)
        adam(scores, gradients, means, squares, [], steps, lr=rate, amsgrad=False, maximize=False, **_ADAM)
        for its_scores in trained.values():
            its_scores.grad = None
            if (progress.batches - progress.batch) % 4 == 0:  # They drift little in four steps.
                _limit_entropy(its_scores)


class _SoftlyGated(torch.autograd.Function):
    """The weight times a gate that opens as its score rises through 0. The gradient goes straight through."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, scores: Tensor, softness: float) -> Tensor:
        ctx.save_for_backward(weight)
        gate = torch.add(_HALF, scores, alpha=1 / softness).clamp_(0, 1)
        return gate.mul_(weight).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient * ctx.saved_tensors[0], None


def _adam_operands(name: str, state: Tensors) -> list[Tensor]:
    """In the order of their memory, since the fused kernel would copy a channels-last gradient."""
    scores: Any = state[f"scores.{name}"]
    mean, square, step = (state[f"{kind}.{name}"] for kind in _MOMENTS)
    order = (0, 2, 3, 1) if scores.ndim == 4 and scores.stride(1) == 1 else None
    return [t.permute(order) if order else t for t in (scores, scores.grad, mean, square)] + [step]


def _density(shape: Sequence[int]) -> float:
    """The share of a new layer's weights that a task uses."""
    in_kernels = _LEAST_IN_KERNELS / math.prod(shape) if math.prod(shape[2:]) > 1 else 0
    return min(max(_budget(shape), in_kernels), _DENSITIES[1])


def _budget(shape: Sequence[int]) -> float:
    """The share of a matrix that a task may single out: new weights to use, or pretrained ones to drop."""
    size = math.prod(shape)
    wanted = max(_ON_PER_ROOT * math.sqrt(size), _LEAST_IN_ROW * shape[0]) / size
    return min(max(wanted, _DENSITIES[0]), _DENSITIES[1])


def _as_bytes(scores: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(scores := scores.detach().float(), correction=0)
    return ((scores - mean) * _LEVELS / (deviation + 1e-12)).round().clamp(-127, 127).to(torch.int8)


def _rate(progress: Progress) -> float:
    made = progress.done * progress.steps
    warm_up = made / (_WARM_UP * min(progress.steps, _STEPS_AT_RATE))
    return _RATE * min(1, warm_up, math.sqrt(_STEPS_AT_RATE / made))


def _hands_on_scores(task: TaskInTraining, layer: Layer) -> bool:
    """Convolutions' features improve from task to task. In a matrix, old scores only slow a new task down."""
    return len(layer.shape) > 2 and not is_pretrained(task, layer)


def _has_fixed_sizes(task: TaskInTraining, layer: Layer) -> bool:
    """Whether other tasks claim the layer with weights that were never scaled up for a sparse mask."""
    sizes = task.shared[layer.weight].abs()
    return bool(rows_of(task.usage, task.plan, layer).all() and ((sizes > 0) & (sizes < sizes.max())).any())


def _limit_entropy(scores: Tensor) -> None:
    """Shift a layer's scores as little as it takes for few weights to be on, or else few to be off."""
    sample = sample_of(scores)
    down = threshold(sample, _density(scores.shape)).clamp(min=0)
    up = -threshold(sample, 1 - _budget(scores.shape)).clamp(max=0)
    scores.add_(torch.where(down < up, -down, up))


def _with_moments(state: Tensors) -> Tensors:
    moments: dict[str, Tensor] = {}
    for name, scores in entries(state, "scores").items():
        zeros = torch.zeros_like(scores), torch.zeros_like(scores), scores.new_zeros(())
        moments |= {f"{kind}.{name}": tensor for kind, tensor in zip(_MOMENTS, zeros, strict=True)}
    return {**state, **moments}
