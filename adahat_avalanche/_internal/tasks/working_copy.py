"""The tensors that belong to the task in training: its head, its normalisation and its method's state."""

from collections.abc import Container, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.structure.network import SharedNetwork
from adahat_avalanche._internal.tasks.method import Tensors
from adahat_avalanche._internal.tasks.training import MethodState


class Savepoint:
    """A copy of the head, the normalisation and a method's `state`, for a rollback."""

    def __init__(self, network: SharedNetwork, method_state: MethodState, state: Tensors) -> None:
        self._network, self._method_state = network, method_state
        self._state = deepcopy(state)
        self._own, self._head = copied(network.per_task()), copied(network.head())
        modules = (
            m for m in network.net.modules() if type(m).get_extra_state is not nn.Module.get_extra_state
        )
        self._extras = {module: deepcopy(module.get_extra_state()) for module in modules}

    def restore(self) -> None:
        self._method_state.hold(deepcopy(self._state))
        for tensor in list(self._head.values())[:1]:
            self._network.resize_head(len(tensor))
        load_own(self._network, self._own | self._head)
        for module, state in self._extras.items():
            module.set_extra_state(state)


def copied(tensors: Tensors) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def as_parameters(tensors: Tensors, names: Container[str]) -> dict[str, Tensor]:
    """The tensors, with those of these names made trainable."""
    return {name: nn.Parameter(tensor) if name in names else tensor for name, tensor in tensors.items()}


@torch.no_grad()
def load_own(network: SharedNetwork, own: Tensors) -> None:
    """Put a task's own tensors in the network. A head that is narrower than the network's fills its top."""
    for name, tensor in network.per_task().items():
        tensor.copy_(own.get(name, tensor))
    for name in network.head_names:
        if name in own:
            network.resize_head(max(len(own[name]), *map(len, network.head().values())))
            network.head()[name][: len(own[name])] = own[name]


def origin_of(network: SharedNetwork, classes: Sequence[int] | None, earlier: Tensors) -> dict[str, Tensor]:
    """The tensors that tasks start from. They include a head that is no classifier: it may be pretrained."""
    return {**copied(network.head() if classes is None else {}), **earlier, **copied(network.per_task())}


def head_for(
    network: SharedNetwork, classes: Sequence[int] | None, head: Tensors, known: Tensor | None
) -> tuple[dict[str, Tensor], Tensor | None]:
    """A head that covers `classes`, and flags on them.

    Args:
        classes: The class ids in the task's data, or None if its targets are something else.
        head: The head to start from, or an empty dictionary for a fresh one.
        known: Flags on the classes that it has had so far.
    """
    spec = network.plan.head
    if spec is None:
        return {}, None
    # A head of Avalanche's starts narrow and grows, and so does any that the network lets us resize.
    fits_classes = classes is not None and (spec.output == "resizable" or network.head_grows)
    head = dict(head) or _drawn(network, network.first_width if fits_classes else spec.width)
    width = len(head[network.head_names[0]])
    if classes is None:
        return head, None
    if max(classes) >= width:
        width, old = max(classes) + 1, head
        head = {
            name: torch.cat([old[name], t[len(old[name]) :]]) for name, t in _drawn(network, width).items()
        }
    flags = torch.full((width,), not network.masks_classes, device=network.device)
    if known is not None:
        flags[: len(known)] = known
    flags[list(classes)] = True
    return head, flags


def _drawn(network: SharedNetwork, width: int) -> dict[str, Tensor]:
    like = network.head()[network.head_names[0]]
    fresh = nn.Linear(like[0].numel(), width).requires_grad_(False)
    tensors = fresh.weight.view(width, *like.shape[1:]).to(like), fresh.bias.to(like)
    return dict(zip(network.head_names, tensors, strict=True))
