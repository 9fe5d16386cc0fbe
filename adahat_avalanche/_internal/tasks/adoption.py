"""Take a trained network, as it is, to be a finished task."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from avalanche.models import MultiHeadClassifier
from torch import Tensor

from adahat_avalanche._internal.structure.network import SharedNetwork
from adahat_avalanche._internal.tasks.finished import FinishedTask
from adahat_avalanche._internal.tasks.method import Method, Tensors
from adahat_avalanche._internal.tasks.store import TaskStore
from adahat_avalanche._internal.tasks.working_copy import copied, origin_of


class Adopted(Method):
    """The task runs on the whole network, and has no state."""


def adopt(
    store: TaskStore, label: int, classes: Sequence[int] | None, empty_batch: Tensor | None, fingerprint: str
) -> None:
    """`classes` are the ids in the task's data, or None if its targets are something else."""
    version, network = store.version, store.network
    only_adopted = all(isinstance(task.method, Adopted) for task in version.finished.values())
    if not only_adopted or version.training or store.method_state.tensors():
        raise ValueError(
            "This model has begun to train, so its network is no longer the one that you gave it. Call "
            "`adopt` before `train`."
        )
    head, answers = _classifier(network, label)
    if not network.takes_class_ids or classes is None:
        classes = None
    elif unknown := sorted(set(classes) - set(answers.nonzero().flatten().tolist())):
        raise ValueError(
            f"The network's classifier has no output for this experience's classes {unknown}. Adopt it with "
            "data that it was trained on, and `train` on this experience."
        )
    origin, flags = origin_of(network, classes, {}), None if classes is None else answers
    task = FinishedTask(
        Adopted(), {}, copied(origin | head), len(answers), flags, {}, empty_batch, fingerprint
    )
    finished, store.pretrained_parts.names = {**version.finished, label: task}, [""]
    store.version = replace(
        version, usage=store.usage_of(finished.values()), finished=finished, origin=origin
    )


def _classifier(network: SharedNetwork, label: int) -> tuple[dict[str, Tensor], Tensor]:
    """The head that the network has for this task, and flags on the outputs that it does not mask."""
    head: Tensors = network.head()
    module = network.net.get_submodule(network.plan.head_name or "")
    active = getattr(module, "active_units", None) if network.head_grows else None
    if isinstance(module, MultiHeadClassifier):
        if str(label) not in module.classifiers:
            raise ValueError(
                f"The network has heads for tasks {list(module.classifiers)}, and none for task {label}. "
                "Adopt it with data that it was trained on, and `train` on this experience."
            )
        head = dict(zip(head, module.classifiers[str(label)].parameters(), strict=True))
        active = getattr(module, f"active_units_T{label}")
    every = torch.ones(max(map(len, head.values()), default=0), dtype=torch.bool, device=network.device)
    return dict(head), active.bool() if active is not None and network.masks_classes else every
