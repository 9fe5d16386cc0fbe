"""Compile a replica wherever the user has compiled the network.

`torch.compile` binds to one module, and every step has a new replica. So what is compiled here is a function
that takes the module as an argument, and with it the task's tensors.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

from torch import nn

from adahat_avalanche._internal.structure.network import SharedNetwork
from adahat_avalanche._internal.structure.pretrained import is_within
from adahat_avalanche._internal.structure.replica import Replica

CompiledCalls = dict[str, Callable[..., Any]]  # By the name of the module that each is to be given.


def compiled_calls(network: SharedNetwork, head_width: int) -> CompiledCalls:
    """For each module whose `compile` was called, with the options that it was given."""
    calls: CompiledCalls = {}
    module: Any
    for name, module in network.net.named_modules():
        if module._compiled_call_impl is not None:
            compiler = inspect.getclosurevars(module._compiled_call_impl).nonlocals.get("self")
            if compiler is not None:  # There is none where compiling is switched off.
                has_head = is_within(network.plan.head_name or "", [name])
                kind: type = type(module)
                calls[name] = compiler(_caller_of(kind, head_width if has_head else None))
    return calls


def use_compiled(replica: Replica, calls: CompiledCalls) -> None:
    for module in replica.modules.values() if calls else ():
        if isinstance(forward := vars(module).get("forward"), partial):
            vars(module)["forward"] = _as_function(forward)
    for name, call in calls.items():
        vars(replica.modules[name])["_compiled_call_impl"] = partial(call, replica.modules[name])


def _as_function(forward: Any) -> Callable[..., Any]:
    """The compiler takes a `partial` that is a module's `forward` for a constant. Each step has new ones."""
    return lambda *args, **kwargs: forward(*args, **kwargs)


@cache
def _caller_of(kind: type, head_width: int | None) -> Callable[..., Any]:
    """The compiler keeps only a few graphs for each code object, so each class and width gets its own."""
    return FunctionType(_call.__code__.replace(co_name=f"call_{kind.__name__}"), globals())


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)
