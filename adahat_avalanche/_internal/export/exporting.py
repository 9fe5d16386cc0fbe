"""The steps of an export: trace, simplify, shrink, assemble and check."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.export.assembly import assemble, require_shape
from adahat_avalanche._internal.export.checks import agree, other_batches, other_sizes, sample
from adahat_avalanche._internal.export.on_host import OnHost
from adahat_avalanche._internal.export.shrinking import shrink
from adahat_avalanche._internal.export.simplifying import simplify
from adahat_avalanche._internal.export.tracing import trace
from adahat_avalanche._internal.randomness import preserved_randomness
from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.structure.refusals import UnsupportedNetworkError
from adahat_avalanche._internal.tasks.store import TaskStore

_TRACED_BATCH = 3  # `torch.export` takes a size of 1 to be fixed.


def export_task(store: TaskStore, task: int, example: Any) -> nn.Module:
    """A module that computes the task with PyTorch alone.

    Only the type of `example`, and its shape beyond the batch, matter.
    """
    if not isinstance(example, Tensor) or example.ndim == 0 or example.numel() == 0:
        raise ValueError(
            "example_input must be a tensor that holds a batch of at least one input. If the network takes "
            f"anything else, use `for_task({task})`."
        )
    if store.network.plan.layout == "second":
        raise UnsupportedNetworkError(
            f"An export takes its examples along dimension 0, unlike this network. Use `for_task({task})`."
        )
    name, head = type(store.network.net).__name__, store.network.plan.head
    with preserved_randomness(), torch.no_grad(), torch.autocast("cpu", enabled=False), ExitStack() as scope:
        # The checks try sizes that the network may reject, which on a GPU can end the process.
        reference, traced = (store.prepare(task).standalone().cpu() for _ in range(2))

        def expected(x: Tensor) -> Tensor:
            output = Call((x,)).run(reference, task)
            return torch.atleast_2d(output) if head and head.output == "resizable" else output

        x = sample(example, (_TRACED_BATCH, *example.shape[1:]))
        try:
            _require_fit(name, task, expected, x)
        except ValueError:  # Only then, since the compiler may not follow this mode.
            if store.network.device.type == "cpu":
                raise
            scope.enter_context(OnHost(store.network.device))
            _require_fit(name, task, expected, x)
        try:
            graph, bounds = trace(traced, task, store.network.head_names, x.clone())
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise UnsupportedNetworkError(
                f"{name} cannot be exported, because torch.export cannot trace it ({cause}). Keep its "
                "forward pass in PyTorch and let no tensor's values steer it: use `torch.where` in place of "
                "`if`, `.item()` or NumPy."
            ) from error
        simplify(graph, x.clone())
        shrink(graph)
        module = assemble(graph)
        for batch in other_batches(x, bounds):
            if not agree(module, expected, batch):
                raise UnsupportedNetworkError(
                    f"{name} cannot be exported, because its trace does not give its logits on a batch of "
                    f"{len(batch)}. Let it treat every batch alike: read the size as `x.shape[0]`, and "
                    "neither branch on it nor loop over the examples."
                )
        if not all(agree(module, expected, other) for other in other_sizes(x, bounds)):
            require_shape(module, x.shape)
    return module.to(store.network.device).eval()


def _require_fit(name: str, task: int, run: Callable[[Tensor], Any], x: Tensor) -> None:
    try:
        output = run(x.clone())
    except Exception as error:
        raise ValueError(
            f"{name} fails on inputs of shape {tuple(x.shape[1:])} and type {x.dtype}: {error}. Give an "
            f"`example_input` like the batches that it trained on. If it takes more, use `for_task({task})`."
        ) from error
    if not isinstance(output, Tensor):
        raise UnsupportedNetworkError(
            f"{name} cannot be exported, because it returns a {type(output).__name__} and an export returns "
            f"one tensor. Use `for_task({task})`."
        )
