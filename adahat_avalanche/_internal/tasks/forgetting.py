"""Remove a finished task."""

from dataclasses import replace

import torch

from adahat_avalanche._internal.structure.initialisation import redraw
from adahat_avalanche._internal.tasks.store import TaskStore
from adahat_avalanche._internal.tasks.working_copy import load_own


@torch.no_grad()
def forget(store: TaskStore, label: int) -> None:
    training = store.version.training
    if label not in store.version.labels:
        store.version.finished_task(label)  # Which raises.
    if training and (training.label != label or store.version.transaction):
        raise RuntimeError(f"Task {training.label} is still in training. Finish or forget it first.")
    with store.closed():
        others = {other: task for other, task in store.version.finished.items() if other != label}
        version = store.version = replace(
            store.version, usage=store.usage_of(others.values()), finished=others, training=None
        )
        _reset_unclaimed_weights(store)
        # The network still holds the head, the normalisation and the state of whichever task trained last.
        start = version.origin if store.pretrained or not others else others[next(reversed(others))].own
        load_own(store.network, start)
        for tensor in (*store.network.head().values(), *store.method_state.tensors().values()):
            tensor.zero_()
        for module in (store.network.net, store.method_state):
            module.zero_grad()


def _reset_unclaimed_weights(store: TaskStore) -> None:
    """Reset all that no other task claims: the task may have trained more than it kept."""
    network, plan, weights = store.network, store.network.plan, store.network.shared()
    pretrained = store.usage_of().masks(plan)
    claimed = {name: torch.zeros_like(flags) for name, flags in pretrained.items()}
    for task in store.version.finished.values():
        claimed = {name: claimed[name] | flags for name, flags in task.claims(network).masks(plan).items()}
    for name, original in store.version.pretrained_weights.items():
        torch.where(claimed[name], weights[name], original, out=weights[name])
    unused = {name: ~(claimed[name] | pretrained[name]) for name in claimed}
    redraw(plan, weights, unused, torch.ones(plan.n_units))
