"""Set the working copy up for a task that begins, goes on or returns."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from adahat_avalanche._internal.randomness import preserved_randomness
from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.pretrained import pretrained_norms
from adahat_avalanche._internal.tasks.method import Method, require_tensors
from adahat_avalanche._internal.tasks.sample import BatchSample
from adahat_avalanche._internal.tasks.store import TaskStore
from adahat_avalanche._internal.tasks.training import TaskInTraining
from adahat_avalanche._internal.tasks.version import Version
from adahat_avalanche._internal.tasks.working_copy import (
    as_parameters,
    copied,
    head_for,
    load_own,
    origin_of,
)


@torch.no_grad()
def begin(
    store: TaskStore,
    label: int,
    method: Method,
    classes: Sequence[int] | None,
    example: Call,
    trainable: Iterable[str],
) -> TaskInTraining:
    """Start to train a new task, one that was left unfinished, or a finished one that returns."""
    store.open()
    store.revert_claimed_weights()
    network, version = store.network, store.version
    classes = classes if network.takes_class_ids else None
    if version.training and version.training.label != label:
        raise RuntimeError(f"Task {version.training.label} is still in training. Finish it first.")
    origin = version.origin if version.labels else origin_of(network, classes, version.origin)
    earlier = version.training.as_finished() if version.training else version.finished.get(label)
    if earlier and type(earlier.method) is not type(method):
        method = earlier.method  # No other could read its state.
    task = new_task(store, label, method, version)
    alike = [done.state for done in version.finished.values() if type(done.method) is type(method)]
    task.previous = copied(alike[-1]) if alike else {}
    task.trainable, task.sample = frozenset(trainable), BatchSample(example.copy())
    if version.training and version.training.sample.batches:
        task.sample, task.trained_norms = version.training.sample, version.training.trained_norms
    if earlier is None:
        load_own(network, origin if store.pretrained else {})
        _hold_new_state(store, task)
    elif not version.training:
        load_own(network, earlier.own)
        store.method_state.hold(method.resume(as_parameters(copied(earlier.state), earlier.learned)))
        method.after_resume(task)
    start = earlier.own if earlier else origin if classes is None else {}
    so_far = {name: start[name] for name in network.head_names if name in start}
    head, flags = head_for(network, classes, so_far, earlier.classes if earlier else None)
    task.set_classes(flags)
    task.width = max(map(len, head.values()), default=0)
    if earlier:
        task.profile, task.fingerprint = earlier.profile, earlier.fingerprint
    load_own(network, copied(head))
    for parameter in task.parameters:
        parameter.requires_grad_().grad = None
    store.version = replace(version, training=task, origin=origin)
    return task


@torch.no_grad()
def declare_parameters(store: TaskStore, method: Method) -> None:
    """Register a method's state before the first task, for plugins that list the parameters only once."""
    if not store.method_state.tensors() and not store.version.training:
        with preserved_randomness():
            _hold_new_state(store, new_task(store, -1, method, store.version))


def new_task(store: TaskStore, label: int, method: Method, version: Version) -> TaskInTraining:
    others, usage = len(version.finished), version.usage
    if label in version.finished:
        others, usage = others - 1, store.usage_of(t for n, t in version.finished.items() if n != label)
    norms = pretrained_norms(store.network.net, store.pretrained)
    pretrained = store.usage_of()
    return TaskInTraining(label, method, store.network, store.method_state, usage, pretrained, others, norms)


def _hold_new_state(store: TaskStore, task: TaskInTraining) -> None:
    method = task.method
    store.method_state.hold(require_tensors(method, "begin", method.begin(task)))
    adapted = method.weights(task.plan, task.shared, task.state, None)
    require_tensors(method, "weights", adapted, among=task.shared)
    if not isinstance(method.claims(task.plan, task.state), Claims):
        raise TypeError(f"{type(method).__name__}.claims must return `Claims`.")
