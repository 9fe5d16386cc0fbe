"""`GatedModel`: one network that serves many tasks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, Self

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor, nn
from torch.nn.functional import pad

from adahat_avalanche.gating import forgetting, inference
from adahat_avalanche.gating.loading import LoadableStore
from adahat_avalanche.gating.single_call import SingleCall
from adahat_avalanche.gating.substitution import Forwards
from adahat_avalanche.gating.summary import Summary, summarize

_Prepared = tuple[dict[str, Tensor], Tensor, Forwards]  # A finished task's weights, gates and quick kernels.
_KEPT_WEIGHTS = 2**25  # How many `constant_weights` keeps masked, beyond the latest task's.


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
        self._constant: dict[int, _Prepared] | None = None
        if example_input is not None:
            self.place_gates(example_input)

    def forward(self, x: Tensor, task_labels: int | Tensor | Literal["infer"] | None = "infer") -> Any:
        """Logits for one task (an int), for a task per example (a tensor), or for all as a dict (None).

        With a tensor, every row is as wide as the widest head; classes that its task lacks get -1000.
        Without `task_labels`, each example's task is inferred.
        """
        if isinstance(task_labels, str) and task_labels == "infer":
            if self._awaited and not self.known_train_tasks_labels:
                return self.embedding.new_zeros(len(x), self._awaited_width)
            task_labels = self.infer_task(x)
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
            narrowed = self.narrowed if self.backbone.quick else {}
            return self.backbone.run_gated(x, task_label, units, self.tuning, narrowed)
        if (
            task_label in self._awaited
            and task_label not in self.known_train_tasks_labels
            and not self.training
        ):
            return self.embedding.new_zeros(len(x), self._awaited_width)
        return self.backbone.run_finished(x, task_label, *self._prepared(task_label))

    def infer_task(self, x: Tensor) -> Tensor:
        """A task label for each example, from that example alone and the statistics stored with each task."""
        return inference.infer_task(self, x)

    def profile_task(self, task: int, sample: Iterable[Sequence[Tensor]], brief: bool = False) -> None:
        """Store the statistics that `infer_task` knows a task by, from batches of its inputs and classes."""
        self.profiles[str(task)] = inference.fit_profile(self, task, sample, brief)

    def export(self, task: int, example_input: Tensor | None = None) -> nn.Module:
        """One finished task as a plain module that needs only PyTorch, without its closed units.

        `example_input` gives the shape and type of its inputs; by default those that the task trained on.
        """
        from adahat_avalanche.gating.export import export_task  # The compiler takes a second to import.

        state = self.state_of(int(task))
        if example_input is None:
            if state.no_input is None:
                raise ValueError(f"Task {task} was saved without its inputs' shape. Give an `example_input`.")
            example_input = state.no_input.new_zeros(1, *state.no_input.shape[1:])
        return export_task(self.backbone, int(task), *self.backbone.weights_of(state), example_input)

    def forget(self, task: int) -> None:
        """Remove a task's head and state, reset the weights that no other task uses, and free its units.

        Other tasks do not change. So the weights that they share with it still carry what it taught them.
        """
        forgetting.forget(self, int(task))
        self._awaited.discard(int(task))

    def masks(self, task: int) -> dict[str, Tensor]:
        """The task's binary gates, each named after the first layer that reads it."""
        return self.plan.by_gate(self.units(int(task)))

    def summary(self) -> Summary:
        """A printable table of each layer's gate, size and share in use, and the bytes that a task costs."""
        return summarize(self)

    @contextmanager
    def constant_weights(self) -> Iterator[None]:
        """Promise that no weight changes in this block, so that a finished task is prepared only once.

        Without gradients, its weights are then not masked for each batch, and its closed units cost nothing.
        """
        outer = self._constant
        try:
            self._constant = {} if outer is None or self.active_task is not None else outer
            yield
        finally:
            self._constant = outer

    def await_tasks(self, tasks: Iterable[int], n_classes: int) -> None:
        """Let these tasks be evaluated before they are trained, with the same logit for every class."""
        self._awaited.update(tasks)
        self._awaited_width = max(self._awaited_width, n_classes)

    def adaptation(self, experience: Any) -> None:
        """Nothing: heads come from `begin_task`, so that evaluating never changes the model."""

    def update_heads(self) -> None:
        super().update_heads()
        if self._constant:  # A task has begun, ended, gone or been loaded, despite the promise.
            self._constant.clear()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_constant": None}  # A copy would never leave the block.

    def to(self, *args: Any, **kwargs: Any) -> Self:
        # Avalanche moves the model at every experience. Finished tasks lie where the gates and heads do.
        if self.has_gates and not kwargs and len(args) == 1 and isinstance(args[0], torch.device):
            backbone = self.backbone
            tensors = self.embedding, backbone.heads.classes(0), *backbone.tensors.values()
            if all(tensor.to(args[0]) is tensor for tensor in tensors):
                return self
        return super().to(*args, **kwargs)

    def _prepared(self, task: int) -> _Prepared:
        kept, backbone = self._constant, self.backbone
        if kept is None or torch.is_grad_enabled():  # A graph can be walked back only once.
            large = {} if backbone.quick else backbone.large_layers  # A strategy's own kernels stay.
            call = SingleCall(large, finite=self.active_task is None)
            return *backbone.weights_of(self.state_of(task), make=call.make), call.forwards
        if task not in kept:
            if len(kept) * sum(layer.size for layer in self.plan.layers) > _KEPT_WEIGHTS:
                kept.popitem()
            state = self.state_of(task)
            kept[task] = *backbone.weights_of(state), backbone.narrowed(state.rows, state.units)
        return kept[task]

    def _padded(self, logits: Tensor) -> Tensor:
        # What was evaluated must not change a training batch's width, and with it the rounding.
        width = max(self.max_class_label, 0 if self.training else self._awaited_width)
        missing = width - logits.shape[1]
        return pad(logits, (0, missing), value=self.backbone.heads.mask_value) if missing > 0 else logits
