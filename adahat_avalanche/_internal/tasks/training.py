"""The task in training, and its one forward path."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.kernels.centre_tap import use_centre_taps
from adahat_avalanche._internal.kernels.compiling import CompiledCalls, compiled_calls, use_compiled
from adahat_avalanche._internal.kernels.input_gates import gate_inputs
from adahat_avalanche._internal.kernels.narrowing import Narrowing, narrow, plan_narrowing
from adahat_avalanche._internal.randomness import preserved_randomness
from adahat_avalanche._internal.structure.calls import Call, tensors_in
from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.live_rows import live_rows, reachable_rows
from adahat_avalanche._internal.structure.network import SharedNetwork
from adahat_avalanche._internal.structure.plan import Layer, Plan
from adahat_avalanche._internal.structure.replica import Replica
from adahat_avalanche._internal.tasks.finished import FinishedTask, absent_classes
from adahat_avalanche._internal.tasks.method import Method, Progress, Tensors, unit_factors
from adahat_avalanche._internal.tasks.sample import BatchSample


class MethodState(nn.Module):
    """Registers the state of the task that trained last, where optimizers and plugins look for parameters."""

    def tensors(self) -> dict[str, Tensor]:
        both: dict[str, Any] = {**self._parameters, **self._buffers}
        return {key.replace("/", "."): tensor for key, tensor in both.items()}

    def hold(self, tensors: Tensors) -> None:
        keyed = {name.replace(".", "/"): tensor for name, tensor in tensors.items()}
        parameters = {key: tensor for key, tensor in keyed.items() if isinstance(tensor, nn.Parameter)}
        buffers = {key: tensor for key, tensor in keyed.items() if key not in parameters}
        vars(self).update(_parameters=parameters, _buffers=buffers)


@dataclass
class TaskInTraining:
    """What a `Method` sees of the task that is being trained. It works on the network's own tensors.

    Attributes:
        label: The task's label.
        plan: The network's layers and gates.
        shared: The shared weights and biases, by name.
        state: What `Method.begin` returned, as trained so far.
        usage: The other tasks' claims as counts. Pretrained layers count as one task.
        pretrained: The claims of the pretrained layers.
        others: The number of other tasks.
        previous: What the latest finished task of the same method stored, or an empty dictionary.
        trainable: The names of the shared weights that the optimizer holds.
    """

    label: int
    method: Method
    network: SharedNetwork
    method_state: MethodState
    usage: Claims
    pretrained: Claims
    others: int
    frozen_norms: list[str]  # Layers that keep their running statistics.
    previous: Tensors = field(default_factory=dict)
    trainable: frozenset[str] = frozenset()
    width: int = 0
    classes: Tensor | None = None
    absent: Tensor | None = None  # Flags on the other classes, if its head has any.
    trained_norms: list[str] = field(default_factory=list)  # Those that the latest step updated.
    sample: BatchSample = field(default_factory=BatchSample)
    profile: Tensors = field(default_factory=dict)
    fingerprint: str | None = None
    refreshed_at: int | None = None  # The step at which its statistics were last taken.
    narrowing: dict[str, Narrowing] | None = None
    constant: frozenset[str] = frozenset()  # The shared tensors of which no number may change.
    committed: bool = False

    @property
    def plan(self) -> Plan:
        return self.network.plan

    @property
    def state(self) -> dict[str, Tensor]:
        return self.method_state.tensors()

    @cached_property
    def shared(self) -> dict[str, Tensor]:
        tensors = self.network.shared()
        return {name: tensors[name] for name in self.plan.shared}

    @property
    def parameters(self) -> list[Tensor]:
        """Those that the user's optimizer cannot know of: the head's, and the method's."""
        head = {} if self.network.head_is_fixed else self.network.head()
        return [*head.values(), *self.method_state.parameters()]

    def set_classes(self, classes: Tensor | None) -> None:
        self.classes, self.absent = classes, absent_classes(classes)

    def replica(self, progress: Progress, gates: Tensor | None) -> Replica:
        """The network as a training step runs it."""
        plan, state = self.plan, self.state
        factors = unit_factors(self.method, plan, state, gates)
        constants = {name: self.shared[name].detach() for name in self.constant}
        tensors = {**constants, **self.method.weights(plan, self.shared | constants, state, progress)}
        tensors |= self.network.head(self.width)
        on_inputs, on_weights = self._gated_layers()
        if factors is not None:
            by_gate = plan.by_gate(factors)
            tensors |= self.network.gated(self.shared | tensors, by_gate, on_weights)
        replica = self.network.replica(tensors, self.absent)
        for name in self.frozen_norms:
            replica.modules[name].training = False
        if factors is not None:
            gate_inputs(replica, on_inputs, by_gate)
        narrow(replica, self.narrowing or {})
        use_centre_taps(replica.modules.values())
        use_compiled(replica, self._compiled)
        return replica

    def as_finished(self) -> FinishedTask:
        """The task as a finished one, but on the tensors that it goes on training."""
        own = self.network.per_task() | self.network.head(self.width)
        empty_batch, fingerprint = self.sample.empty_batch(), self.fingerprint
        return FinishedTask(
            self.method, self.state, own, self.width, self.classes, self.profile, empty_batch, fingerprint
        )

    def live_rows(self, units: Tensor) -> Tensor:
        """Flags of shape (sum(plan.row_counts),) on the rows that reach the output through these units."""
        if units.all() and self.pretrained.rows.all():  # No row could be freed, and the search needs memory.
            return units.new_ones(sum(self.plan.row_counts))
        with preserved_randomness():
            weights, batches = self.network.shared(), self.sample.few(self.network.device)
            return live_rows(self.plan, weights, batches, partial(self._outputs, self.as_finished(), units))

    def reachable_rows(self, units: Tensor) -> Tensor:
        """Flags on the rows that could come to reach the output through these units, as weights change."""
        # Running statistics would take a row that is left out to have no variance, and hand that on.
        if units.all() or not all(isinstance(own, nn.Parameter) for own in self.network.per_task().values()):
            return units.new_ones(sum(self.plan.row_counts))
        ungated = replace(self.as_finished(), method=Method())
        runs = (partial(self._outputs, ungated, opened) for opened in (units, units | True))
        with preserved_randomness():
            batches = self.sample.few(self.network.device)
            return reachable_rows(self.plan, self.network.shared(), batches, *runs)

    def plan_narrowing(self, frozen: Tensors) -> None:
        """Compute neither what the method cannot reach, nor gradients for the weights flagged `frozen`."""
        self.narrowing, self.constant = {}, frozenset(name for name, flags in frozen.items() if flags.all())
        # Each task's shapes would be compiled anew.
        if not self._compiled and (reachable := self.method.reachable(self)) is not None:
            # A gate that multiplies a weight gets its own gradient from that weight's.
            needed = {layer.weight for layer in self._gated_layers()[1]}
            learning = {n: ~frozen[n] | (n in needed) for n in (frozen.keys() - self.constant) | needed}
            replica = self.network.replica({}, None)
            self.narrowing = plan_narrowing(replica, reachable.masks(self.plan), learning)

    @cached_property
    def norms(self) -> list[str]:
        """The names of the layers that have running statistics."""
        return [name.rpartition(".")[0] for name in self.plan.per_task if name.endswith(".running_mean")]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    @cached_property
    def _compiled(self) -> CompiledCalls:
        return compiled_calls(self.network, self.width)

    def _gated_layers(self) -> tuple[list[Layer], list[Layer]]:
        """Those whose gate multiplies their input, and those whose gate multiplies their weight."""
        on_inputs: list[Layer] = []
        on_weights: list[Layer] = []
        for layer in self.plan.layers:
            # On a constant weight, the gate alone would need that weight's gradient.
            is_cheaper = layer.gate_input or (layer.is_plain and layer.weight in self.constant)
            if layer.gate is not None:
                (on_inputs if is_cheaper else on_weights).append(layer)
        return on_inputs, on_weights

    def _outputs(
        self, task: FinishedTask, units: Tensor, shared: Tensors, rows: Tensor, batches: Iterable[Call]
    ) -> Tensor:
        with torch.autocast(self.network.device.type, enabled=False):
            replica = task.prepare(self.network, shared, Claims(rows, units)).replica.allow_gradients()
            outputs = [batch.copy().run(replica.module, self.label) for batch in batches]
        return torch.cat([t.flatten() for t in tensors_in(outputs) if t.is_floating_point()])


@dataclass
class Step:
    """One batch of training. Its first forward pass leaves the gates here, for the penalty to share."""

    task: TaskInTraining
    progress: Progress
    _gates: list[Tensor | None] = field(default_factory=list)

    def run(self, call: Call) -> Any:
        task, is_first = self.task, not self._gates and call.part is None and torch.is_grad_enabled()
        gates = task.method.gates(task.plan, task.state, self.progress)
        kept = call.copy() if is_first and task.sample.wants_next else None  # The network may overwrite it.
        output = (replica := task.replica(self.progress, gates)).run(call, task.label)
        if is_first:  # Only now, so that a batch that fails leaves no trace.
            self._gates.append(gates)
            task.sample.count(kept)
            task.trained_norms = [name for name in task.norms if replica.modules[name].training]
        return output

    @cached_property
    def penalty(self) -> Tensor | None:
        task = self.task
        gates = self._gates[0] if self._gates else task.method.gates(task.plan, task.state, self.progress)
        return task.method.penalty(task, gates)
