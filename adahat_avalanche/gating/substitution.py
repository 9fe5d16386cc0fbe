"""Call a network with other tensors and `forward`s in place of its own, without editing it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

Forwards = dict[nn.Module, Callable[[Tensor], Tensor]]


class Slots(Mapping[str, Tensor]):
    """A network's parameters and buffers by name, each with every place that holds it.

    `torch.func.functional_call` looks these places up at each call, which takes as long as a small
    network's whole forward pass.
    """

    def __init__(self, net: nn.Module, without: nn.Module | None = None) -> None:
        left_out = set() if without is None else set(without.modules())
        named = [(name, module) for name, module in net.named_modules() if module not in left_out]
        self.modules = [module for _, module in named]
        self._switching = [module for module in self.modules if type(module).train is not nn.Module.train]
        self._places: dict[str, list[tuple[dict, str]]] = defaultdict(list)
        first_names: dict[int, str] = {}
        for prefix, module in named:
            for store in (module._parameters, module._buffers):
                for key, tensor in store.items():
                    if tensor is not None:
                        name = first_names.setdefault(id(tensor), f"{prefix}.{key}".lstrip("."))
                        self._places[name].append((store, key))
        self._places = dict(self._places)

    def __getitem__(self, name: str) -> Tensor:
        store, key = self._places[name][0]
        return store[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def swap(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Put these tensors in, and return those that were there."""
        previous = {name: self[name] for name in tensors}
        for name, tensor in tensors.items():
            for store, key in self._places[name]:
                store[key] = tensor
        return previous

    @contextmanager
    def holding(self, tensors: dict[str, Tensor]) -> Iterator[None]:
        """Hold these tensors for the block. A buffer that the block replaces is replaced in `tensors`."""
        if self._switching:
            self._drop_caches()
        own = {name: self[name] for name in tensors}
        try:
            self.swap(tensors)
            yield
        finally:
            tensors.update(self.swap(own))

    def _drop_caches(self) -> None:
        """Some modules cache what they derive from their weights, until their mode next changes."""
        modes = [module.training for module in self.modules]
        for module in self._switching:
            mode = module.training
            module.train(not mode)
            module.train(mode)
        for module, mode in zip(self.modules, modes, strict=True):
            module.training = mode

    @contextmanager
    def evaluating(self, only: list[nn.Module] | None = None) -> Iterator[None]:
        """Evaluation mode for the block; afterwards each module has its own mode again."""
        training = [module for module in (self.modules if only is None else only) if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True


@contextmanager
def forwarding(forwards: Forwards) -> Iterator[None]:
    """Within the block, these modules run these functions, unless one has been given a `forward` already."""
    plain = [module for module in forwards if "forward" not in vars(module)]
    try:
        for module in plain:
            vars(module)["forward"] = forwards[module]
        yield
    finally:
        for module in plain:
            vars(module).pop("forward", None)


def call(net: nn.Module, x: Tensor, task: int) -> Tensor:
    """Call a network the way its class expects."""
    if not isinstance(net, MultiTaskModule):
        return net(x)
    if type(net).forward_single_task is not MultiTaskModule.forward_single_task:
        return net(x, task)
    return net(x, torch.full((len(x),), task, device=x.device))


def device_of(net: nn.Module) -> torch.device:
    return next(chain(net.parameters(), [torch.empty(0)])).device
