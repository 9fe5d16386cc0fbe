"""`GatedModel`: one network that serves many tasks."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self
from weakref import WeakSet

import torch
from avalanche.models import BaseModel
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import adahat_avalanche._internal.methods  # noqa: F401 (so that a state can name the built-in methods)
from adahat_avalanche._internal import model_state
from adahat_avalanche._internal.routed_module import NO_LABEL, RoutedModule
from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.structure.inspection import inspect
from adahat_avalanche._internal.structure.network import SharedNetwork, is_taken_over
from adahat_avalanche._internal.structure.plan import Plan
from adahat_avalanche._internal.structure.pretrained import PretrainedParts, submodule_names
from adahat_avalanche._internal.task_inference import inference
from adahat_avalanche._internal.tasks import forgetting
from adahat_avalanche._internal.tasks.dispatch import Dispatcher
from adahat_avalanche._internal.tasks.store import TaskStore
from adahat_avalanche._internal.tasks.summary import Summary, summarize
from adahat_avalanche._internal.tasks.training import MethodState, Step


class _Listeners(WeakSet[Any]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Listeners, ()  # A copy of the model has none.


class GatedModel(RoutedModule):
    """Any network, with what each of its tasks has learned. Any number of threads may call it.

    The strategies build one themselves. Build it yourself to choose the head, or to look at the gates
    before training. The network is used in place, so an optimizer built on it stays valid.

    Args:
        net: The network. Each task gets its own version of the last linear layer, the head.
        example_input: A batch of inputs: a tensor, a tuple of arguments or a dictionary of keyword arguments.
            Without it, the gates are placed when a strategy first sees data.
        head: The head's name in `net`; by default the last linear layer before its output.
        pretrained: True, False, or the names of the submodules that are pretrained. Their weights count as a
            finished task's, and each task starts with their gates open. By default they are found from the
            weights, when training first begins.
    """

    def __init__(
        self,
        net: nn.Module,
        example_input: Any = None,
        head: str | None = None,
        pretrained: bool | Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        if is_taken_over(net := unwrapped(net)):
            raise ValueError(
                "This network is already gated. Pass `strategy.model` to go on with its tasks, or build a "
                "new network to start afresh."
            )
        for module in list(net.modules()):
            module._modules.update({name: unwrapped(child) for name, child in module.named_children()})
        self.net, self.method_state = net, MethodState()
        self.pretrained_parts = PretrainedParts(
            None if pretrained is None else submodule_names(net, pretrained)
        )
        self.infers_tasks: bool | None = None  # Whether its strategies infer tasks, once one has decided.
        self.forget_listeners = _Listeners()  # Each one's `forget(task)` runs after the model's.
        self._chosen_head = head
        self._dispatcher: Dispatcher | None = None
        self.register_state_dict_post_hook(model_state.complete)
        self.register_load_state_dict_pre_hook(model_state.prepare_to_load)
        if example_input is not None:
            self.place_gates(example_input)

    def forward(self, *args: Any, task_labels: Any = NO_LABEL, **kwargs: Any) -> Any:
        """What the network returns for its own arguments, under a task.

        `task_labels`, which may also follow the inputs by position, is an int for one task, a tensor of shape
        (batch,) for a task per example, or None for a dictionary of all tasks' outputs. With a tensor, class
        logits are as wide as the widest head, and classes that a task lacks get -1000.

        Without it, each example's task is inferred, or within a strategy's loop, is the current batch's.
        On a pretrained network, an inferred task's logits include what the frozen features say.
        """
        has_more = len(args) > max(1, self.store.network.plan.positional_inputs)
        if task_labels is NO_LABEL and has_more and getattr(args[-1], "ndim", 0) < 2:
            args, task_labels = args[:-1], args[-1]
        return self._route(Call(args, kwargs), task_labels)

    def answer(
        self,
        call: Call,
        task_labels: Any,
        step: Step | None = None,
        least_width: int = 0,
        untrained: bool = False,
    ) -> Any:
        """Run with these labels, bypassing the router. The other arguments are `Dispatcher.run_mixed`'s."""
        if task_labels is NO_LABEL:
            # A plugin's copy of the model, such as a mean teacher, stands for the task that was in training.
            if (task := self.store.copied_in) is not None and task is self.store.version.training:
                task_labels = torch.full((call.size,), task.label)
            elif call.part is None:
                return inference.ready_recogniser(self.dispatcher).predict(call, least_width)[1]
            else:
                task_labels = self.infer_task(Call(call.args, call.kwargs))
        if task_labels is None:
            return {task: self.dispatcher.run(call, task, step) for task in self.known_train_tasks_labels}
        labels = torch.as_tensor(task_labels)
        if labels.is_floating_point() and (labels % 1).any():
            raise ValueError(f"Task labels are whole numbers, not {task_labels}.")
        if labels.ndim == 0:
            return self.dispatcher.run(call, int(labels), step)
        return self.dispatcher.run_mixed(call, labels, step, least_width, untrained)

    def forward_single_task(self, x: Any, task_label: int) -> Any:
        return self._route(Call((x,)), int(task_label))

    def for_task(self, task: int) -> Any:
        """Your own network with the task's weights and head, in evaluation mode.

        It is a copy, of your network's class: training does not change it, nor it the model.
        """
        with torch.no_grad():
            return self.store.prepare(int(task)).standalone()

    def infer_task(self, *args: Any, **kwargs: Any) -> Tensor:
        """A task label for each example, from that example alone and the statistics stored with each task."""
        call = args[0] if args and isinstance(args[0], Call) else Call(args, kwargs)
        return inference.ready_recogniser(self.dispatcher).infer(call)

    def profile_task(self, task: int, sample: Iterable[Sequence[Any]], compact: bool = False) -> None:
        """Store the statistics that `infer_task` knows a task by, from batches of its inputs and classes."""
        pairs = ((Call.of(x), y if y is None or y.ndim == 1 else y.argmax(1)) for x, y, *_ in sample)
        with self.constant_weights():
            inference.take_profile(self.dispatcher, int(task), pairs, compact)

    def export(self, task: int, example_input: Tensor | None = None) -> nn.Module:
        """One finished task as a plain module that needs only PyTorch, without its closed units.

        `example_input` gives the shape and type of its inputs; by default those that the task trained on.
        """
        from adahat_avalanche._internal.export import export_task  # The compiler takes a second to import.

        empty_batch = self.store.version.finished_task(int(task)).empty_batch
        if example_input is None and empty_batch is None:
            raise ValueError(
                f"Task {task} was stored without its input's shape. Give an `example_input`. If the network "
                f"takes more than one tensor, use `for_task({task})` instead."
            )
        if example_input is None and empty_batch is not None:
            example_input = empty_batch.new_zeros(1, *empty_batch.shape[1:])
        return export_task(self.store, int(task), example_input)

    def forget(self, task: int) -> None:
        """Remove a task's head and state, reset the weights that no other task uses, and free its units.

        Other tasks do not change. So the weights that they share with it still carry what it taught them.
        """
        forgetting.forget(self.store, int(task))
        for listener in list(self.forget_listeners):
            listener.forget(int(task))

    def masks(self, task: int) -> dict[str, Tensor]:
        """The units that the task reads, as flags for each gate. A gate is named after its first reader."""
        network, training = self.store.network, self.store.version.training
        in_training = training and training.label == task
        stored = (
            training.as_finished()
            if training and in_training
            else self.store.version.finished_task(int(task))
        )
        return network.plan.by_gate(stored.claims(network).units.clone())

    def summary(self) -> Summary:
        """A printable table of each layer's gate, size and share in use, and the bytes that a task costs."""
        return summarize(self.store)

    def constant_weights(self) -> AbstractContextManager[None]:
        """Promise that no weight changes in this block, so that this thread prepares each task only once.

        Without gradients, its weights are then not masked for each batch, and its closed units cost nothing.
        """
        return self.dispatcher.constant_weights() if self.has_gates else nullcontext()

    @property
    def tasks(self) -> list[int]:
        """The labels of the finished tasks, in the order in which they first came."""
        return list(self.store.version.finished) if self.has_gates else []

    @property
    def active_task(self) -> int | None:
        """The label of the task that has begun and is not finished."""
        training = self.store.version.training if self.has_gates else None
        return training.label if training else None

    @property
    def pretrained(self) -> list[str]:
        """The names of the parts whose weights are kept as they came, where "" is the whole network."""
        return self.store.pretrained if self.has_gates else self.pretrained_parts.names or []

    @property
    def has_gates(self) -> bool:
        return self._dispatcher is not None

    @property
    def dispatcher(self) -> Dispatcher:
        if self._dispatcher is None:
            raise RuntimeError("This model has seen no input yet. Train it, or give it an `example_input`.")
        return self._dispatcher

    @property
    def store(self) -> TaskStore:
        return self.dispatcher.store

    def place_gates(self, example_input: Any) -> None:
        """Discover the network's structure from a batch of inputs, or refuse the network."""
        self.follow_plan(inspect(self.net, Call.of(example_input), self._chosen_head))

    def follow_plan(self, plan: Plan) -> None:
        store = TaskStore(SharedNetwork(self.net, plan), self.method_state, self.pretrained_parts)
        self._dispatcher = Dispatcher(store)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the network's training steps. The arguments are those of `torch.compile`."""
        self.net.compile(*args, **kwargs)

    # What Avalanche asks of a multi-task model.

    @property
    def known_train_tasks_labels(self) -> set[int]:
        return set(self.store.version.labels) if self.has_gates else set()

    @property
    def max_class_label(self) -> int:
        return self.store.version.widest_head if self.has_gates else 0

    def adaptation(self, experience: Any) -> None:
        """Nothing: a head comes when its task begins, so that evaluating never changes the model."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Avalanche moves the model at every experience, nearly always to where it is.
        if not self.has_gates or fn(self.store.dtype_marker) is self.store.dtype_marker:
            return super()._apply(fn, recurse)
        with self.store.closed():
            super()._apply(fn, recurse)
            self.store.move(fn)
        return self


def unwrapped(model: Any) -> nn.Module:
    """The module within PyTorch's wrappers, which would hide it. Training does their work in its own way."""
    if isinstance(model, DistributedDataParallel):
        return unwrapped(model.module)
    if "_orig_mod" not in getattr(model, "_modules", ()):
        return model
    inner = unwrapped(model._orig_mod)
    net = inner.net if isinstance(inner, GatedModel) else inner
    net._compiled_call_impl = model.dynamo_ctx(net._call_impl)  # As `net.compile` would leave it.
    return inner


BaseModel.register(GatedModel)  # It has the network's `get_features`, if the network has that.
