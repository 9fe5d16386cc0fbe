"""Find a network's classifier, and check that heads per task can stand in for it."""

from collections.abc import Iterator
from typing import Any

import torch
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from torch import Tensor, nn

from adahat_avalanche.gating.heads import GROWING
from adahat_avalanche.gating.refusals import Problem
from adahat_avalanche.gating.rehearsal import Rehearsal

_LINEAR: tuple[Any, ...] = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_FIRST_HEAD = ".classifiers.0"


def can_be_head(module: nn.Module | None) -> bool:
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return set(module.kernel_size) == set(module.stride) == {1} and module.groups == 1
    return isinstance(module, (nn.Linear, *GROWING))


def find_head(rehearsal: Rehearsal, chosen: str | None) -> str:
    """The name of the classifier: the one chosen, or else the last one that the network calls."""
    net = rehearsal.net
    called: list[str] = []
    with torch.no_grad(), rehearsal.watching(after=lambda name, output: called.append(name)):
        try:
            rehearsal.run(rehearsal.state())
        except Exception as error:
            raise ValueError(
                f"{type(net).__name__} fails on an input of shape {tuple(rehearsal.example.shape)} and type "
                f"{rehearsal.example.dtype}: {error}. Give it a batch like those that it will train on."
            ) from error
    # A multi-head classifier may be entered through any of its methods, but always calls one head.
    called = [name.removesuffix(_FIRST_HEAD) for name in called]
    candidates = [
        name for name in dict.fromkeys(reversed(called)) if name and can_be_head(net.get_submodule(name))
    ][::-1]
    if chosen is not None and chosen not in candidates:
        raise ValueError(
            f"head={chosen!r} is not a classifier that {type(net).__name__} calls. Name an nn.Linear or "
            f"MultiHeadClassifier; the last ones called are {candidates[-3:]}."
        )
    if not candidates:
        raise ValueError(
            f"{type(net).__name__} has no classifier to give each task. End it with an nn.Linear, as in "
            "`nn.Sequential(net, nn.Linear(features, classes))`."
        )
    head = chosen or candidates[-1]
    if chosen is None and isinstance(net, MultiTaskModule):
        growing = [name for name in candidates if isinstance(net.get_submodule(name), MultiHeadClassifier)]
        if not growing:
            raise ValueError(f"{type(net).__name__} picks its own heads. End it with a MultiHeadClassifier.")
        head = growing[-1]
    return head


def entrance(net: nn.Module, head: str) -> str:
    """The name of the module that the head's features go into."""
    return head + _FIRST_HEAD if isinstance(net.get_submodule(head), MultiHeadClassifier) else head


def _is_plain(module: Any, x: Tensor, output: Tensor) -> bool:
    """Whether a subclass of a linear layer still computes what that does."""
    stock: Any = next((kind for kind in type(module).__mro__ if kind in _LINEAR), None)
    return stock is None or torch.equal(stock.forward(module, x), output)


def head_problems(rehearsal: Rehearsal, head: str) -> Iterator[Problem]:
    with torch.no_grad():
        outputs = [rehearsal.run(rehearsal.state(), training=training) for training in (False, True)]
    if not all(isinstance(output, Tensor) and output.ndim == 2 and output.shape[1] > 1 for output in outputs):
        remedy = "Return just the logits, one for each class (and turn auxiliary outputs off)"
        yield Problem("", "does not return a tensor of shape (batch, classes)", remedy)
        return
    classifier = rehearsal.net.get_submodule(head)
    if isinstance(classifier, MultiHeadClassifier):
        plain, decides = type(classifier).forward_single_task is MultiHeadClassifier.forward_single_task, True
    else:
        plain, decides = _try_one_more_class(rehearsal, classifier)
    if not plain:
        remedy = "Move its own steps into the layers before a plain nn.Linear"
        yield Problem(head, "is the head, but does more than the linear head that each task gets", remedy)
    if not decides:
        remedy = "Name the last layer with `head=`, and put no layer of fixed width after or beside it"
        yield Problem(head, "is the head, but does not decide the number of classes", remedy)


def _try_one_more_class(rehearsal: Rehearsal, classifier: nn.Module) -> tuple[bool, bool]:
    """Whether the classifier is plainly linear, and whether the network's output grows with it."""
    plain, width = True, 0

    def widen(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        nonlocal plain, width
        dim = 1 if isinstance(module, nn.modules.conv._ConvNd) else -1
        plain, width = _is_plain(module, args[0], output), output.shape[dim] + 1
        return torch.cat([output, output.narrow(dim, 0, 1)], dim)

    with torch.no_grad(), classifier.register_forward_hook(widen):
        try:
            decides = rehearsal.run(rehearsal.state()).shape[1] == width
        except (RuntimeError, ValueError):
            decides = False
    return plain, decides
