"""A gated model's `state_dict`, from which a fresh model takes its shape as well as its values.

Beside the network's tensors under `net.` and the latest method state under `method_state.`, it has
`tasks.<label>.`, `training.`, `origin.` and `pretrained_weights.`, and a header that describes them.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.structure.heads import can_be_head
from adahat_avalanche._internal.structure.plan import Plan
from adahat_avalanche._internal.tasks.beginning import new_task
from adahat_avalanche._internal.tasks.finished import FinishedTask
from adahat_avalanche._internal.tasks.method import Tensors, from_config, to_config
from adahat_avalanche._internal.tasks.store import TaskStore
from adahat_avalanche._internal.tasks.version import Version
from adahat_avalanche._internal.tasks.working_copy import as_parameters

STATE_FORMAT = 3
HEADER = "_extra_state"
Header = dict[str, Any]
_PLAIN_FIELDS = "width", "fingerprint", "learned", "settings"


def encode(header: Header) -> Tensor:
    """JSON as bytes, because tools that handle a `state_dict` expect tensors and nothing else."""
    return torch.frombuffer(bytearray(json.dumps(header), "ascii"), dtype=torch.uint8)


def decode(encoded: Tensor) -> Header:
    header = json.loads(bytes(encoded.tolist()))
    if header["format"] > STATE_FORMAT:
        raise ValueError("This state was saved by a newer adahat-avalanche. Upgrade to load it.")
    return header


def dump(store: TaskStore) -> tuple[Header, dict[str, Tensor]]:
    """What no module registers. The tensors are copies, so that editing them reaches no finished task."""
    version, finished, training = store.version, store.finished(), store.version.training
    tasks = {f"tasks.{label}": task for label, task in finished.items()}
    if training:  # Its other tensors are the network's and the method state's.
        tasks["training"] = replace(training.as_finished(), state={}, own={}, empty_batch=None)
    groups = {"origin": version.origin, "pretrained_weights": version.pretrained_weights}
    for place, task in tasks.items():
        single = {"classes": task.classes, "empty_batch": task.empty_batch}
        groups[place] = {name: tensor for name, tensor in single.items() if tensor is not None}
        groups |= {f"{place}.state": task.state, f"{place}.own": task.own, f"{place}.profile": task.profile}
    tensors = {
        f"{group}.{name.replace('.', '/')}": tensor.detach().clone()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    if version.transaction is not None:
        committed, working = store.committed_weights(), store.network.shared()
        by_id = {id(working[name]): tensor for name, tensor in committed.items()}
        registered = store.network.net.state_dict(prefix="net.", keep_vars=True)
        tensors |= {key: by_id[id(tensor)] for key, tensor in registered.items() if id(tensor) in by_id}
    header = {
        "plan": asdict(store.network.plan),
        "tasks": [_entry(label, task) for label, task in finished.items()],
        "training": training and _entry(training.label, tasks["training"]),
        "parameters": [name.replace("/", ".") for name, _ in store.method_state.named_parameters()],
    }
    return header, tensors


def restore(store: TaskStore, header: Header, state: Tensors) -> None:
    """Give the store the state's tasks, and the modules the shapes into which PyTorch then loads the rest."""
    network, like = store.network, next(store.network.net.parameters())
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    saved_dtypes = {
        tensor.dtype for key, tensor in state.items() if key.startswith("net.") and torch.is_tensor(tensor)
    }
    for key, tensor in state.items():
        group, _, name = key.rpartition(".")
        if not key.startswith("net."):
            follows_network = (
                tensor.is_floating_point()
                and tensor.dtype in saved_dtypes  # A method may keep more digits.
                and not group.endswith("profile")
                and name != "empty_batch"
            )
            dtype = like.dtype if follows_network else None
            groups[group][name.replace("/", ".")] = tensor.detach().to(like.device, dtype, copy=True)

    def task_at(place: str, entry: Header) -> FinishedTask:
        state, own, profile = (groups[f"{place}.{part}"] for part in ("state", "own", "profile"))
        classes, empty_batch = (groups[place].get(name) for name in ("classes", "empty_batch"))
        plain = {name: entry[name] for name in _PLAIN_FIELDS}
        return FinishedTask(
            from_config(entry["method"]),
            state,
            own,
            classes=classes,
            profile=profile,
            empty_batch=empty_batch,
            **plain,
        )

    finished = {entry["label"]: task_at(f"tasks.{entry['label']}", entry) for entry in header["tasks"]}
    version = Version(
        store.usage_of(finished.values()),
        finished,
        None,
        None,
        groups["origin"],
        groups["pretrained_weights"],
    )
    if entry := header["training"]:
        saved = task_at("training", entry)
        task = new_task(store, entry["label"], saved.method, version)
        task.width, task.profile, task.fingerprint = saved.width, saved.profile, saved.fingerprint
        task.set_classes(saved.classes)
        version = replace(version, training=task)
    store.method_state.hold(as_parameters(groups["method_state"], header["parameters"]))
    if network.head_names and (weight := state.get(f"net.{network.head_names[0]}")) is not None:
        network.resize_head(len(weight))
    store.version = version


def require_fit(net: nn.Module, its_plan: Plan | None, header: Header, state: Tensors) -> None:
    """Raise before anything is loaded, unless `state` is from this network and its methods are known."""
    plan = header["plan"] and Plan.from_dict(header["plan"])
    head = plan.head_name if plan else None
    saved, own = (
        _shapes(tensors, head) for tensors in (state, net.state_dict(prefix="net.", keep_vars=True))
    )
    for name in own | saved:
        here, there = own.get(name, "missing"), saved.get(name, "missing")
        if here not in (None, there):
            raise _from_another_network(f"{name} is {there} there and {here} here")
    if head is not None and not can_be_head(dict(net.named_modules()).get(head)):
        raise _from_another_network(f"its head is {head!r}, which is no classifier here")
    if its_plan not in (None, plan):
        raise _from_another_network("its gates are placed differently")
    for entry in filter(None, [*header["tasks"], header["training"]]):
        from_config(entry["method"])


def _entry(label: int, task: FinishedTask) -> Header:
    plain = {name: getattr(task, name) for name in _PLAIN_FIELDS}
    return {"label": label, "method": to_config(task.method), **plain}


def _shapes(state: Mapping[str, Any], head: str | None) -> dict[str, tuple[int, ...] | None]:
    """The network's shapes outside the head. A lazy parameter has none, and fits any."""
    return {
        key.removeprefix("net."): None if nn.parameter.is_lazy(value) else tuple(value.shape)
        for key, value in state.items()
        if key.startswith("net.") and not key.startswith(f"net.{head}.") and isinstance(value, Tensor)
    }


def _from_another_network(difference: str) -> ValueError:
    return ValueError(
        f"This state is from another network: {difference}. Load it into a freshly built copy of the "
        "network that it was saved from."
    )
