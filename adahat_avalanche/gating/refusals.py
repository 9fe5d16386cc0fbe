"""Find what would break the guarantee, before any training."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.models import DynamicModule, MultiTaskModule
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from adahat_avalanche.gating.layer_kinds import tensors_in
from adahat_avalanche.gating.rehearsal import Rehearsal


@dataclass(frozen=True)
class Problem:
    layer: str
    cause: str
    remedy: str


class UnsupportedNetworkError(ValueError):
    """The network cannot be gated so that finished tasks stay as they are, or cannot be exported."""


def refuse(net: nn.Module, problems: list[Problem]) -> None:
    """Raise one error that lists every problem, if there are any."""
    if not problems:
        return
    lines = [f"{type(net).__name__} cannot be gated so that finished tasks stay as they are:"]
    for problem in dict.fromkeys(problems):
        kind = type(net.get_submodule(problem.layer)).__name__
        lines.append(f"- {problem.layer or 'the network'} ({kind}) {problem.cause}. {problem.remedy}.")
    raise UnsupportedNetworkError("\n".join(lines))


def opaque_modules(net: nn.Module) -> Iterator[Problem]:
    """Modules that cannot even be rehearsed."""
    for name, module in net.named_modules():
        parent = net.get_submodule(name.rpartition(".")[0]) if name else None
        if isinstance(module, torch.jit.ScriptModule) and not isinstance(parent, torch.jit.ScriptModule):
            yield Problem(name, "is TorchScript, whose layers are hidden", "Use the module as it was before")
        elif isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            yield Problem(name, "runs on several devices", "Use its `.module`, on one device")


def unsupported_modules(net: nn.Module, head: str) -> Iterator[Problem]:
    inert = (DynamicModule.adaptation, MultiTaskModule.adaptation)
    for name, module in net.named_modules():
        if name == head or name.startswith(f"{head}."):
            continue
        if name and isinstance(module, DynamicModule) and type(module).adaptation not in inert:
            yield Problem(name, "changes shape from task to task", "Use a layer of fixed size")
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            yield Problem(name, "has sparse gradients", "Build it with sparse=False")


def changed(rehearsal: Rehearsal, *, training: bool) -> list[str]:
    """The parameters and buffers that a forward pass writes to."""
    state = {name: tensor.clone() for name, tensor in rehearsal.state().items()}
    before = {name: (tensor, tensor._version) for name, tensor in state.items()}
    with torch.no_grad():
        rehearsal.run(state, training=training)
    return [
        name
        for name, (tensor, version) in before.items()
        if state[name] is not tensor
        or tensor._version != version
        or not same_values(tensor, rehearsal.slots[name])
    ]


def self_editing(rehearsal: Rehearsal, changed_in_training: list[str]) -> Iterator[Problem]:
    parameters = rehearsal.parameter_names
    for name in changed(rehearsal, training=False) + [n for n in changed_in_training if n in parameters]:
        layer, _, attribute = name.rpartition(".")
        if name in parameters:
            remedy = "Leave parameters to the optimizer (for an embedding, drop max_norm)"
            yield Problem(layer, f"rewrites its `{attribute}` in the forward pass", remedy)
        else:
            remedy = "Update it only `if self.training`"
            yield Problem(layer, f"changes its `{attribute}` in evaluation mode", remedy)


def unrepeatable(rehearsal: Rehearsal) -> Iterator[Problem]:
    """Modules that answer differently after the network has served another task."""
    expected: dict[str, deque[Tensor]] = defaultdict(deque)
    offenders: list[str] = []

    def remember(name: str, output: Any) -> None:
        if isinstance(output, Tensor) and not output.is_nested:
            expected[name].append(output.clone())

    def compare(name: str, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor) or output.is_nested or not expected[name]:
            return None
        if not same_values(output, first := expected[name].popleft()):
            offenders.append(name)
        return first  # Later layers get the first answer, so that only the true offenders differ.

    with torch.no_grad():
        with rehearsal.watching(after=remember):
            rehearsal.run(rehearsal.state())
        other_task = rehearsal.state()
        for name in rehearsal.parameter_names:
            other_task[name] = other_task[name] * 0.9 + 0.01
        rehearsal.run(other_task, training=True)
        rehearsal.run(other_task)
        with rehearsal.watching(after=compare):
            rehearsal.run(rehearsal.state())
    cause = "is random in evaluation mode, or keeps state outside its parameters and buffers"
    remedy = "Be random only `if self.training`, keep state with `register_buffer`, and cache nothing"
    return (Problem(name, cause, remedy) for name in offenders)


def stray_parameters(rehearsal: Rehearsal, head: str) -> Iterator[Problem]:
    """Modules that reach a trainable tensor by another way than a registered attribute."""
    calls = [""]
    offenders: list[str] = []
    allowed = {id(parameter) for parameter in rehearsal.net.get_submodule(head).parameters()}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            strays = (t for t in tensors_in(args, kwargs) if t.requires_grad and t.is_leaf)
            if isinstance(result, Tensor | tuple) and any(id(t) not in allowed for t in strays):
                offenders.extend(calls[-1:] if any(True for _ in tensors_in(result)) else [])
            return result

    def leave(name: str, output: Any) -> None:
        calls.pop()

    state = rehearsal.state()
    with rehearsal.watching(lambda name, args: calls.append(name), leave), Watch():
        rehearsal.run(state)
    cause = "uses a trainable tensor from a plain list, attribute or closure"
    remedy = "Register it (nn.Parameter, nn.ParameterList, nn.ModuleList), and read it from there"
    return (Problem(name, cause, remedy) for name in offenders)


def recomputing(rehearsal: Rehearsal) -> Iterator[Problem]:
    """Modules that run again in the backward pass, when their gates are no longer in place."""
    state = rehearsal.state()
    for name in rehearsal.parameter_names:
        state[name].requires_grad_(state[name].is_floating_point())
    calls: list[str] = []
    with torch.enable_grad(), rehearsal.watching(lambda name, args: calls.append(name)):
        output = rehearsal.run(state, training=True)
        calls.clear()
        if isinstance(output, Tensor) and output.requires_grad:
            output.sum().backward()
    for name in calls:
        if not any(name.startswith(f"{outer}.") for outer in calls):
            yield Problem(name, "runs under activation checkpointing", "Turn that off")


def same_values(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or torch.equal(a.nan_to_num(), b.nan_to_num())
