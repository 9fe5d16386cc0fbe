"""The tasks of one network, and the transaction in which one of them trains.

Training works on the network's own tensors, the working copy, to which an optimizer or a plugin may do
anything. Finished tasks meanwhile read a snapshot. A commit takes from the working copy only the weights
that no other task claims, and a rollback takes none.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.structure.calls import map_tensors
from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.network import SharedNetwork
from adahat_avalanche._internal.structure.pretrained import PretrainedParts, pretrained_claims
from adahat_avalanche._internal.structure.trained_parts import trained_parts
from adahat_avalanche._internal.tasks.finished import TENSOR_FIELDS, FinishedTask, PreparedTask
from adahat_avalanche._internal.tasks.method import Method, Tensors, require_tensors
from adahat_avalanche._internal.tasks.snapshot import ReadSnapshot, edited_constants, edited_settings, revert
from adahat_avalanche._internal.tasks.training import MethodState, TaskInTraining
from adahat_avalanche._internal.tasks.version import Transaction, Version
from adahat_avalanche._internal.tasks.working_copy import Savepoint, copied, load_own


class TaskStore:
    """The current `Version` of a network's tasks, and the operations that replace it."""

    copied_in: TaskInTraining | None = None  # In a copy of a model, the task that it was training.

    def __init__(self, network: SharedNetwork, method_state: MethodState, parts: PretrainedParts) -> None:
        self.network, self.method_state, self.pretrained_parts = network, method_state, parts
        self.version = Version(pretrained_claims(network.plan, parts.names or []).to(network.device))
        self.dtype_marker = network.new_zeros(0)  # Of the type and device that the stored tasks have.

    @property
    def pretrained(self) -> list[str]:
        names = self.pretrained_parts.names
        return trained_parts(self.network.net, self.network.plan) if names is None else names

    def usage_of(self, tasks: Iterable[FinishedTask] = ()) -> Claims:
        """The sum of the pretrained layers' claims and these tasks'."""
        pretrained = pretrained_claims(self.network.plan, self.pretrained).to(self.network.device)
        return sum((task.claims(self.network) for task in tasks), pretrained)

    def prepare(self, label: int | None) -> PreparedTask:
        """A task, or with None the network before any task, ready to be evaluated. Safe on any thread."""
        while True:
            version, shared = self.version, self.network.shared()
            if version.training and version.training.label == label:
                return version.training.as_finished().prepare(self.network, shared)
            if version.transaction and not version.transaction.moves_claimed:
                shared = {
                    n: ReadSnapshot.apply(t, shared[n]) for n, t in version.transaction.snapshot.items()
                }
            if label is None:
                prepared = self._no_task(version).prepare(
                    self.network, {**shared, **version.pretrained_weights}
                )
            else:
                task = version.finished_task(label)
                if version.transaction:
                    task = replace(task, settings={**version.transaction.settings, **task.settings})
                prepared = task.prepare(self.network, shared)
            if version.transaction or self.version is version:  # Or training began while it was being read.
                return prepared

    def open(self) -> None:
        """Begin a transaction, unless one is open."""
        if self.version.transaction is None:
            if not self.version.labels:
                self.pretrained_parts.names = self.pretrained
                self.version = replace(self.version, usage=self.usage_of())
            self._publish(self.version, copied(self.network.shared()), self.method_state.tensors())

    def close(self) -> None:
        """End the transaction, and leave the network as the one copy of the weights."""
        if (transaction := self.version.transaction) is not None:
            self.revert_claimed_weights()
            revert(self.network, transaction, edited_constants(self.network, transaction))
            if not self._is_finite():
                self.roll_back()
            self.version = replace(self.version, finished=self.finished(), transaction=None)

    @contextmanager
    def closed(self) -> Iterator[None]:
        """For a change to the finished tasks themselves, which a plugin may ask for while `train` runs."""
        transaction = self.version.transaction
        self.close()
        try:
            yield
        finally:
            if transaction is not None:
                self.open()
            if transaction is not None and transaction.moves_claimed:
                self.unfreeze_claimed()

    def unfreeze_claimed(self) -> None:
        """Let the task in training move the weights that others claim."""
        version, transaction = self.version, self._transaction
        pretrained = (name for name, flags in self.usage_of().masks(self.network.plan).items() if flags.any())
        kept = version.pretrained_weights or {name: transaction.snapshot[name] for name in pretrained}
        self.version = replace(
            version, transaction=replace(transaction, moves_claimed=True), pretrained_weights=kept
        )

    def commit(self, take_statistics: Callable[[], None], agreed: Callable[[Any], Any]) -> None:
        """Store the task in training as a finished one. If it is unsound, roll back and raise.

        Args:
            agreed: From the task's tensors to those that every copy of this model is to store.
        """
        task = self.version.training
        assert task is not None
        self._require_sound(task)
        take_statistics()
        state = require_tensors(task.method, "finish", task.method.finish(task))
        learned = [name for name, tensor in task.state.items() if isinstance(tensor, nn.Parameter)]
        stored = replace(task.as_finished(), method=deepcopy(task.method), state=state, learned=learned)
        settings = {
            name: new for name, (_, new) in edited_settings(self.network, self.version.transaction).items()
        }
        stored = replace(stored.map(lambda tensor: tensor.detach().clone()), settings=settings)
        stored = replace(stored, **agreed({n: getattr(stored, n) for n in TENSOR_FIELDS}))
        usage, finished = task.usage + stored.claims(self.network), {**self.finished(), task.label: stored}
        version = replace(self.version, usage=usage, finished=finished, training=None)
        left = require_tensors(task.method, "carried_over", task.method.carried_over(task.state))
        self._publish(version, self.committed_weights(), left)
        task.committed = True
        self.method_state.hold(left)
        load_own(self.network, version.origin if self.pretrained else {})

    def amend(self, label: int, **changes: Any) -> None:
        """Replace fields of a finished task, other than those that decide its claims."""
        task = replace(self.version.finished_task(label), **changes)
        self.version = replace(self.version, finished={**self.version.finished, label: task})

    def drop_if_untrained(self, task: TaskInTraining) -> None:
        """Roll back a task that failed before its first step, so that it claims nothing."""
        if self.version.transaction and self.version.training is task and not task.sample.steps:
            self.roll_back()

    def finished(self) -> Mapping[int, FinishedTask]:
        """The finished tasks, each with the old values of the settings that this transaction has changed."""
        tasks = self.version.finished
        if not (edited := edited_settings(self.network, self.version.transaction)):
            return tasks
        old = {name: value for name, (value, _) in edited.items()}
        return {label: replace(task, settings={**old, **task.settings}) for label, task in tasks.items()}

    def roll_back(self) -> None:
        transaction = self._transaction
        revert(self.network, transaction, transaction.snapshot)
        transaction.savepoint.restore()
        self.version = replace(transaction.version, transaction=replace(transaction, moves_claimed=False))

    @torch.no_grad()
    def committed_weights(self) -> dict[str, Tensor]:
        """Copies of the shared tensors as a commit would leave them now."""
        snapshot, working = self._transaction.snapshot, self.network.shared()
        frozen = self.frozen().items()
        merged = {name: working[name].clone() for name, _ in frozen}
        for name, flags in frozen:
            torch.where(flags, snapshot[name], merged[name], out=merged[name])
        return copied({name: tensor for name, tensor in snapshot.items() if name not in merged}) | merged

    def frozen(self) -> dict[str, Tensor]:
        """Flags on the shared weights that must not change, in shapes that broadcast against them."""
        version, moves_claimed = self.version, self._transaction.moves_claimed
        flags = (version.training or version).usage.masks(self.network.plan)
        return {name: torch.zeros_like(mask) for name, mask in flags.items()} if moves_claimed else flags

    @torch.no_grad()
    def revert_claimed_weights(self) -> None:
        """Undo stray writes in the working copy, so that the task learns on the weights that it will get."""
        snapshot, working = self._transaction.snapshot, self.network.shared()
        for name, flags in ({} if self._transaction.moves_claimed else self.frozen()).items():
            torch.where(flags, snapshot[name], working[name], out=working[name])

    def move(self, function: Callable[[Tensor], Tensor]) -> None:
        """Follow the network to another device or type. No transaction may be open."""
        version, device = self.version, self.network.device
        finished = {label: task.map(function) for label, task in version.finished.items()}
        origin, pretrained = map_tensors(function, (version.origin, version.pretrained_weights))
        if (task := version.training) is not None:
            task.usage, task.pretrained, task.narrowing = task.usage.to(device), self.usage_of(), None
            task.profile = map_tensors(function, task.profile)
            task.set_classes(map_tensors(function, task.classes))
        self.version = Version(version.usage.to(device), finished, task, None, origin, pretrained)
        self.dtype_marker = function(self.dtype_marker)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.close()  # No strategy is training a copy.
        self.copied_in = self.version.training

    @property
    def _transaction(self) -> Transaction:
        assert self.version.transaction is not None
        return self.version.transaction

    def _require_sound(self, task: TaskInTraining) -> None:
        self.revert_claimed_weights()
        if not self._is_finite():
            self.roll_back()
            raise FloatingPointError(
                f"Task {task.label} ended with weights that are not finite. This training of the task is "
                "undone. Lower the learning rate, or clip the gradients."
            )
        if edited := edited_constants(self.network, self._transaction):
            self.roll_back()
            raise RuntimeError(
                f"Training task {task.label} changed {', '.join(edited)}, which all tasks share and which "
                "did not change on the example input. This training of the task is undone. Give GatedModel "
                "an `example_input` that changes them, or keep them constant."
            )

    def _no_task(self, version: Version) -> FinishedTask:
        spec = self.network.plan.head
        head = self.network.head(None if spec is None else spec.width)
        own = {**self.network.per_task(), **version.origin, **map_tensors(torch.zeros_like, head)}
        return FinishedTask(Method(), {}, own, 0, None)

    def _publish(self, version: Version, snapshot: Tensors, state: Tensors) -> None:
        version = replace(version, transaction=None)
        savepoint = Savepoint(self.network, self.method_state, state)
        self.version = replace(
            version, transaction=Transaction(version, snapshot, self.network.settings(), savepoint)
        )

    def _is_finite(self) -> bool:
        tensors = *self.network.net.parameters(), *self.method_state.parameters()
        return all(tensor.detach().sum(dtype=torch.float32).isfinite() for tensor in tensors)
