"""`GatedModel`: one network that serves many tasks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor, nn
from torch.nn.functional import pad

from adahat_avalanche.gating.loading import LoadableStore
from adahat_avalanche.gating.summary import Summary, summarize


class GatedModel(LoadableStore, MultiTaskModule):
    """Any classifier network, with learned gates and a head for each task.

    The strategies build one themselves. Build it yourself to choose the head, or to look at the gates
    before training. The network is used in place, so an optimizer built on it stays valid.

    Args:
        net: The network. Its classifier is replaced by one head per task.
        example_input: A batch of inputs. Without it, the gates are placed when a strategy first sees data.
        head: The classifier's name in `net`; by default the last linear layer that `net` calls.
        pretrained: True, or the names of the submodules that are pretrained. Their weights count as a
            finished task's, and each task starts with their gates open.
    """

    def __init__(
        self,
        net: nn.Module,
        example_input: Tensor | None = None,
        head: str | None = None,
        pretrained: bool | Iterable[str] = False,
    ) -> None:
        super().__init__(net, head, pretrained)
        self._awaited: set[int] = set()
        self._awaited_width = 0
        self._constant: dict[int, tuple[dict[str, Tensor], Tensor]] | None = None
        if example_input is not None:
            self.place_gates(example_input)

    def forward(self, x: Tensor, task_labels: int | Tensor | None) -> Any:
        """Logits for one task (an int), for a task per example (a tensor), or for all as a dict (None).

        With a tensor, every row is as wide as the widest head; classes that its task lacks get -1000.
        """
        if task_labels is None:
            return MultiTaskModule.forward_all_tasks(self, x)
        labels = torch.as_tensor(task_labels)
        if labels.is_floating_point() and (labels % 1).any():
            raise ValueError(f"Task labels are whole numbers, not {task_labels}.")
        if labels.ndim == 0:
            return self.forward_single_task(x, int(labels))
        if labels.shape != (len(x),):
            raise ValueError(
                f"Give one task label, or one for each of {len(x)} examples, not {labels.shape}."
            )
        tasks = sorted(map(int, set(labels.tolist())))
        if len(tasks) == 1:
            return self._padded(self.forward_single_task(x, tasks[0]))
        places = [(labels == task).nonzero().flatten().to(x.device) for task in tasks]
        parts = []
        for task, place in zip(tasks, places, strict=True):
            # Batch normalisation cannot train on the one example that a mixed batch may leave a task.
            with self.backbone.tensors.evaluating() if len(place) == 1 and self.has_gates else nullcontext():
                parts.append(self._padded(self.forward_single_task(x[place], task)))
        return torch.cat(parts)[torch.cat(places).argsort()]

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        if task_label == self.active_task:
            # A plugin may train in evaluation mode, to hold batch statistics still; the gates learn anyway.
            in_step = self.step_gates is not None and torch.is_grad_enabled()
            units = self.gates() if self.training or in_step else self.units(task_label)
            return self.backbone.run_gated(x, task_label, units, self.tuning)
        if (
            task_label in self._awaited
            and task_label not in self.known_train_tasks_labels
            and not self.training
        ):
            return self.embedding.new_zeros(len(x), self._awaited_width)
        if self._constant is not None and task_label in self._constant:
            return self.backbone.run_finished(x, task_label, *self._constant[task_label])
        weights_and_units = self.backbone.weights_of(self.state_of(task_label))
        if self._constant is not None:
            self._constant = {task_label: weights_and_units}
        return self.backbone.run_finished(x, task_label, *weights_and_units)

    def masks(self, task: int) -> dict[str, Tensor]:
        """The task's binary gates, each named after the first layer that reads it."""
        return self.plan.by_gate(self.units(int(task)))

    def summary(self) -> Summary:
        """A printable table of each layer's gate, size and share in use, and the bytes that a task costs."""
        return summarize(self)

    @contextmanager
    def constant_weights(self) -> Iterator[None]:
        """Promise that no weight changes in this block, so that a task's are masked once, not per batch."""
        try:
            self._constant = {}
            yield
        finally:
            self._constant = None

    def await_tasks(self, tasks: Iterable[int], n_classes: int) -> None:
        """Let these tasks be evaluated before they are trained, with the same logit for every class."""
        self._awaited.update(tasks)
        self._awaited_width = max(self._awaited_width, n_classes)

    def adaptation(self, experience: Any) -> None:
        """Nothing: heads come from `begin_task`, so that evaluating never changes the model."""

    def _padded(self, logits: Tensor) -> Tensor:
        # What was evaluated must not change a training batch's width, and with it the rounding.
        width = max(self.max_class_label, 0 if self.training else self._awaited_width)
        missing = width - logits.shape[1]
        return pad(logits, (0, missing), value=self.backbone.heads.mask_value) if missing > 0 else logits
