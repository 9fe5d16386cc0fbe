"""Add images to a task whose earlier ones are gone. Its statistics stand in for those."""

from collections.abc import Callable
from dataclasses import replace

import torch

from adahat_avalanche.images.catalog import Task
from adahat_avalanche.images.model import ImageModel
from adahat_avalanche.images.reading import read_image
from adahat_avalanche.structure.calls import Call
from adahat_avalanche.task_inference.inference import recogniser
from adahat_avalanche.task_inference.share import MOST_BYTES, Share
from adahat_avalanche.task_inference.shared_statistics import SharedStatistics
from adahat_avalanche.tasks.finished import FinishedTask
from adahat_avalanche.tasks.method import Method
from adahat_avalanche.tasks.probe import fit_probe
from adahat_avalanche.tasks.working_copy import copied

_BATCH_SIZE = 32
_DRAWN, _MOST_DRAWN = 500, 16_384  # Of a class, and of all.


def can_extend(model: ImageModel) -> bool:
    return isinstance(recogniser(model.gated.dispatcher), SharedStatistics)


@torch.no_grad()
def extend(model: ImageModel, task: Task, files: list[list[str]], advance: Callable[[], None]) -> None:
    """Add the `files` of each class to the task's statistics, and make the task a probe on those.

    The statistics are of the backbone as it came, so the task gives up what it had changed there.
    """
    store, statistics = model.gated.store, SharedStatistics(model.gated.dispatcher)
    before, paths, rows = store.version.finished_task(task.label), [p for its in files for p in its], []
    with model.gated.constant_weights():
        for start in range(0, len(paths), _BATCH_SIZE):
            images = (
                read_image(p, model.catalog.size, task.bits) for p in paths[start : start + _BATCH_SIZE]
            )
            x = torch.stack([model.normalized(image) for image in images]).to(model.device)
            rows.append(statistics.frozen_features(Call((x,))))
            for _ in x:
                advance()
    ids = torch.tensor([target for target, its in enumerate(files) for _ in its], device=model.device)
    earlier = Share(**before.profile)
    share = Share.fit(torch.cat(rows), ids, earlier.widths, MOST_BYTES, earlier)

    features, targets = share.draw(max(2, min(_DRAWN, _MOST_DRAWN // len(files))))
    weight, bias = fit_probe(features, share.classes[targets], len(files))
    shape = before.own[store.network.head_names[0]].shape[1:]
    head = dict(zip(store.network.head_names, (weight.view(-1, *shape), bias), strict=True))
    own, classes = copied({**store.version.origin, **head}), torch.ones_like(bias, dtype=torch.bool)
    probe = FinishedTask(Method(), {}, own, len(files), classes, share.tensors(), before.empty_batch)
    finished = {**store.version.finished, task.label: probe}
    store.version = replace(store.version, finished=finished, usage=store.usage_of(finished.values()))
