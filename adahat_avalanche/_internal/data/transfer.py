"""Moves tensors: to a device without making the host wait, and into plain bytes."""

import torch
from torch import Tensor

HOST = torch.device("cpu")


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor`, which is on the host, on `device`."""
    if device.type == "cuda":  # From memory that is not pinned, a large copy waits for the GPU's queue.
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
