"""Find the images in a folder, and the classes that its subfolders stand for."""

import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median_low

from adahat_avalanche.images.names import canonical
from adahat_avalanche.images.reading import SUFFIXES, UnreadableImageError, read_image, shorter_side

Classes = dict[str, list[str]]
"""The image files of each class."""
Warn = Callable[[str], None]

_CLUTTER = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_MOST_HELD_OUT = 200  # Of a class. More would only take images from training.
_MEASURED = 25  # Of a class, to tell how large the images are.


def is_clutter(name: str) -> bool:
    """Whether a system put it there, and not the folder's owner."""
    return name.startswith(".") or name.lower() in _CLUTTER


def files_in(folder: str | Path, warn: Warn, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The files at any depth, in order. Links are followed, unless they lead back up."""
    if (here := os.path.realpath(folder)) in above:
        return
    try:
        names = sorted(name for name in os.listdir(folder) if not is_clutter(name))
    except OSError as error:
        warn(f"Cannot read {folder}: {error.strerror}.")
        return
    for name in names:
        if os.path.isdir(path := os.path.join(folder, name)):
            yield from files_in(path, warn, (*above, here))
        else:
            yield path


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def find_classes(folder: Path, warn: Warn) -> Classes:
    """Each subfolder is a class, with every image below it."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder. Name one that has a subfolder of images for each class.")
    entries = sorted(entry for entry in folder.iterdir() if not is_clutter(entry.name))
    subfolders = [entry for entry in entries if entry.is_dir()]
    if not subfolders:
        raise ValueError(f"{folder} has no subfolders. Put each class's images in a subfolder of its name.")
    if all(sub.name.lower() in _SPLITS and any(map(Path.is_dir, sub.iterdir())) for sub in subfolders):
        raise ValueError(
            f"{folder} holds a data set's splits ({', '.join(sub.name for sub in subfolders)}), not its "
            "classes. Name the subfolder to train on."
        )
    classes: Classes = defaultdict(list)
    others: list[str] = []
    for subfolder in subfolders:
        images = classes[canonical(subfolder.name)]
        for path in files_in(subfolder, warn, (os.path.realpath(folder),)):
            (images if is_image(path) else others).append(path)
    loose = [str(entry) for entry in entries if not entry.is_dir() and is_image(entry.name)]
    for paths, reason in ((loose, "in no class's subfolder"), (others, "without an image's extension")):
        if paths:
            more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            warn(f"Left out, {reason}: {paths[0]}{more}.")
    return _require_images(dict(sorted(classes.items())))


def readable(classes: Classes, warn: Warn, advance: Callable[[], None]) -> Classes:
    """Without the files that do not decode, so that none can stop the training."""

    def decodes(path: str) -> bool:
        advance()
        try:
            read_image(path, 1)
        except UnreadableImageError as error:
            warn(f"{error} It is left out.")
            return False
        return True

    return _require_images({name: list(filter(decodes, paths)) for name, paths in classes.items()})


def _require_images(classes: Classes) -> Classes:
    if empty := [name for name, paths in classes.items() if not paths]:
        raise ValueError(f"The classes {empty} have no readable image. Add some, or remove those subfolders.")
    return classes


def typical_side(classes: Classes) -> int:
    return median_low(shorter_side(path) for paths in classes.values() for path in paths[:_MEASURED])


def hold_out(classes: Classes, share: float) -> tuple[Classes, Classes]:
    """The images to train on, and a share of each class, rounded down, to validate on.

    They are chosen by name, so a task that trains on from the same folder is scored on the same ones.
    """
    training, validation = {}, {}
    for name, paths in classes.items():
        shuffled = sorted(paths, key=lambda path: zlib.crc32(os.fsencode(os.path.basename(path))))
        count = min(int(share * len(paths)), _MOST_HELD_OUT)
        validation[name], training[name] = shuffled[:count], shuffled[count:]
    return training, validation
