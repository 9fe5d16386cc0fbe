"""A throwaway copy of a network, on which discovery and the checks can try anything."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche.gating.substitution import Slots, call


def computed_attributes(net: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which refuses the computed tensors that weight normalisation leaves behind."""
    attributes = (value for module in net.modules() for value in vars(module).values())
    return {id(t): t.detach() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}


class Rehearsal:
    def __init__(self, net: nn.Module, example: Tensor) -> None:
        # Batch normalisation cannot train on a single example.
        self.example = torch.cat([example, example]) if len(example) == 1 else example.clone()
        if any(nn.parameter.is_lazy(parameter) for parameter in net.parameters()):
            with torch.no_grad(), Slots(net).evaluating():
                call(net, self.example.clone(), 0)
        self.net = copy.deepcopy(net, computed_attributes(net))
        self.slots = Slots(self.net)

    def set_aside(self, head: str) -> None:
        """Leave the head out of the network's state from now on."""
        self.slots = Slots(self.net, without=self.net.get_submodule(head))

    @property
    def parameter_names(self) -> list[str]:
        return [name for name, tensor in self.slots.items() if isinstance(tensor, nn.Parameter)]

    def state(self) -> dict[str, Tensor]:
        """Stand-ins for the parameters, and copies of the buffers."""
        return {
            name: t.detach() if isinstance(t, nn.Parameter) else t.clone() for name, t in self.slots.items()
        }

    def run(self, state: dict[str, Tensor], *, training: bool = False, example: Tensor | None = None) -> Any:
        """Run the example on `state`, which ends up with whatever the network did to it."""
        self.net.train(training)
        with self.slots.holding(state):
            return call(self.net, self.example.clone() if example is None else example, 0)

    @contextmanager
    def watching(
        self,
        before: Callable[[str, Any], None] = lambda name, args: None,
        after: Callable[[str, Any], Any] = lambda name, output: None,
    ) -> Iterator[None]:
        """Report each module's calls by name. What `after` returns replaces the module's output."""
        with ExitStack() as hooks:
            for name, module in self.net.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(_before, before, name)))
                hooks.enter_context(module.register_forward_hook(partial(_after, after, name)))
            yield


def _before(report: Callable[[str, Any], None], name: str, module: nn.Module, args: Any) -> None:
    report(name, args)


def _after(report: Callable[[str, Any], Any], name: str, module: nn.Module, args: Any, output: Any) -> Any:
    return report(name, output)
