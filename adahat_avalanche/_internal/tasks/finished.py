"""A finished task, and its one forward path."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from adahat_avalanche._internal.kernels.narrowing import narrow, plan_narrowing
from adahat_avalanche._internal.structure.calls import map_tensors
from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.network import SharedNetwork
from adahat_avalanche._internal.structure.replica import Replica
from adahat_avalanche._internal.tasks.method import Method, Tensors, unit_factors

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
TENSOR_FIELDS = "state", "own", "classes", "profile", "empty_batch"


@dataclass(frozen=True)
class FinishedTask:
    """All that a task keeps. No module registers these tensors, so no optimizer or plugin can find them.

    Args:
        state: What its method stored.
        own: Its head and its copies of the plan's `per_task` tensors, by their names in the network.
        width: The number of its head's outputs.
        classes: Flags of shape (width,) on its classes, or None if its targets are not class ids.
        profile: The statistics by which it is inferred.
        empty_batch: A batch of no examples, which keeps the input's shape and type, if that is one tensor.
        fingerprint: A hash by which its training data is known again.
        settings: Plain attributes of modules that training has changed, as this task knew them.
        learned: The entries of its state that were `nn.Parameter`s, and train on if the task returns.
    """

    method: Method
    state: Tensors
    own: Tensors
    width: int
    classes: Tensor | None
    profile: Tensors = field(default_factory=dict)
    empty_batch: Tensor | None = None
    fingerprint: str | None = None
    learned: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)

    def map(self, function: Callable[[Tensor], Tensor]) -> FinishedTask:
        return replace(self, **{name: map_tensors(function, getattr(self, name)) for name in TENSOR_FIELDS})

    def claims(self, network: SharedNetwork) -> Claims:
        return self.method.claims(network.plan, self.state).to(network.device)

    def prepare(self, network: SharedNetwork, shared: Tensors, claims: Claims | None = None) -> PreparedTask:
        """The task in evaluation mode, on copies of its tensors and of the `shared` ones that it claims."""
        plan, claims = network.plan, claims or self.claims(network)
        masks, state = claims.masks(plan), _cloned(self.state)
        visible = {n: _masked(t, masks[n]) if n in masks else t.clone() for n, t in shared.items()}
        adapted = self.method.weights(plan, {name: visible[name] for name in plan.shared}, state, None)
        tensors = {**visible, **adapted, **_cloned(self.own)}
        tensors |= network.gated(tensors, plan.by_gate(claims.units), [])
        factors = unit_factors(self.method, plan, state, self.method.gates(plan, state, None))
        if factors is not None:
            # These are copies already, and a second one would double the cost.
            in_place = not torch.is_grad_enabled() and adapted.keys() <= plan.bias_sizes.keys()
            tensors |= network.gated(
                tensors, plan.by_gate(factors), list(plan.layers), Tensor.mul_ if in_place else torch.mul
            )
        replica = network.replica(tensors, absent_classes(self.classes), self.settings).isolated(
            share_hooks=True
        )
        nonzero = {name: flags for name, flags in masks.items() if name not in adapted}
        return PreparedTask(replica, nonzero, self.classes)


@dataclass(frozen=True)
class PreparedTask:
    """A task's replica, with flags on the weights that may be other than 0 in it."""

    replica: Replica
    nonzero: Mapping[str, Tensor]
    classes: Tensor | None

    @property
    def module(self) -> Any:
        return self.replica.module

    def standalone(self) -> Any:
        """The replica as a network like any other, with `nn.Parameter`s and hooks of its own."""
        return self.replica.isolated(share_hooks=False).with_parameters()

    def narrowed(self) -> PreparedTask:
        """Without the arithmetic of its closed units, which is worth the set-up for several batches."""
        narrow(self.replica, plan_narrowing(self.replica, self.nonzero, {}))
        return self


def absent_classes(classes: Tensor | None) -> Tensor | None:
    return None if classes is None or classes.all() else ~classes


def _masked(weight: Tensor, flags: Tensor) -> Tensor:
    """0 outside the flags, whatever is there: a product would keep a NaN, and the sign of a zero."""
    if weight.requires_grad and torch.is_grad_enabled():
        return torch.where(flags, weight, 0.0)
    bits = weight.detach().view(_INTEGERS[weight.itemsize])  # On a CPU this is several times as quick.
    return (bits & -flags.to(bits.dtype)).view(weight.dtype)


def _cloned(tensors: Tensors) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}
