"""From a graph and its constants to a module that needs nothing but PyTorch."""

import operator
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate

from adahat_avalanche._internal.export.simplifying import constant

aten = torch.ops.aten


def assemble(traced: fx.Graph) -> fx.GraphModule:
    """A module with copies of the constants, and none of the trace's notes."""
    root, graph = nn.Module(), fx.Graph()
    (x,) = (node for node in traced.find_nodes(op="placeholder") if constant(node) is None)
    new = {x: graph.placeholder("x")}
    stored = [node for node in traced.nodes if constant(node) is not None]
    new |= {node: graph.get_attr(_store(root, node)) for node in stored}
    # A trace spells out the device and type of each tensor that it makes. Follow a weight's, for `.to`.
    anchor = [node for node in stored if node.meta["learned"]][-1]
    device, dtype = (graph.call_function(getattr, (new[anchor], name)) for name in ("device", "dtype"))

    def translated(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return new[argument]
        if isinstance(argument, torch.device):
            return device
        return dtype if argument is constant(anchor).dtype else argument

    for node in traced.nodes:
        if node.op == "get_attr":  # A branch of `torch.cond`, or the like.
            root.add_module(node.target, getattr(traced.owning_module, node.target))
        if node.op == "output":
            graph.output(new[node.args[0][0]])
        elif node.op != "placeholder":
            args, kwargs = map_aggregate((node.args, node.kwargs), translated)
            new[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.eliminate_dead_code()
    return fx.GraphModule(root, graph)


def _store(root: nn.Module, node: fx.Node) -> str:
    name = next(name for name in _spellings(node.meta["name"]) if not hasattr(root, name))
    tensor = constant(node).detach().clone()
    if node.meta["learned"]:
        root.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    else:
        root.register_buffer(name, tensor)
    return name


def _spellings(name: str) -> Iterator[str]:
    plain = re.sub(r"\W", "_", name if name[0].isalpha() else f"layer_{name}")
    if not hasattr(fx.GraphModule, plain):
        yield plain
    yield from (f"{plain}_{number}" for number in count(1))


def require_shape(module: fx.GraphModule, shape: torch.Size) -> None:
    """Make the module refuse inputs of any other shape, whatever their batch size."""
    graph = module.graph
    (x,) = graph.find_nodes(op="placeholder")
    message = (
        f"This export takes inputs of shape {tuple(shape[1:])} only. For another shape, export the task "
        "again with such an example_input."
    )
    with graph.inserting_before(x.next):
        for dim in range(1, len(shape)):
            size = graph.call_function(aten.sym_size.int, (x, dim))
            fits = graph.call_function(operator.eq, (size, shape[dim]))
            graph.call_function(aten._assert_scalar.default, (fits, message))
    module.recompile()
