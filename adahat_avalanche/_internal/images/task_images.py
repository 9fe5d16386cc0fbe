"""From a folder to the images that a task trains and is scored on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from adahat_avalanche._internal.images import continuing, folders, holdout, splits
from adahat_avalanche._internal.images.bit_depth import common_depth
from adahat_avalanche._internal.images.catalog import DEFAULT_VALIDATION, Task
from adahat_avalanche._internal.images.folders import Classes, Warn
from adahat_avalanche._internal.images.names import listed
from adahat_avalanche._internal.images.reading import ImageFacts

Stage = Callable[[str, int], Callable[[], None]]
"""Takes a stage's name and length, and returns what to call after each of its steps."""

_NEARLY_BLACK = 16  # Of 255. It is white, if 12 bits are read as 16.


@dataclass(frozen=True)
class TaskImages:
    training: Classes
    held_out: Classes
    task: Task
    """Its entry in the catalog, but for the score."""
    are_additions: bool = False
    """Whether the folder lacks earlier images, so that `training` has only those that are new to the task."""


def gather(
    folder: Path,
    share: float | None,
    label: int,
    earlier: Task | None,
    warn: Warn,
    stage: Stage,
    can_extend: bool = False,
) -> TaskImages:
    """Check a folder's images and divide them.

    Args:
        share: Of each class, to hold out if the folder has no validation split. None is the default.
        earlier: The task so far, if it is continued. Its classes keep their places.
        can_extend: Whether the model has statistics that can stand in for that task's earlier images.
    """
    found, split = splits.find_images(folder, warn)
    _require_classes(folder, found, earlier, can_extend)  # Before the images are read, and again after.
    paths = _paths(found) + _paths(split or {})
    facts = folders.examine_all(paths, warn, stage("Checking", len(paths)))
    fingerprints = {path: its.fingerprint for path, its in facts.items()}
    before = earlier or Task(label, classes=[], trained_on=0, held_out=0)
    names, trained = list(dict.fromkeys([*before.classes, *found])), set(before.fingerprints)

    def readable(classes: Classes) -> Classes:
        return {name: [path for path in classes.get(name, []) if path in facts] for name in names}

    training = found = readable(found)
    _require_classes(folder, found, earlier, can_extend)
    if split is None:
        share = DEFAULT_VALIDATION if share is None else share
        training, held_out = holdout.hold_out(found, share, fingerprints, trained, warn)
    else:
        if share is not None:
            warn(f"--validation is not used, as {folder} has a split to validate on.")
        held_out = holdout.unseen_in_training(readable(split), training, fingerprints, trained, warn)

    pictures = {name: {fingerprints[path] for path in training[name]} for name in names}
    sizes, trained_on = {name: len(its) for name, its in pictures.items()}, len(_paths(training))
    kept = continuing.kept_sizes(before, pictures) if can_extend else sizes
    short = continuing.short_classes(earlier, kept) if earlier else {}
    if earlier and short and can_extend:
        training = continuing.additions(earlier, training, fingerprints)
        sizes = {name: earlier.class_sizes.get(name, 0) + len(training[name]) for name in names}
        trained_on = earlier.trained_on + len(_paths(training))
        warn(
            f"The folder lacks earlier images of {listed(list(short))}, so stored statistics stand in for "
            "them, and only the head can learn. The task would learn more with all the images."
        )
    elif earlier:
        continuing.require_enough_images(earlier, sizes)
        if not trained and any(held_out[name] for name in earlier.classes):
            warn("An older version learned this task. Images that it trained on may be among those scored.")
        if can_extend:  # It is learned anew, so its statistics will know only these pictures.
            trained = set()
    depth = common_depth(its.bits for its in facts.values())
    bits = (before.bits or depth) if short else (depth or before.bits)  # Stored statistics fix the depth.
    _warn_of_black(facts, bits, warn)
    task = Task(
        label,
        names,
        trained_on=trained_on,
        held_out=len(_paths(held_out)),
        unscored=[name for name in names if not held_out[name]],
        class_sizes={name: max(size, before.class_sizes.get(name, 0)) for name, size in sizes.items()},
        fingerprints=sorted(trained.union(fingerprints[path] for path in _paths(training))),
        bits=bits,
    )
    return TaskImages(training, held_out, task, are_additions=bool(short))


def _require_classes(folder: Path, found: Classes, earlier: Task | None, can_extend: bool) -> None:
    known = earlier.classes if earlier else []
    if earlier and not can_extend:
        continuing.require_every_class(earlier, found)
    if empty := [name for name, paths in found.items() if not paths and name not in known]:
        raise ValueError(f"The classes {empty} have no readable image. Add some, or remove those subfolders.")
    if len(found) < 2 and not known:
        raise ValueError(
            f"{folder} has only the class {next(iter(found))!r}. Add a subfolder of images to tell it from."
        )


def _warn_of_black(facts: dict[str, ImageFacts], bits: int | None, warn: Warn) -> None:
    """That is how a file looks whose depth was mistaken."""

    def brightest(its: ImageFacts) -> int:
        return its.brightest >> max(bits - its.bits, 0) if bits and its.bits else its.brightest

    if black := [path for path, its in facts.items() if brightest(its) <= _NEARLY_BLACK]:
        warn(f"Read as nearly black: {listed(black)}. If they should not be, save them with 8 bits.")


def _paths(classes: Classes) -> list[str]:
    return [path for paths in classes.values() for path in paths]
