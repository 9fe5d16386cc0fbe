"""Catch a plugin's term of the loss that reads the logits of classes which the task masks."""

from functools import partial
from typing import Any

from torch import Tensor

from adahat_avalanche._internal.structure.calls import tensors_in
from adahat_avalanche._internal.tasks.training import TaskInTraining


def require_masks_unread(strategy: Any, task: TaskInTraining) -> None:
    """Roll back and raise within this batch's backward pass, if a masked logit gets a gradient."""
    if task.classes is None or task.network.head_grows:  # Avalanche's heads mask under `Naive` too.
        return
    store, mask_value = strategy.model.store, task.network.mask_value

    def check(masked: Tensor, gradient: Tensor) -> None:
        if (gradient.nan_to_num(0, 0, 0) * masked).any():
            store.roll_back()
            raise ValueError(
                f"A plugin's term of the loss reads the logits of classes that task {task.label} lacks, "
                f"which are {mask_value}. Add that term in the strategy's `criterion` instead, and no class "
                "is masked. Or keep it to the task's own classes."
            )

    for output in tensors_in(strategy.mb_output):
        if output.requires_grad:
            output.register_hook(partial(check, output == mask_value))
