"""Tell which task an input belongs to."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from adahat_avalanche.gating.profile import DOUBT_SPAN, Profile, pooled

if TYPE_CHECKING:
    from adahat_avalanche.gating.model import GatedModel

_BRIEF_SHARE = 0.004  # Of the shared weights' bytes: what a profile may take that nobody has asked for.


def fit_profile(model: "GatedModel", task: int, sample: Iterable[Sequence[Tensor]], brief: bool) -> Profile:
    """The task's profile, from batches of its inputs and classes."""
    for earlier in list(model.profiles.values())[:1]:  # A fuller density would win every input.
        brief = bool(earlier.brief)
    views: list[Tensor] = []
    labels, top_logits = [], []
    with _predicting(model):
        for inputs, classes, *_ in sample:
            x = inputs.to(model.embedding.device)
            views.append(pooled(_common_view(model, x), views[0][0] if views else None))
            top_logits.append(_top_logits(model, x, task))
            labels.append(classes.to(x.device) if classes.ndim == 1 else classes.argmax(1).to(x.device))
        shared_bytes = sum(model.backbone.tensors[layer.weight].nbytes for layer in model.plan.layers)
        most_bytes = _BRIEF_SHARE * shared_bytes if brief else math.inf
    with torch.autocast(x.device.type, enabled=False):
        return Profile.fit(torch.cat(views), torch.cat(labels), torch.cat(top_logits), most_bytes)


def infer_task(model: "GatedModel", x: Tensor) -> Tensor:
    if unknown := [task for task in model.tasks if str(task) not in model.profiles]:
        raise ValueError(
            f"Tasks {unknown} have no statistics to be recognised by: they were interrupted, saved by "
            "version 0.1, or warned of. Give `profile_task` batches of their data, or give the task label."
        )
    if not model.profiles:
        raise ValueError("This model has learned no task yet, so there is none to infer. Train it first.")
    profiles: dict[int, Profile] = {int(task): p for task, p in model.profiles.items()}  # type: ignore[misc]
    with _predicting(model):
        view = _common_view(model, x)
        shapes = {profile.mean.shape: profile.mean for profile in profiles.values()}
        views = {shape: pooled(view, like) for shape, like in shapes.items()}
        with torch.autocast(x.device.type, enabled=False):
            scores = torch.stack([p.surprise(views[p.mean.shape]) for p in profiles.values()])
        # A task runs only on the examples for which its doubt could change the answer.
        in_reach = scores <= scores.amin(0) + DOUBT_SPAN
        contested = in_reach & (in_reach.sum(0) > 1)
        for score, asked, (task, profile) in zip(scores, contested, profiles.items(), strict=True):
            if asked.any():
                score[asked] += profile.doubt(_top_logits(model, x[asked], task))
        best = scores.masked_fill(~in_reach, math.inf).argmin(0)
    return torch.tensor(list(profiles), device=x.device)[best]


@contextmanager
def _predicting(model: "GatedModel") -> Iterator[None]:
    training = model.training
    try:
        model.training = False
        with torch.no_grad(), model.backbone.tensors.evaluating():
            yield
    finally:
        model.training = training


def _common_view(model: "GatedModel", x: Tensor) -> Tensor:
    """The inputs as every task sees them alike, now and later, so that tasks' densities can be compared."""
    if "" in model.pretrained:
        return model.backbone.features(x.clone(), model.origin.tensors() | model.pretrained_weights.tensors())
    # Token ids have no density. A constant leaves the choice to the tasks' logits.
    ids = not x.is_floating_point() and any(layer.is_table for layer in model.plan.layers)
    return x.new_zeros(len(x), 1) if ids else x


def _top_logits(model: "GatedModel", x: Tensor, task: int) -> Tensor:
    return model.forward_single_task(x.clone(), task).amax(1).float()
