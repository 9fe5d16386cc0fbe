"""Get a user's optimizer ready for a task."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Muon, Optimizer

_TASK_OWNED = "_belongs_to_a_task"  # On the parameter itself, where any strategy finds it.


def require_parameters_of(optimizer: Optimizer, model: nn.Module) -> None:
    if held(optimizer).isdisjoint(model.parameters()) and not any(map(_is_task_owned, held(optimizer))):
        raise ValueError(
            "The optimizer holds none of the model's parameters. Build it on the network that you pass "
            "as `model`."
        )


def held(optimizer: Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def mark_task_owned(parameters: Iterable[Tensor]) -> None:
    """Note that these are a head's or a method's, so that `enrol` replaces them."""
    for parameter in parameters:
        setattr(parameter, _TASK_OWNED, True)


def enrol(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Put a task's own parameters in place of the last task's, in the group that held the network's head."""
    mark_task_owned(parameters)
    groups = optimizer.param_groups
    home = next((group for group in groups if any(map(_is_task_owned, group["params"]))), groups[0])
    for group in (home, *(group for group in groups if group is not home)):
        others = [parameter for parameter in group["params"] if not _is_task_owned(parameter)]
        group["params"] = others + parameters if group is home else others
        group.pop("param_names", None)  # They would no longer line up.


def companion_of(optimizer: Optimizer) -> Optimizer | None:
    """Muon takes matrices only. As is usual, Adam then steps a task's other parameters."""
    others = [p for group in optimizer.param_groups for p in group["params"] if p.ndim != 2]
    return Adam(others, optimizer.defaults["lr"]) if isinstance(optimizer, Muon) and others else None


def prefer_fused(optimizer: Optimizer) -> None:
    """Use Adam's fused kernel, the same step several times faster, unless the user chose a kernel."""
    if type(optimizer) not in (Adam, AdamW):
        return
    for group in optimizer.param_groups:
        undecided = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        if undecided and all(map(_fusable, group["params"])):
            group["fused"] = True


def _is_task_owned(parameter: Tensor) -> bool:
    return hasattr(parameter, _TASK_OWNED)


def _fusable(parameter: Tensor) -> bool:
    dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return dense and parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda")
