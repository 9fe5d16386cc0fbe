"""Run a network on other tensors without editing it.

A replica is a shallow copy of the module tree, like those that `nn.DataParallel` makes. It has the network's
classes, settings and hooks, and whichever tensors it is given.
"""

from collections.abc import Mapping
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from adahat_avalanche._internal.structure.calls import Call

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_HOOKS = "_forward_pre_hooks", "_forward_hooks"
_CONTAINERS = dict, list, set
_LONGEST_SEARCHED = 1000  # A longer container is data, such as a vocabulary, and holds no layers.


class Replica:
    """A replica of `net` as `module`, with `tensors` in place of the parameters and buffers of those names.

    Every other tensor is the network's own, so training the replica trains the network.
    """

    def __init__(self, net: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        self.modules: dict[str, Any] = {}  # By their names in `net`.
        self._tensors = tensors
        self._copies: dict[int, Any] = {}  # Of modules and tensors, by the original's id.
        self._custom: list[tuple[nn.Module, nn.Module]] = []  # Those that run code from outside torch.nn.
        self.module = self._replicate(net, "")
        for _, copy in self._custom:
            attributes = vars(copy)
            for name in (*attributes.keys() - _MODULE_ATTRIBUTES, *_HOOKS):
                attributes[name] = _redirected(attributes[name], self._copies)

    def run(self, call: Call, task: int = 0) -> Any:
        """Call it. The network gets the attributes that the call sets, such as a stored activation."""
        before = [vars(copy).copy() for _, copy in self._custom]
        output = call.run(self.module, task)
        for (original, copy), old in zip(self._custom, before, strict=True):
            vars(original).update({k: v for k, v in vars(copy).items() if v is not old.get(k, self)})
        return output

    def isolated(self, *, share_hooks: bool) -> Replica:
        """Put it in evaluation mode, with dictionaries and lists of its own, so that it leaves no trace.

        With `share_hooks`, hooks that are added to the network later still fire on it.
        """
        kept = _MODULE_ATTRIBUTES - {"_buffers"} if share_hooks else ()
        for copy in self.modules.values():
            attributes = vars(copy)
            for name in attributes.keys() - kept:
                if isinstance(attributes[name], _CONTAINERS):
                    attributes[name] = attributes[name].copy()
            attributes["training"] = False
        for _, copy in self._custom:
            if type(copy).train is not nn.Module.train:  # It may cache something until its mode changes.
                copy.train()
                copy.eval()
        return self

    def allow_gradients(self) -> Replica:
        """Put recurrent layers in training mode without dropout: cuDNN has no backward pass otherwise."""
        for module in self.modules.values():
            if isinstance(module, nn.RNNBase) and not next(module.parameters()).is_cpu:
                module.training, module.dropout = True, 0.0
        return self

    def with_parameters(self) -> nn.Module:
        """The module, with each plain tensor that stands in for a parameter made one."""
        made: dict[int, nn.Parameter] = {}
        for copy in self.modules.values():
            for key, tensor in copy._parameters.items():
                if tensor is not None:
                    copy._parameters[key] = made.setdefault(
                        id(tensor), nn.Parameter(tensor, tensor.is_floating_point())
                    )
        return self.module

    def _replicate(self, module: Any, name: str) -> Any:
        if id(module) in self._copies:
            return self._copies[id(module)]
        prefix = f"{name}." if name else ""
        copy = self._copies[id(module)] = self.modules[name] = object.__new__(type(module))
        attributes = copy.__dict__
        attributes.update(module.__dict__)
        attributes.pop("_compiled_call_impl", None)
        attributes["_parameters"] = self._substituted(module._parameters, prefix)
        if module._buffers and any(prefix + key in self._tensors for key in module._buffers):
            attributes["_buffers"] = self._substituted(module._buffers, prefix)
        attributes["_modules"] = {
            key: None if child is None else self._replicate(child, prefix + key)
            for key, child in module._modules.items()
        }
        hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in attributes
        if hooked or not type(module).__module__.startswith("torch.nn."):
            self._custom.append((module, copy))
        return copy

    def _substituted(self, own: Mapping[str, Tensor | None], prefix: str) -> dict[str, Tensor | None]:
        # A tied tensor goes by the first of its names.
        return {
            key: None if t is None else self._copies.setdefault(id(t), self._tensors.get(prefix + key, t))
            for key, t in own.items()
        }


def _redirected(value: Any, copies: dict[int, Any]) -> Any:
    """`value`, with its references to modules and tensors turned to their `copies`, which go by id."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if isinstance(value, FunctionType) and (value.__closure__ or value.__defaults__):
        return _redirected_function(value, copies)
    if isinstance(value, partial):
        parts = value.func, value.args, value.keywords
        function, args, keywords = new = _redirected(parts, copies)
        return value if new is parts else partial(function, *args, **keywords)
    if (isinstance(value, dict) or type(value) in (list, tuple)) and 0 < len(value) <= _LONGEST_SEARCHED:
        items = dict(value if isinstance(value, dict) else enumerate(value))
        turned = {key: _redirected(item, copies) for key, item in items.items()}
        if any(turned[key] is not item for key, item in items.items()):
            return type(value)(turned if isinstance(value, dict) else turned.values())
    return value


def _redirected_function(function: Any, copies: dict[int, Any]) -> Any:
    # Not to tensors: a hook's list of what it has seen may hold a weight, and must stay that list.
    modules = {key: copy for key, copy in copies.items() if not isinstance(copy, Tensor)}
    modules[id(function)] = function  # It may refer to itself.

    def redirected(cell: CellType) -> CellType:
        is_same = (
            cell == CellType() or (new := _redirected(cell.cell_contents, modules)) is cell.cell_contents
        )
        return cell if is_same else CellType(new)

    old: Any = function.__defaults__, *(function.__closure__ or ())
    new: Any = _redirected(old[0], modules), *map(redirected, old[1:])
    if all(map(is_, new, old, strict=True)):
        return function
    copy = FunctionType(function.__code__, function.__globals__, None, new[0], new[1:])
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def named_tensors(net: nn.Module) -> dict[str, Tensor]:
    """The network's parameters and buffers."""
    return {**dict(net.named_parameters()), **dict(net.named_buffers())}
