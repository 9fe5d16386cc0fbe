"""Find a network's classifier, and put one head per task in its place."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from avalanche.models import IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
from torch import Tensor, nn

from adahat_avalanche.gating.plan import Axis
from adahat_avalanche.gating.refusals import Problem
from adahat_avalanche.gating.rehearsal import Rehearsal

_GROWING = (MultiHeadClassifier, IncrementalClassifier)


class TaskHeads(MultiHeadClassifier):
    """Avalanche's multi-head classifier, told its task and gate by the `GatedModel` around it."""

    def __init__(self, original: Any) -> None:
        linear = original.classifier if isinstance(original, IncrementalClassifier) else original
        self.on_channels = isinstance(linear, nn.modules.conv._ConvNd)
        super().__init__(
            linear.in_channels if self.on_channels else linear.in_features,
            getattr(original, "starting_out_features", 2),
            mask_value=getattr(original, "mask_value", -1000),
            masking=getattr(original, "masking", True),
        )
        self.request: list[tuple[int, Tensor | None]] = []  # The task and gate of the call under way.
        self.replaced = list(original.parameters())  # An optimizer built beforehand knows these.
        # A script may count on the classifier's old width, in its class weights for instance.
        self.least_width = 0 if isinstance(original, _GROWING) else len(linear.weight)
        self.to(self.replaced[0])

    def forward(self, x: Tensor, task_labels: Any = None) -> Tensor:
        if not self.request:
            raise RuntimeError(
                "This network now belongs to a GatedModel, and its answers mean nothing without a task's "
                "gates. Call `strategy.model(x, task_labels)` instead."
            )
        task, gate = self.request[0]
        # Networks that squeeze their features lose the batch dimension on a batch of one.
        x = x.movedim(1, -1) if self.on_channels else torch.atleast_2d(x)
        if gate is not None:
            x = x * Axis(-1, len(gate)).spread(gate, x.shape)
        logits = self.classifiers[str(task)](x)
        if self.masking and not self.classes(task).all():
            logits = logits.masked_fill(self.classes(task) == 0, self.mask_value)
        return logits.movedim(-1, 1) if self.on_channels else logits

    def classes(self, task: int) -> Tensor:
        return getattr(self, f"active_units_T{task}")

    def grow(self, task: int, classes: list[int]) -> None:
        """Give the task a head that covers these classes, keeping what its head has learned."""
        like = self.classifiers["0"].classifier.weight
        self.train()  # Avalanche unmasks classes in training mode only. Heads have no other use for a mode.
        self.adaptation(SimpleNamespace(task_labels=[task], classes_in_this_experience=classes))
        self.classifiers[str(task)].to(like)

    def renew(self, task: int, width: int) -> None:
        """Give the task a freshly drawn head of this width, with no class unmasked."""
        like = self.classifiers["0"].classifier.weight
        head = IncrementalClassifier(self.in_features, self.starting_out_features, False, auto_adapt=False)
        head.adaptation(SimpleNamespace(classes_in_this_experience=[width - 1]))  # As a trained one grew.
        self.classifiers[str(task)] = head.to(like)
        self.register_buffer(f"active_units_T{task}", like.new_zeros(width, dtype=torch.int8))

    def resize(self, widths: dict[int, int]) -> None:
        """Have just these heads, ready to load. One that fits stays, for an optimizer may hold it."""
        for task in set(map(int, self.classifiers)) - set(widths):
            del self.classifiers[str(task)]
            delattr(self, f"active_units_T{task}")
        for task, width in sorted(widths.items() - self.widths().items()):
            self.renew(task, width)

    def widths(self) -> dict[int, int]:
        return {int(task): head.classifier.out_features for task, head in self.classifiers.items()}

    def train_only(self, task: int | None) -> None:
        for label, head in self.classifiers.items():
            head.requires_grad_(label == str(task)).zero_grad()


def can_be_head(module: nn.Module | None) -> bool:
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return set(module.kernel_size) == set(module.stride) == {1} and module.groups == 1
    return isinstance(module, (nn.Linear, *_GROWING))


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
    candidates = [name for name in called if name and can_be_head(net.get_submodule(name))]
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


def head_problems(rehearsal: Rehearsal, head: str) -> Iterator[Problem]:
    """Check that the network's output is its head's, however many classes a task has."""
    widths: list[int] = []

    def widen(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        dim = 1 if isinstance(module, nn.modules.conv._ConvNd) else -1
        widths.append(output.shape[dim] + 1)
        return torch.cat([output, output.narrow(dim, 0, 1)], dim)

    with torch.no_grad():
        for training in (False, True):
            output = rehearsal.run(rehearsal.state(), training=training)
            if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
                remedy = "Return just the logits, one for each class (and turn auxiliary outputs off)"
                yield Problem("", "does not return a tensor of shape (batch, classes)", remedy)
                return
        with rehearsal.net.get_submodule(head).register_forward_hook(widen):
            try:
                follows = rehearsal.run(rehearsal.state()).shape[1] == widths[-1]
            except (RuntimeError, ValueError):
                follows = False
    if not follows:
        remedy = "Name the last layer with `head=`, and put no layer of fixed width after or beside it"
        yield Problem(head, "is the head, but does not decide the number of classes", remedy)
