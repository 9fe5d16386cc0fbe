"""A network's inputs and outputs, which may be tensors in any nesting of containers and batch objects."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a network, without any task label.

    `part` names the method or submodule that is called, if it is not the network itself.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    part: str | None = None

    @classmethod
    def of(cls, example: Any) -> Call:
        """From a batch of inputs: a tensor, a tuple of arguments, or a dictionary of keyword arguments."""
        if isinstance(example, Call):
            return example
        if not any(tensor.ndim and tensor.numel() for tensor in tensors_in(example)):
            raise ValueError(
                "example_input must be a tensor that holds a batch of at least one input, or a tuple or "
                "dictionary of the network's arguments."
            )
        if isinstance(example, Mapping):
            return cls((), dict(example))
        return cls(example if isinstance(example, tuple) else (example,))

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in(self.args, self.kwargs))

    @property
    def size(self) -> int:
        """The first tensor's length, which is usually the number of examples; `layouts.count` is exact."""
        return next((len(tensor) for tensor in tensors_in(self.args, self.kwargs) if tensor.ndim), 1)

    def map(self, function: Callable[[Tensor], Tensor]) -> Call:
        return Call(map_tensors(function, self.args), map_tensors(function, self.kwargs), self.part)

    def copy(self) -> Call:
        """A copy that is safe from a network that overwrites its input."""
        return self.map(lambda tensor: tensor.detach().clone())

    def run(self, net: nn.Module, task: int = 0) -> Any:
        """Call `net`, with a task label if its class expects one."""
        if self.part is not None:
            return getattr(net, self.part)(*self.args, **self.kwargs)
        if not isinstance(net, MultiTaskModule):
            return net(*self.args, **self.kwargs)
        if type(net).forward_single_task is not MultiTaskModule.forward_single_task:
            return net(*self.args, task, **self.kwargs)
        return net(*self.args, torch.full((self.size,), task, device=self.tensors[0].device), **self.kwargs)


def tensors_in(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)
        elif isinstance(value, Mapping):
            yield from tensors_in(*value.values())
        elif is_record(value):
            yield from tensors_in(vars(value))


def is_record(value: Any) -> bool:
    """Whether this is a dataclass or a batch object, whose attributes hold its tensors."""
    is_data = hasattr(value, "__dict__") and not isinstance(value, Tensor | nn.Module | type)
    return is_data and (is_dataclass(value) or hasattr(value, "to"))


def map_tensors(function: Callable[..., Any], value: Any, *alike: Any) -> Any:
    """`value` with each tensor replaced by `function` of it and of its counterparts in `alike`."""
    if isinstance(value, Tensor):
        return function(value, *alike)
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        data = function(value.data, *(other.data for other in alike))
        orders = map_tensors(lambda order: order.to(data.device), value[2:])
        return PackedSequence(data, value.batch_sizes, *orders)
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for key in value:
            mapped[key] = map_tensors(function, value[key], *(other[key] for other in alike))
        return mapped
    if isinstance(value, list | tuple):
        parts = [map_tensors(function, *each) for each in zip(value, *alike, strict=True)]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if is_record(value):
        record = copy.copy(value)
        vars(record).update(map_tensors(function, vars(value), *map(vars, alike)))
        return record
    return value


def main_output(output: Any) -> Tensor:
    """The logits or predictions among a network's outputs: those named `logits`, or else the first."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    tensors = list(tensors_in(named, output))
    if not tensors:
        raise ValueError(
            f"The network returns a {type(output).__name__}, in which no tensor was found. Return a tensor, "
            "or a tuple or dictionary of them."
        )
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0])
