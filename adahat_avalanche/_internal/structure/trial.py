"""A throwaway copy of a network, on which discovery and the checks can try anything."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.structure.replica import Replica, named_tensors


class Trial:
    def __init__(self, net: nn.Module, example: Call) -> None:
        self.example = example
        if any(nn.parameter.is_lazy(parameter) for parameter in net.parameters()):
            _materialise(net, example)
        self.parameter_names = [name for name, _ in net.named_parameters()]
        self.originals = named_tensors(net)
        self.net = Replica(net, self.state()).isolated(share_hooks=False).module
        self._batch_norms = [m for m in self.net.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]

    def state(self) -> dict[str, Tensor]:
        """Copies of the network's parameters and buffers."""
        return {name: tensor.detach().clone() for name, tensor in self.originals.items()}

    def run(self, state: dict[str, Tensor], *, training: bool = False, example: Call | None = None) -> Any:
        """Run the example on `state`, which ends up with whatever the network did to it."""
        self.net.train(training)
        if self.example.size == 1:  # Batch normalisation cannot train on a single example.
            for norm in self._batch_norms:
                norm.eval()
        replica = Replica(self.net, state)
        output = replica.run(example or self.example.copy())
        for name in state:
            owner, _, attribute = name.rpartition(".")
            state[name] = getattr(replica.modules[owner], attribute)
        return output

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


@torch.no_grad()
def _materialise(net: nn.Module, example: Call) -> None:
    """Lazy layers take their shapes from their first input."""
    modes = {module: module.training for module in net.modules()}
    example.copy().run(net.eval())
    for module, mode in modes.items():
        module.training = mode


def _before(report: Callable[[str, Any], None], name: str, module: nn.Module, args: Any) -> None:
    report(name, args)


def _after(report: Callable[[str, Any], Any], name: str, module: nn.Module, args: Any, output: Any) -> Any:
    return report(name, output)
