"""Choose a model's `Recogniser`, and store its tasks' profiles."""

import torch

from adahat_avalanche._internal.task_inference.densities import Densities
from adahat_avalanche._internal.task_inference.features import backbone_end
from adahat_avalanche._internal.task_inference.recogniser import Recogniser, Sample
from adahat_avalanche._internal.task_inference.shared_statistics import SharedStatistics
from adahat_avalanche._internal.tasks.dispatch import Dispatcher
from adahat_avalanche._internal.tasks.method import Tensors
from adahat_avalanche._internal.tasks.store import TaskStore


def recogniser(dispatcher: Dispatcher) -> Recogniser:
    """Of the kind that the stored profiles have. Without any, the network decides."""
    store = dispatcher.store
    if profile := next((task.profile for task in store.version.tasks.values() if task.profile), None):
        is_shared = "means" in profile
    else:
        is_shared = backbone_end(store.network, store.pretrained) is not None
    return (SharedStatistics if is_shared else Densities)(dispatcher)


def ready_recogniser(dispatcher: Dispatcher) -> Recogniser:
    """The `recogniser`, if it knows every task."""
    require_examples(dispatcher.store)
    found = recogniser(dispatcher)
    if unknown := [label for label in found.version.finished if label not in found.profiles]:
        raise ValueError(
            f"Tasks {unknown} have no statistics to be recognised by: they were interrupted, saved by "
            "version 0.1, or warned of. Give `profile_task` batches of their data, or give the task label."
        )
    if not found.profiles:
        raise ValueError("This model has learned no task yet, so there is none to infer. Train it first.")
    return found


@torch.no_grad()
def take_profile(dispatcher: Dispatcher, label: int, sample: Sample, compact: bool) -> None:
    store, network = dispatcher.store, dispatcher.store.network
    if network.plan.layout == "unknown":
        return
    device = network.device
    moved = (
        (call.map(lambda t: t.to(device)), ids if ids is None else ids.to(device)) for call, ids in sample
    )
    store_profile(store, label, recogniser(dispatcher).profile(label, moved, compact))


def store_profile(store: TaskStore, label: int, profile: Tensors) -> None:
    version = store.version
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in profile.items()}
    if version.training and version.training.label == label:
        version.training.profile = tensors
    else:
        store.amend(label, profile=tensors)


def require_examples(store: TaskStore) -> None:
    if store.network.plan.layout == "unknown":
        raise ValueError(
            f"Tasks cannot be inferred for {type(store.network.net).__name__}: a task is inferred for each "
            "example, and its inputs have no row or list entry for each row of its output. Give the data "
            "task labels, as `task_incremental_benchmark` does, or pass `infer_tasks=False` for one task."
        )
