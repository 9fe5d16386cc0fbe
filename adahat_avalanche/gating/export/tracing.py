"""A finished task's forward pass as a graph of PyTorch's operators.

In such a graph, a node that stands for a stored tensor has it in `meta["constant"]`.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from adahat_avalanche.gating.backbone import Backbone
from adahat_avalanche.gating.plan import Axis
from adahat_avalanche.gating.substitution import call

Bounds = dict[int, tuple[float, float]]  # For a dimension of the input, the sizes that the trace assumed.


class _Function(nn.Module):
    """Hides the network from `torch.export`, which then keeps only the tensors that the call reads."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def trace(
    backbone: Backbone, task: int, weights: dict[str, Tensor], units: Tensor, x: Tensor
) -> tuple[fx.Graph, Bounds]:
    """The task's graph, with as few sizes fixed as may be. This spoils `backbone`, so pass a copy."""
    heads = backbone.heads
    absent = (heads.classes(task) == 0) & heads.masking
    masks, heads.masking = bool(absent.any()), False  # The heads would branch on a tensor's values.

    def logits(x: Tensor) -> Tensor:
        output = backbone.run_finished(x, task, weights, units)
        return output.masked_fill(absent, heads.mask_value) if masks else output

    def export(dims: Iterable[int]) -> ExportedProgram:
        free = {dim: Dim.AUTO for dim in dims if x.shape[dim] > 1}
        return torch.export.export(_Function(logits), (x,), dynamic_shapes=(free,), strict=False)

    classifier = heads.classifiers[str(task)].classifier
    _move_gate_into_head(backbone, classifier.weight, units)
    head = dict(classifier.named_parameters("head"))
    named = {**backbone.tensors, **weights, **head, "absent_classes": absent}
    learned = {name for name, t in {**backbone.tensors, **head}.items() if isinstance(t, nn.Parameter)}
    with _symbolic_len([call, *(type(module).forward for module in backbone.net.modules())]):
        try:
            program = export(range(x.ndim))
        except Exception:
            program = export([0])
    return _with_constants(program, named, learned), _bounds(program)


def _move_gate_into_head(backbone: Backbone, weight: Tensor, units: Tensor) -> None:
    """Put the head's gate on its weight's columns, where every other gate already is."""
    plan = backbone.plan
    if plan.head_gate is not None:
        gate = plan.by_gate(units)[plan.head_gate]
        weight.detach().mul_(Axis(-1, len(gate)).spread(gate, weight.shape))
        backbone.plan = replace(plan, head_gate=None)


@contextmanager
def _symbolic_len(functions: list[Callable[..., Any]]) -> Iterator[None]:
    """Let `len(x)` mean `x.shape[0]` in these functions' files. Python's `len` would fix the batch size."""

    def length(value: Any) -> int:
        return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)

    patched = []
    try:
        for function in functions:
            scope = getattr(inspect.unwrap(function), "__globals__", {})
            if "len" not in scope:
                scope["len"] = length
                patched.append(scope)
        yield
    finally:
        for scope in patched:
            del scope["len"]


def _with_constants(program: ExportedProgram, named: dict[str, Tensor], learned: set[str]) -> fx.Graph:
    # By address, since `torch.export` unwraps parameters.
    names = {(tensor.data_ptr(), tensor.shape): name for name, tensor in named.items()}
    lifted = program.graph_signature.inputs_to_lifted_tensor_constants
    for node in program.graph.nodes:
        if node.name in lifted:
            tensor = program.constants[lifted[node.name]]
            name = names.get((tensor.data_ptr(), tensor.shape), "constant")
            node.meta.update(constant=tensor, name=name, learned=name in learned)
    return program.graph


def _bounds(program: ExportedProgram) -> Bounds:
    (x,) = (node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    ranges = {str(size): (float(r.lower), float(r.upper)) for size, r in program.range_constraints.items()}
    return {dim: ranges[str(size)] for dim, size in enumerate(x.meta["val"].shape) if str(size) in ranges}
