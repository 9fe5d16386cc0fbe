"""A finished task's forward pass as a graph of PyTorch's operators.

In such a graph, a node that stands for a stored tensor has it in `meta["constant"]`.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.structure.replica import named_tensors

Bounds = dict[int, tuple[float, float]]  # For a dimension of the input, the sizes that the trace assumed.


class _Function(nn.Module):
    """Hides the network from `torch.export`, which then keeps only the tensors that the call reads."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def trace(network: nn.Module, task: int, head: list[str], x: Tensor) -> tuple[fx.Graph, Bounds]:
    """The task's graph, with as few sizes fixed as may be. This spoils `network`, so pass a copy.

    `head` has the names of the head's weight and bias.
    """
    aliases = dict(zip(head, ("head.weight", "head.bias"), strict=False))
    named = {aliases.get(name, name): tensor for name, tensor in named_tensors(network).items()}
    learned = {name for name, tensor in named.items() if isinstance(tensor, nn.Parameter)}
    function = _Function(lambda x: Call((x,)).run(network, task))

    def export(dims: Iterable[int], strict: bool = False) -> ExportedProgram:
        free = {dim: Dim.AUTO for dim in dims if x.shape[dim] > 1}
        return torch.export.export(function, (x,), dynamic_shapes=(free,), strict=strict)

    try:
        program = export(range(x.ndim))
    except Exception:
        program = export([0])
    if 0 not in _bounds(
        program
    ):  # Python's `len(x)` fixes the batch size, unless the compiler reads the code.
        with suppress(Exception):
            program = export(range(x.ndim), strict=True)
    return _with_constants(program, named, learned), _bounds(program)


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
