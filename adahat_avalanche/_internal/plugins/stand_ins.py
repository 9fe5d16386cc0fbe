"""Run a strategy's own `forward` and `criterion` on a copy of it, to learn what they do with the model."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from adahat_avalanche._internal.model import GatedModel
from adahat_avalanche._internal.randomness import preserved_randomness, reseed
from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.structure.heads import class_dim
from adahat_avalanche._internal.structure.replica import Replica


class _StandInModel:
    """Hands its calls to `answer`. Being no multi-task module, it gets what the plain network would get."""

    def __init__(self, model: GatedModel, answer: Callable[[Call], Any]) -> None:
        self._model, self._answer = model, answer

    def __call__(self, *args: Any, task_labels: Any = None, **kwargs: Any) -> Any:
        has_label = task_labels is None and len(args) > 1 and not _takes(self._model.net, args, kwargs)
        return self._answer(Call(args[:-1] if has_label else args, kwargs))

    forward = forward_single_task = __call__

    def __getattr__(self, name: str) -> Any:
        is_part = callable(getattr(self._model.net, name, None))
        return getattr(self._idle if is_part else self._model, name)

    @cached_property
    def _idle(self) -> nn.Module:
        """The network in evaluation mode, in which a call of one of its parts leaves no trace."""
        if self._model.has_gates:
            return self._model.store.prepare(None).module
        return Replica(self._model.net, {}).isolated(share_hooks=False).module


class _ModelCalled(BaseException):
    """Stops the strategy's `forward` as it calls the model."""


def call_of(strategy: Any) -> Call:
    """The arguments with which the strategy calls its network on the current batch."""

    def stop(call: Call) -> None:
        raise _ModelCalled(call)

    try:
        _answered_by(strategy, stop).forward()
    except _ModelCalled as called:
        return called.args[0]
    raise ValueError(
        f"{type(strategy).__name__}.forward never calls `self.model`, so its layers cannot be gated. "
        "Move those steps into the network's own `forward`."
    )


@torch.no_grad()
def scores_classes(strategy: Any, ids: Tensor) -> bool:
    """Whether the loss takes the head's outputs for logits of the classes `ids`, so that masking is harmless.

    An autoencoder's or an embedding's data may have class ids as well, and a regression's whole numbers.
    """
    network = strategy.model.store.network
    if network.head_grows or network.plan.head is None or network.plan.head.output == "other":
        return network.head_grows
    is_one_class = bool((ids == ids[0]).all())  # Then it needs a rival to beat, and a class to be masked.
    width = max(network.plan.head.width, int(ids.max()) + 1, 3 * is_one_class)
    target = ids[:, None].to(network.device) == torch.arange(width, device=network.device)
    signs, absent = target + network.new_zeros(1), ~target.any(0)
    if is_one_class:
        absent[absent.byte().argmax()] = False

    def loss(sign: int, mask_value: float) -> float:
        return _loss_with(strategy, (sign * signs).masked_fill(absent, mask_value))

    with suppress(Exception):  # A loss that fails on such logits expects something else.
        right = loss(1, network.mask_value)
        return right == loss(1, 2 * network.mask_value) and not right >= loss(-1, network.mask_value)
    return False


def _loss_with(strategy: Any, logits: Tensor) -> float:
    """The loss on the current batch, if the head gave these logits."""
    store = strategy.model.store

    def replace(head: nn.Module, args: Any, output: Tensor) -> Tensor:
        positions = output.movedim(class_dim(head), -1).shape[1:-1]
        spread = logits.view(len(logits), *[1] * len(positions), -1).expand(-1, *positions, -1)
        return spread.movedim(-1, class_dim(head)).contiguous()

    def answer(call: Call) -> Any:
        if store.network.plan.head.output == "resizable":
            return logits.clone()
        replica = store.prepare(None).replica.isolated(share_hooks=False)
        replica.modules[store.network.plan.head.name].register_forward_hook(replace)
        return call.copy().run(replica.module)

    stand_in = _answered_by(strategy, answer)
    if isinstance(strategy._criterion, nn.Module):  # It may keep statistics, or a queue of examples.
        stand_in._criterion = copy.deepcopy(strategy._criterion)
    with preserved_randomness():
        reseed(0)
        stand_in.mb_output = stand_in.forward()
        return float(stand_in.criterion())


def _answered_by(strategy: Any, answer: Callable[[Call], Any]) -> Any:
    stand_in = copy.copy(strategy)
    stand_in.model, stand_in.mbatch = _StandInModel(strategy.model, answer), copy.copy(strategy.mbatch)
    return stand_in


def _takes(net: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether all of these are the network's inputs. If not, the last one is a task label."""
    with suppress(TypeError):
        inspect.signature(type(net).forward).bind(net, *args, **kwargs)
        return not isinstance(net, MultiTaskModule)
    return False
