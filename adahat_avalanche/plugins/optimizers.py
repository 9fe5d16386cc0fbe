"""Get a user's optimizer ready for a task."""

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from adahat_avalanche.gating import GatedModel


def head_group(optimizer: Optimizer, model: GatedModel) -> int:
    """The parameter group that heads and gates train in: the one that the network's classifier was in."""
    heads = model.backbone.heads
    held = [set(map(id, group["params"])) for group in optimizer.param_groups]
    of_heads = set(map(id, [*heads.replaced, *heads.parameters()]))
    if not (of_heads | set(map(id, model.parameters()))) & set().union(*held):
        raise ValueError(
            "The optimizer holds none of the model's parameters. Build it on the network that you pass "
            "as `model`."
        )
    return next((index for index, ids in enumerate(held) if ids & of_heads), 0)


def enrol_task(optimizer: Optimizer, model: GatedModel, group: int, retired: list[Tensor]) -> list[Tensor]:
    """Put the task's head and gates in `group` in place of `retired` ones, and return what is its own."""
    heads = model.backbone.heads
    # A head may be tied to a weight of the backbone, which stays.
    gone = set(map(id, [*retired, *heads.replaced, model.tuning]))
    gone -= set(map(id, model.backbone.tensors.values()))
    for each in optimizer.param_groups:
        each["params"] = [parameter for parameter in each["params"] if id(parameter) not in gone]
    head: list[Tensor] = list(heads.classifiers[str(model.active_task)].parameters())
    head += [] if model.tuning is None else [model.tuning]
    has_gates = any(p is model.embedding for each in optimizer.param_groups for p in each["params"])
    optimizer.param_groups[group]["params"] += head if has_gates else [*head, model.embedding]
    # Momentum from the last task would push on its weights, and Adam's scale would defeat the rates.
    optimizer.state.clear()
    return head


def prefer_fused(optimizer: Optimizer) -> None:
    """Use Adam's fused kernel, the same step several times faster, unless the user chose a kernel."""
    if type(optimizer) not in (Adam, AdamW):
        return
    for group in optimizer.param_groups:
        undecided = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        if undecided and all(map(_fusable, group["params"])):
            group["fused"] = True


def _fusable(parameter: Tensor) -> bool:
    dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return dense and parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda")
