"""The steps of an export: trace, simplify, shrink, assemble and check."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from adahat_avalanche.gating.backbone import Backbone
from adahat_avalanche.gating.export.assembly import assemble, require_shape
from adahat_avalanche.gating.export.checks import agree, other_batches, other_sizes, sample
from adahat_avalanche.gating.export.shrinking import shrink
from adahat_avalanche.gating.export.simplifying import simplify
from adahat_avalanche.gating.export.tracing import trace
from adahat_avalanche.gating.refusals import UnsupportedNetworkError
from adahat_avalanche.gating.rehearsal import computed_attributes
from adahat_avalanche.randomness import preserved_randomness

_TRACED_BATCH = 3  # `torch.export` takes a size of 1 to be fixed.


def export_task(
    backbone: Backbone, task: int, weights: dict[str, Tensor], units: Tensor, example: Tensor
) -> nn.Module:
    """A module that computes `backbone.run_finished(x, task, weights, units)` with PyTorch alone.

    Only the type of `example`, and its shape beyond the batch, matter.
    """
    if not isinstance(example, Tensor) or example.ndim == 0 or example.numel() == 0:
        raise ValueError("example_input must be a tensor that holds a batch of at least one input.")
    name, device = type(backbone.net).__name__, units.device
    # The checks try sizes that the network may reject, which on a GPU can end the process.
    weights, units = {key: tensor.detach().cpu() for key, tensor in weights.items()}, units.detach().cpu()
    with preserved_randomness(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        reference = _copy_on_cpu(backbone)

        def expected(x: Tensor) -> Tensor:
            return reference.run_finished(x, task, dict(weights), units)

        x = sample(example, (_TRACED_BATCH, *example.shape[1:]))
        _require_fit(name, expected, x)
        try:
            graph, bounds = trace(_copy_on_cpu(backbone), task, dict(weights), units, x.clone())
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
    return module.to(device).eval()


def _copy_on_cpu(backbone: Backbone) -> Backbone:
    """A copy, since tracing leaves its fake tensors in whatever a network caches."""
    twin = copy.deepcopy(backbone, computed_attributes(backbone.net))
    twin.net.cpu()
    twin.quick = False  # Those kernels are this processor's own.
    return twin


def _require_fit(name: str, run: Callable[[Tensor], Tensor], x: Tensor) -> None:
    try:
        run(x.clone())
    except Exception as error:
        raise ValueError(
            f"{name} fails on inputs of shape {tuple(x.shape[1:])} and type {x.dtype}: {error}. Give an "
            "`example_input` like the batches that it trained on."
        ) from error
