"""Bring a model's `state_dict` from an earlier release up to today's format."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from adahat_avalanche._internal.structure.heads import can_be_head, linear_name
from adahat_avalanche._internal.tasks.state_format import Header

State = dict[str, Tensor]
_LEARNED = "embedding", "gains", "shifts"


def migrated(header: Header, state: State, net: nn.Module) -> tuple[Header, State]:
    """`net` is the network into which the state is to be loaded."""
    return _from_format_2(header, state, net) if header["format"] <= 2 else (header, state)


def _from_format_2(old: Header, state: State, net: nn.Module) -> tuple[Header, State]:
    """Formats 1 and 2 have a head for each task within the network, and know two methods only."""
    header: Header = {
        "pretrained": old["pretrained"],
        "plan": None,
        "tasks": [],
        "training": None,
        "parameters": [],
    }
    header |= {"infers_tasks": any(key.endswith(".brief") and not t for key, t in state.items()) or None}
    plan = old["plan"]
    heads = f"net.{plan and plan['head']}."
    new = {
        key: tensor for key, tensor in state.items() if key.startswith("net.") and not key.startswith(heads)
    }
    if plan is None:
        return header, new
    classifier = dict(net.named_modules()).get(plan["head"])
    linear = linear_name(net, plan["head"]) if can_be_head(classifier) else plan["head"]
    like: Any = net.get_submodule(linear).weight if can_be_head(classifier) else state["embedding"]
    head = {"name": plan["head"], "gate": plan["head_gate"], "width": len(like)}
    header["plan"] = {key: plan[key] for key in ("gates", "layers", "per_task")} | {"head": head}

    def head_of(label: int) -> State:
        weight, bias = (state[f"{heads}classifiers.{label}.classifier.{name}"] for name in ("weight", "bias"))
        return {
            f"{linear}.weight": weight.view(*weight.shape, *[1] * (like.ndim - 2)),
            f"{linear}.bias": bias,
        }

    def add_task(place: str, label: int, method_state: Mapping[str, Tensor]) -> Header:
        classes = state[f"{heads}active_units_T{label}"].bool() | (not getattr(classifier, "masking", True))
        new[f"{place}.classes"] = classes
        for name, tensor in _under(state, f"profiles.{label}.").items():
            new[f"{place}.profile.{name.replace('brief', 'compact')}"] = tensor
        name = "RationedAttention" if "gains" in method_state else "HardAttention"
        method: Header = {"name": name, "settings": {}}
        entry = {"label": label, "method": method, "width": len(classes)}
        return entry | {"fingerprint": None, "learned": _LEARNED, "settings": {}}

    for label in old["tasks"]:
        stored, place = _under(state, f"finished.{label}."), f"tasks.{label}"
        method_state, own = _method_state(stored), _under(stored, "own./") | head_of(label)
        new |= {f"{place}.state.{name}": tensor for name, tensor in method_state.items()}
        new |= {f"{place}.own.{name.replace('.', '/')}": tensor for name, tensor in own.items()}
        new |= {f"{place}.empty_batch": stored["no_input"]} if "no_input" in stored else {}
        header["tasks"].append(add_task(place, label, method_state))
    if (label := old["active_task"]) is not None:
        method_state = _method_state(state)
        new |= {f"method_state.{name}": tensor for name, tensor in method_state.items()}
        new |= {f"net.{name}": tensor for name, tensor in head_of(label).items()}
        header["training"] = add_task("training", label, method_state)
        header["parameters"] = _LEARNED
    for group in ("origin", "pretrained_weights"):
        new |= {f"{group}.{name}": tensor for name, tensor in _under(state, f"{group}./").items()}
    return header, new


def _method_state(stored: State) -> State:
    state: State = {name: stored[name] for name in ("embedding", "rows", "ration") if name in stored}
    if "tuning" in stored:
        state["gains"], state["shifts"] = stored["tuning"].tensor_split([len(stored["embedding"])])
    return state


def _under(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
