"""Remove a finished task from a gated network."""

import torch

from adahat_avalanche.gating.fresh import redraw
from adahat_avalanche.gating.task_store import TaskStore


@torch.no_grad()
def forget(model: TaskStore, task: int) -> None:
    model.state_of(task)
    if model.active_task is not None:
        raise RuntimeError(f"Task {model.active_task} is still in training. Forget a task between tasks.")
    del model.finished[str(task)]
    model.tally.clear()
    if str(task) in model.profiles:
        del model.profiles[str(task)]
    model.backbone.heads.remove(task)
    _reset_unused_weights(model)
    # The network itself still holds the gates and the normalisation of whichever task trained last.
    model.embedding.zero_()
    start = model.origin if model.pretrained or not model.tasks else model.state_of(model.tasks[-1]).own
    model.backbone.load_own(start.tensors())
    model.zero_grad()
    model.update_heads()
    if model.settled is not None:
        model.settle()


def _reset_unused_weights(model: TaskStore) -> None:
    """Reset all that no other task uses: while its gates were soft, the task trained more than it kept."""
    plan, weights = model.plan, model.backbone.tensors
    pretrained = dict(plan.per_weight(*model.pretrained_flags(), torch.logical_and))
    used = {name: torch.zeros_like(mask) for name, mask in pretrained.items()}
    for state in map(model.state_of, model.tasks):
        for name, mask in plan.per_weight(state.rows, state.units, torch.logical_and):
            used[name] |= mask
    for name, original in model.pretrained_weights.tensors().items():
        torch.where(used[name], weights[name], original, out=weights[name])
    unused = {name: ~(used[name] | pretrained[name]) for name in used}
    redraw(plan, weights, unused, torch.ones_like(model.embedding))
