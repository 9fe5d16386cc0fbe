"""Find what would break the guarantee, before any training."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.models import DynamicModule, MultiTaskModule
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from adahat_avalanche._internal.structure.calls import main_output, tensors_in
from adahat_avalanche._internal.structure.trial import Trial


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
    """Modules that cannot even be tried."""
    for name, module in net.named_modules():
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            yield Problem(name, "runs on several devices", "Use its `.module`, on one device")


def unsupported_modules(net: nn.Module, head: str | None) -> Iterator[Problem]:
    inert = (DynamicModule.adaptation, MultiTaskModule.adaptation)
    for name, module in net.named_modules():
        if f"{name}.".startswith(f"{head}."):
            continue
        if name and isinstance(module, DynamicModule) and type(module).adaptation not in inert:
            yield Problem(name, "changes shape from task to task", "Use a layer of fixed size")
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            yield Problem(name, "has sparse gradients", "Build it with sparse=False")


def changed(trial: Trial, *, training: bool) -> list[str]:
    """The parameters and buffers that a forward pass writes to."""
    state = trial.state()
    before = {name: (tensor, tensor._version) for name, tensor in state.items()}
    with torch.no_grad():
        trial.run(state, training=training)
    return [
        name
        for name, (tensor, version) in before.items()
        if state[name] is not tensor
        or tensor._version != version
        or not same_values(tensor, trial.originals[name])
    ]


def self_editing(trial: Trial, changed_in_training: list[str]) -> Iterator[Problem]:
    parameters = trial.parameter_names
    for name in changed(trial, training=False) + [n for n in changed_in_training if n in parameters]:
        layer, _, attribute = name.rpartition(".")
        if name in parameters:
            remedy = "Leave parameters to the optimizer (for an embedding, drop max_norm)"
            yield Problem(layer, f"rewrites its `{attribute}` in the forward pass", remedy)
        else:
            remedy = "Update it only `if self.training`"
            yield Problem(layer, f"changes its `{attribute}` in evaluation mode", remedy)


def unrepeatable(trial: Trial) -> Iterator[Problem]:
    """Modules that answer differently after the network has served another task."""
    expected: dict[str, deque[Tensor]] = defaultdict(deque)
    offenders: list[str] = []

    def remember(name: str, output: Any) -> None:
        if isinstance(output, Tensor) and not output.is_nested:
            expected[name].append(output.clone())

    def compare(name: str, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor) or output.is_nested or not expected[name]:
            return None
        if not _is_repeat(output, first := expected[name].popleft()):
            offenders.append(name)
        return first  # Later layers get the first answer, so that only the true offenders differ.

    with torch.no_grad():
        with trial.watching(after=remember):
            trial.run(trial.state())
        other_task = trial.state()
        for name in trial.parameter_names:
            other_task[name] = other_task[name] * 0.9 + 0.01
        trial.run(other_task, training=True)
        trial.run(other_task)
        with trial.watching(after=compare):
            trial.run(trial.state())
    cause = "is random in evaluation mode, or keeps state outside its parameters and buffers"
    remedy = "Be random only `if self.training`, keep state with `register_buffer`, and cache nothing"
    return (Problem(name, cause, remedy) for name in offenders)


def stray_parameters(trial: Trial) -> Iterator[Problem]:
    """Modules that reach a tensor by a way on which a replica cannot substitute it."""
    calls = [""]
    offenders: list[str] = []
    originals = set(map(id, trial.originals.values()))

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            operands = tensors_in(args, kwargs)
            if any((t.requires_grad and t.is_leaf) or id(t) in originals for t in operands):
                offenders.extend(calls[-1:] if any(True for _ in tensors_in(result)) else [])
            return result

    def leave(name: str, output: Any) -> None:
        calls.pop()

    state = trial.state()
    with trial.watching(lambda name, args: calls.append(name), leave), Watch():
        trial.run(state)
    cause = "uses a tensor that it has not registered, from a plain list or another object"
    remedy = "Register it (nn.Parameter, nn.ParameterList, nn.ModuleList), and read it from there"
    return (Problem(name, cause, remedy) for name in offenders)


def recomputing(trial: Trial) -> Iterator[Problem]:
    """Modules that run again in the backward pass, which the search for live rows cannot follow."""
    state = trial.state()
    for name in trial.parameter_names:
        state[name].requires_grad_(state[name].is_floating_point())
    calls: list[str] = []
    with torch.enable_grad(), trial.watching(lambda name, args: calls.append(name)):
        output = main_output(trial.run(state, training=True))
        calls.clear()
        if output.requires_grad:
            output.sum().backward()
    for name in calls:
        if not any(name.startswith(f"{outer}.") for outer in calls):
            yield Problem(name, "runs under activation checkpointing", "Turn that off")


def _is_repeat(output: Tensor, first: Tensor) -> bool:
    """Some of a GPU's kernels add in another order each time, so there it may differ by rounding."""
    if output.is_cpu or not output.is_floating_point() or output.shape != first.shape:
        return same_values(output, first)
    distance, size = ((t.float().nan_to_num(0, 0, 0).norm()) for t in (output - first, first))
    return bool(distance <= torch.finfo(output.dtype).eps ** 0.5 * size)


def same_values(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or torch.equal(a.nan_to_num(), b.nan_to_num())
