"""What the processes of a distributed run tell each other. In a single process, none of it does anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from avalanche.distributed import DistributedHelper
from torch import Tensor, nn
from torch.distributed import broadcast_object_list

from adahat_avalanche._internal.structure.calls import map_tensors


def align(model: nn.Module) -> None:
    """Give the model's parameters and buffers the values that they have in the first process."""
    if DistributedHelper.is_distributed:
        for tensor in (*model.parameters(), *model.buffers()):
            DistributedHelper.broadcast(tensor.detach())


def as_in_first[Value](value: Value) -> Value:
    """The first process's version of a value, with its tensors on the devices that they have here."""
    if not DistributedHelper.is_distributed:
        return value
    first = [map_tensors(Tensor.cpu, value)]
    broadcast_object_list(first, src=0, weights_only=True)  # Avalanche's version cannot unpickle a tensor.
    return map_tensors(lambda theirs, ours: theirs.to(ours.device), first[0], value)


def all_agree(value: Any) -> bool:
    """Whether plain data is equal in all processes. They all get the same answer."""
    values = DistributedHelper.gather_all_objects(value) if DistributedHelper.is_distributed else []
    return all(other == value for other in values)


@contextmanager
def first_process_first() -> Iterator[None]:
    """For a download. Avalanche's own version moves the random generators."""
    if not DistributedHelper.is_main_process:
        DistributedHelper.barrier()
    yield
    if DistributedHelper.is_main_process:
        DistributedHelper.barrier()
