"""Whether a folder has the images to learn a task anew, and if not, what it can add to the task."""

import math
from collections.abc import Mapping

from adahat_avalanche._internal.images.catalog import Task
from adahat_avalanche._internal.images.folders import Classes
from adahat_avalanche._internal.images.names import listed

_LEAST_SHARE = 0.9  # Room to weed out a few images. The loss from dropping more depends on the data.
_REMEDY = (
    "Nothing was changed. Add the earlier images, or learn this folder as a new task: give another --task, "
    "without --continue."
)


def require_every_class(task: Task, found: Classes) -> None:
    if missing := [name for name in task.classes if not found.get(name)]:
        raise ValueError(
            f"The folder has no readable image of the classes {missing}, and training without them would "
            f"make the task lose them. {_REMEDY}"
        )


def short_classes(task: Task, sizes: dict[str, int]) -> dict[str, int]:
    """Those with too few distinct pictures to train on, by `sizes`, each with the number that it needs."""
    # Format 1 has only the task's totals.
    earlier = task.class_sizes or dict.fromkeys(task.classes, task.trained_on // len(task.classes))
    needed = {name: math.ceil(_LEAST_SHARE * size) for name, size in earlier.items()}
    return {name: count for name, count in needed.items() if sizes[name] < count}


def kept_sizes(task: Task, pictures: dict[str, set[str]]) -> dict[str, int]:
    """How many of its earlier pictures each class still has, given the fingerprints now in the folder.

    One that has moved to another class still counts. A new picture does not make up for one that is gone.
    """
    known = set(task.fingerprints)
    gone = len(known.difference(*pictures.values()))
    return {
        name: min(len(its), max(len(its & known), task.class_sizes.get(name, 0) - gone))
        for name, its in pictures.items()
    }


def require_enough_images(task: Task, sizes: dict[str, int]) -> None:
    caveat = (
        " An older version learned this task, so its classes are taken to have been equally large. If they "
        "were not, forget the task and learn it anew."
    )
    if short := [f"{name} has {sizes[name]} and needs {n}" for name, n in short_classes(task, sizes).items()]:
        raise ValueError(
            f"Some classes have fewer images to train on than before, and could get worse: {listed(short)}, "
            f"not counting copies and those that --validation holds out. {_REMEDY}"
            + ("" if task.class_sizes else caveat)
        )


def additions(task: Task, training: Classes, fingerprints: Mapping[str, str]) -> Classes:
    """One file for each picture that the task's statistics lack."""
    known, added = set(task.fingerprints), {}
    for name, paths in training.items():
        pictures = {fingerprints[path]: path for path in paths}
        if len(known & pictures.keys()) > task.class_sizes.get(name, 0):
            raise ValueError(
                f"{name} has pictures that the task learned as another class, and that class's statistics "
                "cannot give them up. Nothing was changed. To rename, split or merge classes, forget the "
                "task and learn it anew."
            )
        added[name] = [path for picture, path in pictures.items() if picture not in known]
    if not any(added.values()):
        raise ValueError(f"The folder has no new picture to train on, and lacks earlier ones. {_REMEDY}")
    return added
