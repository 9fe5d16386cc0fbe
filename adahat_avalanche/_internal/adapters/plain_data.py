"""Plugins' state as the tensors, numbers and containers that load without running code, and back."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from avalanche.training.utils import ParamData
from torch import Tensor


def to_plain(value: Any) -> Any:
    """A copy in which each container is a pair of its kind's name and its content."""
    if isinstance(value, Tensor):
        return value.detach().clone()  # A view would take all that it is a view of into the file.
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, ParamData):
        return "ParamData", (value.name, to_plain(value.data))
    if isinstance(value, Mapping):
        kind = "dicts" if isinstance(value, defaultdict) and value.default_factory is dict else "dict"
        return kind, {to_plain(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, set):
        return "set", sorted(map(to_plain, value))
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", [to_plain(item) for item in value]
    return value


def from_plain(value: Any, device: torch.device | str = "cpu") -> Any:
    """Undo `to_plain`, on its result or on a dictionary of its results."""
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, dict):
        return {key: from_plain(item, device) for key, item in value.items()}
    if not isinstance(value, tuple):
        return value
    kind, content = value
    if kind == "ParamData":
        return ParamData(content[0], init_tensor=content[1].to(device), device=device)
    if kind in ("dict", "dicts"):
        items = from_plain(content, device)
        return items if kind == "dict" else defaultdict(dict, items)
    return {"set": set, "list": list, "tuple": tuple}[kind](from_plain(item, device) for item in content)
