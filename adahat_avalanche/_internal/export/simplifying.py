"""Do once whatever does not depend on the input, so that every layer meets its weight as a constant."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_arg

from adahat_avalanche._internal.structure.calls import tensors_in

aten = torch.ops.aten


def operator_name(node: fx.Node) -> str:
    """`relu` for both `aten.relu.default` and `aten.relu_.default`."""
    return getattr(node.target, "__name__", "").partition(".")[0].removesuffix("_")


def constant(node: Any) -> Any:
    """The stored tensor that an argument stands for, or None."""
    return node.meta.get("constant") if isinstance(node, fx.Node) else None


def add_constant(before: fx.Node, value: Any, name: str, learned: bool = False) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node("placeholder", "constant")
    node.meta.update(constant=value, name=name, learned=learned, shape=_shape(value))
    return node


def simplify(graph: fx.Graph, x: Tensor) -> None:
    """Simplify the graph in place, and leave each node's shape on `x` in `meta["shape"]`."""
    _Measuring(graph.owning_module or nn.Module(), graph=graph).run(
        *(node.meta.get("constant", x) for node in graph.find_nodes(op="placeholder"))
    )
    for node in list(graph.nodes):
        if node.op == "call_function":
            _loosen(node)
    for node in list(graph.nodes):
        if node.op == "call_function":
            _fold(node)
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="placeholder"):
        if not node.users and constant(node) is not None:
            graph.erase_node(node)


def _shape(value: Any) -> tuple[int, ...]:
    return next((tuple(tensor.shape) for tensor in tensors_in(value)), ())


class _Measuring(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        n.meta["shape"] = _shape(value)
        return value


def _loosen(node: Any) -> None:
    """Drop idle steps, and what ties an operator to the traced strides, sizes or device."""
    name = operator_name(node)
    if name == "_assert_tensor_metadata":
        node.graph.erase_node(node)
    elif name in ("dropout", "feature_dropout") and not node.args[2]:
        node.replace_all_uses_with(node.args[0])
        node.graph.erase_node(node)
    elif node.target is aten.view.default:
        node.target = aten.reshape.default
    elif node.target is aten.squeeze.default:  # It would also drop a batch of one, or a layer's last unit.
        ones = [dim for dim, size in enumerate(node.args[0].meta["shape"]) if size == 1]
        node.target, node.args = aten.squeeze.dims, (node.args[0], ones)


def _fold(node: Any) -> None:
    sources = node.all_input_nodes
    if not sources or any(constant(source) is None or _is_written(source) for source in sources):
        return
    if _is_written(node):
        return
    value = node.target(*map_arg(node.args, constant), **map_arg(node.kwargs, constant))
    after, before = (sum(t.numel() for t in tensors_in(v)) for v in (value, list(map(constant, sources))))
    if 0 < after <= before:  # A table that is expanded stays a table.
        largest = max(sources, key=lambda source: torch.Size(source.meta["shape"]).numel())
        node.replace_all_uses_with(add_constant(node, value, largest.meta["name"], largest.meta["learned"]))
        node.graph.erase_node(node)


def _is_written(node: fx.Node) -> bool:
    """Whether an operator may write to this tensor, directly or through a view."""
    for user in node.users:
        schema = getattr(user.target, "_schema", None)
        if schema is None:
            written = operator_name(user) == "getitem" and _is_written(user)
        elif schema.is_mutable:
            written = user.args[0] is node or node in user.kwargs.values()
        else:
            written = any(result.alias_info for result in schema.returns) and _is_written(user)
        if written:
            return True
    return False
