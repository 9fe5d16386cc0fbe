"""Read a transaction's snapshot, compare the working copy with it, and go back to it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.structure.network import SharedNetwork
from adahat_avalanche._internal.structure.refusals import same_values
from adahat_avalanche._internal.tasks.version import Transaction


class ReadSnapshot(torch.autograd.Function):
    """The snapshot's values. Their gradient goes to the working copy, where plugins look for it."""

    @staticmethod
    def forward(ctx: Any, snapshot: Tensor, working: Tensor) -> Tensor:
        return snapshot.view_as(snapshot)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


@torch.no_grad()
def revert(network: SharedNetwork, transaction: Transaction, names: Iterable[str]) -> None:
    snapshot, working = transaction.snapshot, network.shared()
    for name in names:
        if isinstance(working[name], nn.Parameter):
            working[name].copy_(snapshot[name])
        else:  # A buffer may have changed its shape.
            working[name].data = snapshot[name].clone()


def edited_constants(network: SharedNetwork, transaction: Transaction) -> list[str]:
    """The buffers that all tasks share, and that have changed."""
    constants, working = transaction.snapshot.keys() - network.plan.shared, network.shared()
    return sorted(name for name in constants if not same_values(working[name], transaction.snapshot[name]))


def edited_settings(network: SharedNetwork, transaction: Transaction | None) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each plain attribute that has changed."""
    old, new = ({}, {}) if transaction is None else (transaction.settings, network.settings())
    return {name: (old[name], new[name]) for name, _ in old.items() - new.items() if name in new}
