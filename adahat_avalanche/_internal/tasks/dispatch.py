"""From a call of the model and its task labels to the tasks' forward passes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from adahat_avalanche._internal.structure import layouts
from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.tasks.finished import PreparedTask
from adahat_avalanche._internal.tasks.store import TaskStore
from adahat_avalanche._internal.tasks.training import Step
from adahat_avalanche._internal.tasks.version import Version

_KEPT_WEIGHTS = 2**25  # How many `constant_weights` keeps prepared, beyond the latest task's.


class Dispatcher(threading.local):
    """Runs tasks. Each thread keeps its own prepared ones, so no thread changes another's answers."""

    def __init__(self, store: TaskStore) -> None:
        self.store = store
        self._prepared: dict[int | None, tuple[Version, PreparedTask]] | None = None

    def __reduce__(self) -> tuple[type, tuple[TaskStore]]:
        return Dispatcher, (self.store,)

    @contextmanager
    def constant_weights(self) -> Iterator[None]:
        outer = self._prepared
        try:
            self._prepared = {} if outer is None or self.store.version.transaction else outer
            yield
        finally:
            self._prepared = outer

    def prepared(self, label: int | None) -> PreparedTask:
        """The task in evaluation mode. Within `constant_weights` it is made once, and narrowed."""
        kept, version = self._prepared, self.store.version
        if torch.is_grad_enabled():  # Its graph can be walked back only once, so it is not kept.
            (task := self.store.prepare(label)).replica.allow_gradients()
            return task
        if kept is None:
            return self.store.prepare(label)
        if label not in kept or kept[label][0] is not version:
            if len(kept) * sum(layer.size for layer in self.store.network.plan.layers) > _KEPT_WEIGHTS:
                kept.popitem()
            kept[label] = version, self.store.prepare(label).narrowed()
        return kept[label][1]

    def run(self, call: Call, label: int, step: Step | None = None) -> Any:
        """One task's output. Only the task that is making a training `step` runs on the network's tensors."""
        if step is not None and step.task.label == label:
            return self._as_batch(call, step.run(call))
        return self._as_batch(call, call.run(self.prepared(label).module, label))

    def run_mixed(
        self, call: Call, labels: Tensor, step: Step | None, least_width: int, untrained: bool
    ) -> Any:
        """The outputs for a task label per example, with class logits padded to one width.

        Args:
            least_width: The least width of class logits.
            untrained: Whether a task that has not begun gets blank outputs, and not an error.
        """
        layout = self.store.network.plan.layout
        if layout != "unknown" and (size := layouts.count(call, layout)) != len(labels):
            raise ValueError(f"Give one task label, or one for each of {size} examples, not {labels.shape}.")
        tasks = labels.tolist()

        def run(examples: Call, label: int) -> Any:
            # Batch normalisation cannot train on the one example that a mixed batch may leave a task.
            may_train = tasks.count(label) > 1 or len(tasks) == 1
            return self._padded(examples, label, step if may_train else None, least_width, untrained)

        return (
            run(call, int(tasks[0])) if len(set(tasks)) == 1 else layouts.in_groups(call, labels, layout, run)
        )

    def _padded(self, call: Call, label: int, step: Step | None, least_width: int, untrained: bool) -> Any:
        network, version = self.store.network, self.store.version
        head, task = network.plan.head, version.task(label)
        resizable = self._gives_logits(call)
        width = max(least_width, version.widest_head, 0 if head is None or network.head_grows else head.width)
        if task is None and untrained:
            if resizable and network.plan.layout != "unknown":
                return network.new_zeros(
                    layouts.count(call, network.plan.layout), width or network.first_width
                )
            return call.run(self.prepared(None).module)
        output = self.run(call, label, step)
        if resizable and task is not None and task.classes is not None and output.shape[1] < width:
            return pad(output, (0, width - output.shape[1]), value=network.mask_value)
        return output

    def _as_batch(self, call: Call, output: Any) -> Any:
        """A network that squeezes its features loses a batch of one."""
        return output[None] if self._gives_logits(call) and output.ndim == 1 else output

    def _gives_logits(self, call: Call) -> bool:
        head = self.store.network.plan.head
        return call.part is None and head is not None and head.output == "resizable"
