"""The two changes to a model folder: learn a task, and forget one."""

from dataclasses import dataclass
from pathlib import Path

import torch

from adahat_avalanche._internal.devices import usable_device
from adahat_avalanche._internal.images import backbones, extending, folders, store, task_images, training
from adahat_avalanche._internal.images.catalog import DEFAULT_BACKBONE, SMALL, Catalog, Task
from adahat_avalanche._internal.images.folders import Warn
from adahat_avalanche._internal.images.model import ImageModel
from adahat_avalanche._internal.images.names import canonical, listed
from adahat_avalanche._internal.images.task_images import Stage, TaskImages
from adahat_avalanche._internal.model import GatedModel

_COARSE_SIZE = 96  # Up to this, a model that began on small images wastes most of a photo.


@dataclass(frozen=True)
class LearnOptions:
    """The options of `adahat learn`. The last three belong to the model, and are set by its first task."""

    images: Path
    task: str
    continued: bool
    validation: float | None
    steps: int | None
    seed: int
    device: str
    backbone: str | None
    size: int | None
    expected_tasks: int | None


def learn(folder: Path, options: LearnOptions, warn: Warn, stage: Stage) -> Catalog:
    usable_device(options.device)  # Before any image is read.
    torch.manual_seed(options.seed)
    if store.holds_model(folder):
        with store.changing(folder):
            model = ImageModel.open(folder)
            _require_same_settings(model.catalog, options)
            images = _images(options, model, warn, stage)
            side = folders.typical_side(images.training)
            if model.catalog.size <= min(side / 4, _COARSE_SIZE):
                warn(
                    f"These images of about {side} pixels are shrunk to this model's {model.catalog.size}. "
                    "If fine detail matters, start a new model folder with a larger --size."
                )
            _teach(model, options, images, warn, stage)
            store.write(folder, *model.contents())
        return model.catalog

    store.require_vacant(folder)
    backbone = options.backbone or DEFAULT_BACKBONE
    if backbone != SMALL:
        backbones.timm_config(backbone)  # A mistyped name should not wait for every image to be read.
        if options.expected_tasks is not None:
            raise ValueError(f"--expected-tasks is for --backbone {SMALL}. A pretrained one never fills up.")
    images = _images(options, None, warn, stage)
    side = folders.typical_side(images.training)
    model = _new_model(backbones.new_catalog(backbone, options.size, options.expected_tasks, side))
    _teach(model, options, images, warn, stage)
    store.create(folder, *model.contents())
    return model.catalog


def forget(folder: Path, name: str) -> Catalog:
    with store.changing(folder):
        model = ImageModel.open(folder)
        model.gated.forget(model.catalog.task(name).label)
        del model.tasks[canonical(name)]
        store.write(folder, *model.contents())
    return model.catalog


def _require_same_settings(catalog: Catalog, options: LearnOptions) -> None:
    for setting in ("backbone", "size", "expected_tasks"):
        if getattr(options, setting) not in (None, fixed := getattr(catalog, setting)):
            raise ValueError(
                f"--{setting.replace('_', '-')} was set by this model's first task, to {fixed or 'none'}. "
                "Leave it out, or start a new model folder."
            )


def _images(options: LearnOptions, model: ImageModel | None, warn: Warn, stage: Stage) -> TaskImages:
    tasks = model.tasks if model else {}
    earlier = tasks.get(canonical(options.task))
    if earlier and not options.continued:
        raise ValueError(f"There is a task {options.task!r}. Choose another name, or give --continue.")
    if options.continued and not earlier:
        raise ValueError(f"There is no task {options.task!r} to continue. The tasks are {list(tasks)}.")
    label = earlier.label if earlier else max((task.label for task in tasks.values()), default=-1) + 1
    can_extend = bool(model and earlier and earlier.fingerprints and extending.can_extend(model))
    images = task_images.gather(options.images, options.validation, label, earlier, warn, stage, can_extend)
    if images.are_additions and options.steps:
        warn("--steps is not used, as the head is fitted in one go.")
    return images


def _new_model(catalog: Catalog) -> ImageModel:
    net, example = backbones.build(catalog, download=True), torch.randn(8, 3, catalog.size, catalog.size)
    try:
        return ImageModel(GatedModel(net, example, pretrained=catalog.pretrained), catalog)
    except RuntimeError as error:
        raise ValueError(
            f"{catalog.backbone} does not run on {catalog.size} pixels ({error}). Choose another --size."
        ) from error


def _teach(model: ImageModel, options: LearnOptions, images: TaskImages, warn: Warn, stage: Stage) -> None:
    name, task = canonical(options.task), images.task
    files = list(images.training.values())
    torch.manual_seed(options.seed)
    if images.are_additions:
        model.gated.to(options.device)
        grown = extending.extend(model, task, files, stage("Reading", sum(map(len, files))))
        if few := [each for each, paths in images.training.items() if paths and each not in grown]:
            warn(
                f"{listed(few)} gained too few pictures for the head to learn from, so those count only "
                "without --task. To learn them fully, put the earlier images in the folder too."
            )
        if not grown and not task.held_out:  # It answers as it did, so its score stands.
            earlier = model.tasks[name]
            task.held_out, task.correct, task.unscored = earlier.held_out, earlier.correct, earlier.unscored
    else:
        _train(model, options, task, files, stage)

    model.tasks[name] = task
    advance = stage("Scoring", sum(map(len, images.held_out.values())))
    with model.gated.constant_weights():
        for class_name, paths in images.held_out.items():
            for prediction in model.predict(paths, name):
                task.correct += prediction.class_name == class_name
                advance()
    model.gated.cpu()  # What is stored names no device.


def _train(
    model: ImageModel, options: LearnOptions, task: Task, files: list[list[str]], stage: Stage
) -> None:
    steps = options.steps or training.default_steps(task.trained_on, len(files), model.catalog.pretrained)
    if options.continued and model.catalog.pretrained:
        # The folder has the earlier images too. This way new classes are in the probe, and none counts twice.
        model.gated.forget(task.label)
    torch.manual_seed(options.seed)
    model.gated.to(options.device)
    training.train(model, task, files, steps, stage("Training", steps))
