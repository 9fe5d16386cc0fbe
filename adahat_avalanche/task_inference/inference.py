"""Take a task's profile, and find the task whose profile an input fits best."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche.structure.calls import Call, main_output
from adahat_avalanche.structure.heads import class_dim
from adahat_avalanche.task_inference.profile import DOUBT_SPAN, Profile, pooled
from adahat_avalanche.tasks.finished import PreparedTask
from adahat_avalanche.tasks.store import TaskStore
from adahat_avalanche.tasks.version import Version

Prepare = Callable[[int | None], PreparedTask]
_BRIEF_SHARE = 0.004  # Of the shared weights' bytes: what a profile may take that nobody has asked for.


@torch.no_grad()
def take_profile(
    store: TaskStore, prepare: Prepare, label: int, sample: Iterable[tuple[Call, Tensor | None]], brief: bool
) -> None:
    """Store the task's profile, from batches of its inputs and, if they have any, their class ids."""
    version, device = store.version, store.network.device
    for earlier in list(_profiles(version).values())[:1]:  # A fuller density would win every input.
        brief = bool(earlier.brief)
    views: list[Tensor] = []
    classes, top_logits = [], []
    for call, ids in sample:
        call = call.map(lambda tensor: tensor.to(device))
        views.append(pooled(_common_view(store, prepare, call), views[0][0] if views else None))
        top_logits.append(_top_logits(store, prepare, call, label))
        classes.append(torch.zeros(len(views[-1]), device=device) if ids is None else ids.to(device))
    shared = store.network.shared()
    shared_bytes = sum(shared[layer.weight].nbytes for layer in store.network.plan.layers)
    with torch.autocast(device.type, enabled=False):
        most_bytes = _BRIEF_SHARE * shared_bytes if brief else math.inf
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
    version = store.version
    profiles = _profiles(version)
    if unknown := [label for label in version.finished if label not in profiles]:
        raise ValueError(
            f"Tasks {unknown} have no statistics to be recognised by: they were interrupted, saved by "
            "version 0.1, or warned of. Give `profile_task` batches of their data, or give the task label."
        )
    if not profiles:
        raise ValueError("This model has learned no task yet, so there is none to infer. Train it first.")
    view = _common_view(store, prepare, call)
    shapes = {profile.mean.shape: profile.mean for profile in profiles.values()}
    views = {shape: pooled(view, like) for shape, like in shapes.items()}
    with torch.autocast(view.device.type, enabled=False):
        scores = torch.stack([p.surprise(views[p.mean.shape]) for p in profiles.values()])
    # A task runs only on the examples for which its doubt could change the answer.
    in_reach = scores <= scores.amin(0) + DOUBT_SPAN
    contested = in_reach & (in_reach.sum(0) > 1)
    for score, asked, (label, profile) in zip(scores, contested, profiles.items(), strict=True):
        if asked.any():
            examples = call.select(asked.nonzero().flatten(), len(asked))
            score[asked] += profile.doubt(_top_logits(store, prepare, examples, label))
    best = scores.masked_fill(~in_reach, math.inf).argmin(0)
    return torch.tensor(list(profiles), device=view.device)[best]


def _profiles(version: Version) -> dict[int, Profile]:
    tasks: dict[int, Any] = {**version.finished}
    if version.training:
        tasks[version.training.label] = version.training
    return {label: Profile(**task.profile) for label, task in tasks.items() if task.profile}


def _common_view(store: TaskStore, prepare: Prepare, call: Call) -> Tensor:
    """The inputs as every task sees them alike, now and later, so that tasks' densities can be compared."""
    if "" in store.pretrained and store.network.plan.head is not None:
        return _pretrained_features(prepare(None), store.network.head_names[0].removesuffix(".weight"), call)
    x = call.tensors[0]
    if _reads_tokens(store, call):  # They have no density. A constant leaves the choice to the tasks' logits.
        return x.new_zeros(call.size, 1)
    if len(x) != call.size:  # A list of examples of unequal size.
        return torch.cat([pooled(x.mean(0, keepdim=True)) for x in call.tensors[: call.size]])
    return x


def _pretrained_features(network: PreparedTask, head_name: str, call: Call) -> Tensor:
    """What the head reads, averaged over positions."""
    read: list[Tensor] = []
    head: nn.Module = network.replica.modules[head_name]
    vars(head)["_forward_pre_hooks"] = {"read": lambda _, args: read.append(args[0])}
    call.copy().run(network.module)
    features = read[0].movedim(class_dim(head), -1)
    return features.reshape(call.size, -1, features.shape[-1]).mean(1)


def _top_logits(store: TaskStore, prepare: Prepare, call: Call, label: int) -> Tensor:
    task = prepare(label)
    if task.classes is None and not _reads_tokens(store, call):  # A large prediction is no sure one.
        return torch.zeros(call.size, device=store.network.device)
    return main_output(call.copy().run(task.module, label)).amax(-1).reshape(call.size, -1).float().mean(1)


def _reads_tokens(store: TaskStore, call: Call) -> bool:
    has_table = any(layer.is_table for layer in store.network.plan.layers)
    return has_table and not call.tensors[0].is_floating_point()
