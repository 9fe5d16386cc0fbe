"""Find the images in a folder, and the classes that its subfolders stand for."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median_low

from adahat_avalanche._internal.images.names import canonical, listed
from adahat_avalanche._internal.images.reading import (
    SUFFIXES,
    ImageFacts,
    UnreadableImageError,
    examine,
    shorter_side,
)

Classes = dict[str, list[str]]
"""The image files of each class."""
Warn = Callable[[str], None]

_CLUTTER = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r"}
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


def entries_of(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_clutter(entry.name))


def find_classes(folder: Path, warn: Warn) -> Classes:
    """Each subfolder is a class, with every image below it."""
    entries = entries_of(folder)
    subfolders = [entry for entry in entries if entry.is_dir()]
    if not subfolders:
        raise ValueError(f"{folder} has no subfolders. Put each class's images in a subfolder of its name.")
    classes: Classes = defaultdict(list)
    others: list[str] = []
    for subfolder in subfolders:
        images = classes[canonical(subfolder.name)]
        for path in files_in(subfolder, warn, (os.path.realpath(folder),)):
            (images if is_image(path) else others).append(path)
    loose = [str(entry) for entry in entries if not entry.is_dir() and is_image(entry.name)]
    for paths, reason in ((loose, "in no class's subfolder"), (others, "without an image's extension")):
        if paths:
            warn(f"Left out, {reason}: {listed(paths, most=1)}.")
    return dict(sorted(classes.items()))


def examine_all(paths: list[str], warn: Warn, advance: Callable[[], None]) -> dict[str, ImageFacts]:
    """By path, without the files that do not decode, so that none can stop the training."""
    facts = {}
    for path in paths:
        advance()
        try:
            facts[path] = examine(path)
        except UnreadableImageError as error:
            warn(f"{error} It is left out.")
    return facts


def typical_side(classes: Classes) -> int:
    return median_low(shorter_side(path) for paths in classes.values() for path in paths[:_MEASURED])
