"""Take a task's profile, and find the task whose profile an input fits best."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from adahat_avalanche.structure import layouts
from adahat_avalanche.structure.calls import Call, main_output
from adahat_avalanche.task_inference.profile import DOUBT_SPAN, Profile, pooled
from adahat_avalanche.task_inference.views import Prepare, common_view
from adahat_avalanche.tasks.store import TaskStore
from adahat_avalanche.tasks.version import Version

_CONSTANT = 1e-5  # The most spread that a view has if it never varies.
_COMPACT_SHARE = 0.004  # Of the shared weights' bytes: what a profile may take that nobody has asked for.


@torch.no_grad()
def take_profile(
    store: TaskStore,
    prepare: Prepare,
    label: int,
    sample: Iterable[tuple[Call, Tensor | None]],
    compact: bool,
) -> None:
    """Store the task's profile, from batches of its inputs and, if they have any, their class ids."""
    version, device = store.version, store.network.device
    if store.network.plan.layout == "unknown":
        return
    _, first = next(_profiles(version), (None, None))
    compact = compact if first is None else bool(first.compact)  # A fuller density would win every input.
    views: list[Tensor] = []
    classes, top_logits = [], []
    for call, ids in sample:
        call = call.map(lambda tensor: tensor.to(device))
        views.append(pooled(_view(store, prepare, call, first), views[0][0] if views else None))
        top_logits.append(_top_logits(store, prepare, call, label, size := len(views[-1])))
        classes.append(
            torch.zeros(size, device=device) if ids is None or len(ids) != size else ids.to(device)
        )
    shared = store.network.shared()
    shared_bytes = sum(shared[layer.weight].nbytes for layer in store.network.plan.layers)
    with torch.autocast(device.type, enabled=False):
        most_bytes = _COMPACT_SHARE * shared_bytes if compact else math.inf
        profile = Profile.fit(torch.cat(views), torch.cat(classes), torch.cat(top_logits), most_bytes)
    tensors = {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in vars(profile).items()
    }
    if version.training and version.training.label == label:
        version.training.profile = tensors
    else:
        task = replace(version.finished_task(label), profile=tensors)
        store.version = replace(version, finished={**version.finished, label: task})


@torch.no_grad()
def infer_task(store: TaskStore, prepare: Prepare, call: Call) -> Tensor:
    require_examples(store)
    version = store.version
    profiles = dict(_profiles(version))
    if unknown := [label for label in version.finished if label not in profiles]:
        raise ValueError(
            f"Tasks {unknown} have no statistics to be recognised by: they were interrupted, saved by "
            "version 0.1, or warned of. Give `profile_task` batches of their data, or give the task label."
        )
    if not profiles:
        raise ValueError("This model has learned no task yet, so there is none to infer. Train it first.")
    view = _view(store, prepare, call, next(iter(profiles.values())))
    shapes = {profile.mean.shape: profile.mean for profile in profiles.values()}
    views = {shape: pooled(view, like) for shape, like in shapes.items()}
    with torch.autocast(view.device.type, enabled=False):
        scores = torch.stack([p.surprise(views[p.mean.shape]) for p in profiles.values()])
    # A task runs only on the examples for which its doubt could change the answer.
    in_reach = scores <= scores.amin(0) + DOUBT_SPAN
    contested = in_reach & (in_reach.sum(0) > 1)
    for score, asked, (label, profile) in zip(scores, contested, profiles.items(), strict=True):
        if asked.any():
            places = asked.nonzero().flatten()
            examples, held = layouts.part_of(call, places, len(asked), store.network.plan.layout)
            top_logits = _top_logits(store, prepare, examples, label, len(held))
            score[asked] += profile.doubt(top_logits[torch.searchsorted(held, places)])
    best = scores.masked_fill(~in_reach, math.inf).argmin(0)
    return torch.tensor(list(profiles), device=view.device)[best]


def _profiles(version: Version) -> Iterator[tuple[int, Profile]]:
    return ((label, Profile(**task.profile)) for label, task in version.tasks.items() if task.profile)


def require_examples(store: TaskStore) -> None:
    if store.network.plan.layout == "unknown":
        raise ValueError(
            f"Tasks cannot be inferred for {type(store.network.net).__name__}: a task is inferred for each "
            "example, and its inputs have no row or list entry for each row of its output. Give the data "
            "task labels, as `task_incremental_benchmark` does, or pass `infer_tasks=False` for one task."
        )


def _view(store: TaskStore, prepare: Prepare, call: Call, first: Profile | None) -> Tensor:
    view = common_view(store, prepare, call)
    # Up to version 0.3, token ids had a constant view. Their tasks must go on seeing alike.
    constant = first is not None and first.mean.numel() == 1 and first.spread < _CONSTANT
    return view.new_zeros(len(view), 1) if constant else view


def _top_logits(store: TaskStore, prepare: Prepare, call: Call, label: int, size: int) -> Tensor:
    task = prepare(label)
    if task.classes is None:  # A large prediction is no sure one.
        return torch.zeros(size, device=store.network.device)
    return main_output(call.copy().run(task.module, label)).amax(-1).reshape(size, -1).float().mean(1)
