"""The two changes to a model folder: learn a task, and forget one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from adahat_avalanche.images import backbones, folders, store, training
from adahat_avalanche.images.catalog import DEFAULT_BACKBONE, SMALL, Catalog, Task
from adahat_avalanche.images.folders import Classes, Warn
from adahat_avalanche.images.model import ImageModel
from adahat_avalanche.images.names import canonical
from adahat_avalanche.model import GatedModel

Stage = Callable[[str, int], Callable[[], None]]
"""Takes a stage's name and length, and returns what to call after each of its steps."""

_COARSE_SIZE = 96  # Up to this, a model that began on small images wastes most of a photo.


@dataclass(frozen=True)
class LearnOptions:
    """The options of `adahat learn`. The last three belong to the model, and are set by its first task."""

    images: Path
    task: str
    continued: bool
    validation: float
    steps: int | None
    seed: int
    backbone: str | None
    size: int | None
    expected_tasks: int | None


def learn(folder: Path, options: LearnOptions, warn: Warn, stage: Stage) -> Catalog:
    torch.manual_seed(options.seed)
    if store.holds_model(folder):
        with store.changing(folder):
            model = ImageModel.open(folder)
            _require_same_settings(model.catalog, options)
            classes = _classes(options, model.tasks, warn, stage)
            side = folders.typical_side(classes)
            if model.catalog.size <= min(side / 4, _COARSE_SIZE):
                warn(
                    f"These images of about {side} pixels are shrunk to this model's {model.catalog.size}. "
                    "If fine detail matters, start a new model folder with a larger --size."
                )
            _teach(model, options, classes, stage)
            store.write(folder, *model.contents())
        return model.catalog

    store.require_vacant(folder)
    backbone = options.backbone or DEFAULT_BACKBONE
    if backbone != SMALL:
        backbones.timm_config(backbone)  # A mistyped name should not wait for every image to be read.
        if options.expected_tasks is not None:
            raise ValueError(f"--expected-tasks is for --backbone {SMALL}. A pretrained one never fills up.")
    classes = _classes(options, {}, warn, stage)
    side = folders.typical_side(classes)
    model = _new_model(backbones.new_catalog(backbone, options.size, options.expected_tasks, side))
    _teach(model, options, classes, stage)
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


def _classes(options: LearnOptions, tasks: dict[str, Task], warn: Warn, stage: Stage) -> Classes:
    """The readable images of each class. The classes that the task already has keep their places."""
    earlier = tasks.get(canonical(options.task))
    if earlier and not options.continued:
        raise ValueError(f"There is a task {options.task!r}. Choose another name, or give --continue.")
    if options.continued and not earlier:
        raise ValueError(f"There is no task {options.task!r} to continue. The tasks are {list(tasks)}.")
    found = folders.find_classes(options.images, warn)
    known = earlier.classes if earlier else []
    if missing := [name for name in known if name not in found]:
        raise ValueError(
            f"{options.images} lacks the classes {missing} of {options.task!r}, and training without them "
            "would make the task lose them. Add images of each, or learn this folder as a new task."
        )
    if len(found) < 2:
        raise ValueError(
            f"{options.images} has only the class {next(iter(found))!r}. Add a subfolder of images to tell "
            "it from."
        )
    if earlier and (kept := sum(len(found[name]) for name in known)) < earlier.trained_on / 2:
        warn(
            f"The earlier classes of {options.task!r} have {kept} images here, and had {earlier.trained_on}. "
            "They may get worse; more of their images would keep them better."
        )
    ordered = {name: found[name] for name in known} | found
    return folders.readable(ordered, warn, stage("Checking", _count(found)))


def _new_model(catalog: Catalog) -> ImageModel:
    net, example = backbones.build(catalog, download=True), torch.randn(8, 3, catalog.size, catalog.size)
    try:
        return ImageModel(GatedModel(net, example, pretrained=catalog.pretrained), catalog)
    except RuntimeError as error:
        raise ValueError(
            f"{catalog.backbone} does not run on {catalog.size} pixels ({error}). Choose another --size."
        ) from error


def _teach(model: ImageModel, options: LearnOptions, classes: Classes, stage: Stage) -> None:
    name = canonical(options.task)
    label = model.tasks[name].label if options.continued else max(model.gated.tasks, default=-1) + 1
    to_train, held_out = folders.hold_out(classes, options.validation)
    steps = options.steps or training.default_steps(_count(to_train), model.catalog.pretrained)
    torch.manual_seed(options.seed)
    training.train(model, label, list(to_train.values()), steps, stage("Training", steps))

    model.tasks[name] = task = Task(label, list(classes), _count(to_train), _count(held_out))
    advance = stage("Scoring", task.held_out)
    with model.gated.constant_weights():
        for class_name, paths in held_out.items():
            for prediction in model.predict(paths, name):
                task.correct += prediction.class_name == class_name
                advance()


def _count(classes: Classes) -> int:
    return sum(map(len, classes.values()))
