"""Run a network on the CPU although its `forward` names the device that it trained on."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode


class OnHost(TorchFunctionMode):
    """Within the block, what would be made on `device`, moved there or read from there is on the CPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._kind = device.type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is getattr(Tensor, self._kind, None):  # Such as `x.cuda()`.
            return self._moved(args[0])
        args, kwargs = map_aggregate((args, kwargs or {}), self._moved)
        return func(*args, **kwargs)

    def _moved(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return argument.cpu() if argument.device.type == self._kind else argument
        is_named = isinstance(argument, torch.device | str) and str(argument).split(":")[0] == self._kind
        return torch.device("cpu") if is_named else argument
