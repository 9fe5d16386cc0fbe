"""The strategy and the model as a plugin is to see them."""

from collections.abc import Iterator
from typing import Any, Self

from avalanche.models import MultiTaskModule
from torch import nn

from adahat_avalanche._internal.model import GatedModel


class StandIn:
    """Reads and writes the attributes of `original`, other than those that are given here."""

    def __init__(self, original: Any, /, **replaced: Any) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._original, name, value)


class SharedWeights(MultiTaskModule):
    """The model with no parameters but the shared weights, under the names that they have in the network.

    The head, the gates and the normalisation are replaced for each task, so that what a plugin has learned
    about them would be applied to another task's.

    Args:
        takes_labels: If False, a call belongs to the current batch's task, whatever label it gives. Plugins
            take a batch's last column for the labels, even if it is the targets.
    """

    gated: GatedModel

    def __init__(self, model: GatedModel, takes_labels: bool = True) -> None:
        nn.Module.__init__(self)
        self.takes_labels, self.training = takes_labels, model.training
        object.__setattr__(self, "gated", model)  # Not as a child, whose parameters would all be found.

    def forward(self, x: Any, *labels: Any) -> Any:
        return self.gated(x, *labels) if self.takes_labels else self.gated(x)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        shared = set(self.gated.store.network.plan.shared)
        return ((name, weight) for name, weight in self.gated.net.named_parameters() if name in shared)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return {name: weight.detach() for name, weight in self.named_parameters()}

    def train(self, mode: bool = True) -> Self:
        self.training = self.gated.train(mode).training
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.gated.zero_grad(set_to_none)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "gated":
            raise AttributeError(name)
        return getattr(self.gated, name)
