"""Add images to a task whose earlier ones are gone. Features drawn from its statistics stand in for those."""

from collections.abc import Callable
from itertools import batched

import torch
from torch import Tensor

from adahat_avalanche._internal.images.catalog import Task
from adahat_avalanche._internal.images.model import ImageModel
from adahat_avalanche._internal.images.reading import read_image
from adahat_avalanche._internal.structure.calls import Call
from adahat_avalanche._internal.task_inference.features import head_input
from adahat_avalanche._internal.task_inference.inference import recogniser
from adahat_avalanche._internal.task_inference.share import MOST_BYTES, Share
from adahat_avalanche._internal.task_inference.shared_statistics import SharedStatistics
from adahat_avalanche._internal.tasks.probe import open_inputs, refit_rows

_BATCH_SIZE = 32
_EXAMPLES, _MOST_EXAMPLES = 200, 16_384  # Of a class and of all, drawn or real, to which the head is fitted.
_MOST_REPEATS = 5  # Of a real one. A class of a few pictures needs drawn ones too, to have any spread.
_GROWN = 0.1  # A class whose row is fitted has more than this share of its pictures among the new ones.


def can_extend(model: ImageModel) -> bool:
    return isinstance(recogniser(model.gated.dispatcher), SharedStatistics)


@torch.no_grad()
def extend(model: ImageModel, task: Task, files: list[list[str]], advance: Callable[[], None]) -> list[str]:
    """Add the `files` of each class to the task's statistics, and fit the head's rows of those that grew.

    Returns those classes. All else stays, so among the others the task decides as it did.
    """
    store, network = model.gated.store, model.gated.store.network
    before = store.version.finished_task(task.label)
    frozen, adapted = _features(model, task, [path for paths in files for path in paths], advance)
    ids = torch.tensor([target for target, paths in enumerate(files) for _ in paths], device=model.device)
    earlier = Share(**before.profile)
    share = Share.fit(frozen, ids, earlier.widths, MOST_BYTES, earlier)

    count = max(2, min(_EXAMPLES, _MOST_EXAMPLES // len(files)))
    # The statistics are of the backbone as it came, and the head reads what the task has made of it.
    examples = _drifted(share.draw(count), frozen[:, : adapted.shape[1]], adapted)
    new_parts = ids.bincount(minlength=len(files))[share.classes] / share.counts
    for its_examples, target, part in zip(examples, share.classes, new_parts.tolist(), strict=True):
        real = adapted[ids == target].repeat(_MOST_REPEATS, 1)[: round(part * count)]
        its_examples[: len(real)] = real

    old = [before.own[name] for name in network.head_names]
    weight, bias = (torch.cat([t, t.new_zeros(len(files) - len(t), *t.shape[1:])]) for t in old)
    features = examples.flatten(0, 1) * open_inputs(network, before.claims(network).units)
    targets = share.classes.repeat_interleave(count)
    refit_rows(weight, bias, grown := share.classes[new_parts > _GROWN], features, targets)
    own = {**before.own, **dict(zip(network.head_names, (weight, bias), strict=True))}
    classes = torch.ones_like(bias, dtype=torch.bool)
    store.amend(task.label, own=own, width=len(files), classes=classes, profile=share.tensors())
    return [task.classes[target] for target in grown.tolist()]


def _features(
    model: ImageModel, task: Task, paths: list[str], advance: Callable[[], None]
) -> tuple[Tensor, Tensor]:
    """The frozen features, and what the task's head reads."""
    gated, frozen, adapted = model.gated, [], []
    with gated.constant_weights():
        for batch in batched(paths, _BATCH_SIZE, strict=False):
            images = (read_image(path, model.catalog.size, task.bits) for path in batch)
            call = Call((torch.stack([model.normalized(image) for image in images]).to(model.device),))
            frozen.append(SharedStatistics(gated.dispatcher).frozen_features(call))
            adapted.append(
                head_input(gated.store.network, gated.dispatcher.prepared(task.label), call).mean(1)
            )
            for _ in batch:
                advance()
    return torch.cat(frozen), torch.cat(adapted)


def _drifted(x: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """`x`, moved as a ridge regression says from some examples' features `before` and `after`."""
    centred, drift = before - before.mean(0), after - before
    gram = centred.T @ centred
    gram.diagonal().add_(gram.trace() / min(centred.shape) + 1e-6)
    slopes = torch.cholesky_solve(centred.T @ drift, torch.linalg.cholesky(gram))
    return x + drift.mean(0) + (x - before.mean(0)) @ slopes
