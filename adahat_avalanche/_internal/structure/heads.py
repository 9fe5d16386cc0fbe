"""Find a network's head: the linear layer or convolution that gives its predictions."""

from typing import Any, Literal

import torch
from avalanche.models import IncrementalClassifier, MultiHeadClassifier
from torch import Tensor, nn

from adahat_avalanche._internal.structure.calls import main_output
from adahat_avalanche._internal.structure.layouts import count
from adahat_avalanche._internal.structure.plan import Layout
from adahat_avalanche._internal.structure.trial import Trial

GROWING = (MultiHeadClassifier, IncrementalClassifier)


def can_be_head(module: nn.Module | None) -> bool:
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return module.groups == 1
    return isinstance(module, (nn.Linear, *GROWING))


def linear_name(net: nn.Module, head: str) -> str:
    """The name of the module that holds the head's weight: itself, or a part of an Avalanche classifier."""
    module = net.get_submodule(head)
    if isinstance(module, MultiHeadClassifier):
        return f"{head}.classifiers.0.classifier"
    return f"{head}.classifier" if isinstance(module, IncrementalClassifier) else head


def class_dim(linear: nn.Module) -> int:
    return -1 if isinstance(linear, nn.Linear) else 1


def find_head(net: nn.Module, called: list[str], last: frozenset[str], chosen: str | None) -> str | None:
    """The head's name, if there is one.

    Args:
        called: The modules that the network called, in the order in which they returned.
        last: The names of the weights that its main output passed last.
        chosen: The user's choice.
    """
    # A multi-head classifier may be entered through any of its methods, but always calls one head.
    names = [name.removesuffix(".classifiers.0") for name in called]
    linear = [name for name in dict.fromkeys(names) if name and can_be_head(net.get_submodule(name))]
    candidates = [name for name in linear if any(weight.startswith(f"{name}.") for weight in last)]
    if chosen is not None and chosen not in linear:
        raise ValueError(
            f"head={chosen!r} is not a classifier that {type(net).__name__} calls. Name an nn.Linear or "
            f"MultiHeadClassifier; the last ones called are {linear[-3:]}."
        )
    if chosen is not None and chosen not in candidates:
        raise ValueError(
            f"head={chosen!r} does not decide the number of classes: it is not the last layer before the "
            f"network's first output. Leave `head` out, or name one of {candidates}."
        )
    return chosen or next(reversed(candidates), None)


@torch.no_grad()
def kind_of_output(
    trial: Trial, head: str, width: int, layout: Layout
) -> Literal["resizable", "fixed", "other"]:
    """The `output` of a `Head`, found by giving the head one more class."""
    linear = trial.net.get_submodule(linear_name(trial.net, head))
    grows = isinstance(trial.net.get_submodule(head), GROWING)
    outputs = [trial.run(trial.state(), training=training) for training in (False, True)]
    logits = main_output(outputs[0])
    size = logits.shape[:1] if layout == "unknown" else (count(trial.example, layout),)
    squeezed = logits.shape == (width,) and size == (1,)
    if not grows and (width == 1 or not (logits.shape == (*size, width) or squeezed)):
        return "other"
    if not all(isinstance(output, Tensor) for output in outputs):
        return "fixed"
    if grows:
        return "resizable"

    def widen(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return torch.cat([output, output.narrow(class_dim(module), 0, 1)], class_dim(module))

    with linear.register_forward_hook(widen):
        try:
            return "resizable" if trial.run(trial.state()).shape[-1] == width + 1 else "fixed"
        except RuntimeError, ValueError:
            return "fixed"
