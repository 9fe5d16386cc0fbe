"""One head per task, in the place of a network's classifier."""

import warnings
from types import SimpleNamespace
from typing import Any

import torch
from avalanche.models import IncrementalClassifier, MultiHeadClassifier
from torch import Tensor, nn

from adahat_avalanche.gating.per_task import PerTask
from adahat_avalanche.gating.plan import Axis

GROWING = (MultiHeadClassifier, IncrementalClassifier)
_NEGLIGIBLE_LOGIT = 20


class TaskHeads(MultiHeadClassifier):
    """Avalanche's multi-head classifier, told its task and gate by the `GatedModel` around it."""

    def __init__(self, original: Any, place: str) -> None:
        self.place = place
        linear = original.classifier if isinstance(original, IncrementalClassifier) else original
        self.on_channels = isinstance(linear, nn.modules.conv._ConvNd)
        super().__init__(
            linear.in_channels if self.on_channels else linear.in_features,
            getattr(original, "starting_out_features", 2),
            mask_value=getattr(original, "mask_value", -1000),
            masking=getattr(original, "masking", True),
        )
        self.classifiers: Any = PerTask(dict(self.classifiers.items()))
        self.request: list[tuple[int, Tensor | None]] = []  # The task and gate of the call under way.
        self.replaced = list(original.parameters())  # An optimizer built beforehand knows these.
        # A script may count on the classifier's old width, in its class weights for instance.
        self.least_width = 0 if isinstance(original, GROWING) else len(linear.weight)
        self.widest = self.least_width
        self.to(self.replaced[0])

    def forward(self, x: Tensor, task_labels: Any = None, task_label: Any = None) -> Tensor:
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
        return logits.movedim(-1, 1) if self.on_channels else logits

    forward_single_task = forward

    def masked(self, logits: Tensor, task: int) -> Tensor:
        """The network's output, with the classes that the task lacks ruled out."""
        if self.masking and not self.classes(task).all():
            return logits.masked_fill(self.classes(task) == 0, self.mask_value)
        return logits

    def for_smoothing(self, logits: Tensor) -> Tensor:
        """Tie masked logits to the others' mean, so that label smoothing spreads over a task's own classes.

        Towards a fixed mask value, it would drag all of a task's logits down.
        """
        own = logits > self.mask_value
        mean = (logits * own).sum(1, keepdim=True) / own.sum(1, keepdim=True)
        return torch.where(own, logits, mean - _NEGLIGIBLE_LOGIT)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if prefix == f"{self.place}.":
            warnings.warn(
                "A gated network's own state_dict lacks its tasks' gates and normalisation. Save "
                "`strategy.model.state_dict()`, or use `strategy.save`.",
                stacklevel=4,
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)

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

    def remove(self, task: int) -> None:
        if task == 0:  # Avalanche counts on a head 0.
            self.renew(0, self.starting_out_features)
        else:
            del self.classifiers[str(task)]
            delattr(self, f"active_units_T{task}")

    def state_of(self, task: int) -> tuple[nn.Module, Tensor] | None:
        return (self.classifiers[str(task)], self.classes(task)) if str(task) in self.classifiers else None

    def put_back(self, task: int, state: tuple[nn.Module, Tensor] | None) -> None:
        if state is None:
            self.remove(task)
        else:
            self.classifiers[str(task)], self._buffers[f"active_units_T{task}"] = state

    def resize(self, widths: dict[int, int]) -> None:
        """Have just these heads, ready to load. One that fits stays, for an optimizer may hold it."""
        for task in set(map(int, self.classifiers)) - set(widths):
            self.remove(task)
        for task, width in sorted(widths.items() - self.widths().items()):
            self.renew(task, width)

    def widths(self) -> dict[int, int]:
        return {int(task): head.classifier.out_features for task, head in self.classifiers.items()}

    def update(self, task: int | None) -> None:
        """Let only this task's head train, and note how wide the widest is."""
        weights, biases = self.weights_and_biases()
        self.widest = max(self.least_width, *map(torch.numel, biases))
        for parameter in weights + biases:
            if parameter.requires_grad:
                parameter.requires_grad_(False).grad = None
        if task is not None:
            self.classifiers[str(task)].requires_grad_()

    def weights_and_biases(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those of every head. With hundreds of heads, `parameters()` takes ten times as long."""
        stores = [head._modules["classifier"]._parameters for head in self.classifiers.values()]
        return [store["weight"] for store in stores], [store["bias"] for store in stores]
