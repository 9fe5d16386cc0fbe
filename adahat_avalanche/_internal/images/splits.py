"""Recognise a folder that holds a data set's splits, such as `train` and `test`, in place of classes."""

import re
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

from adahat_avalanche._internal.images.folders import (
    Classes,
    Warn,
    entries_of,
    files_in,
    find_classes,
    is_image,
)
from adahat_avalanche._internal.images.names import canonical, listed

_TRAINING = ("train", "training", "trainval")
_VALIDATION = ("validation", "validate", "valid", "val", "dev", "evaluation", "eval", "holdout")
_HELD_OUT = (*_VALIDATION, "testing", "test")  # Of these, the first that has classes validates.
_UNLABELLED = ("prediction", "predict", "pred", "unlabelled", "unlabeled")
_SPLITS = _TRAINING + _HELD_OUT + _UNLABELLED
_FILLER = re.compile(r"(data|set|split|image|img|photo|folder|dir|s)*")  # It tells no two folders apart.


class _Name(NamedTuple):
    split: str
    """The split that a folder's name mentions, or nothing."""
    rest: str


def find_images(folder: Path, warn: Warn) -> tuple[Classes, Classes | None]:
    """The classes to train on, and those of the validation split, if the folder has one with labels."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder. Name one that has a subfolder of images for each class.")
    if not (splits := _splits(folder)):
        _warn_of_possible_splits(folder, warn)
        return find_classes(folder, warn), None

    training = _training_split(folder, splits)
    classes = find_classes(_unwrapped(training), warn)
    labelled = [sub for sub in splits if _parsed(sub).split in _HELD_OUT and _is_labelled(sub, classes)]
    validation = min(labelled, key=lambda sub: _SPLITS.index(_parsed(sub).split), default=None)
    others = [entry for entry in entries_of(folder) if entry not in (training, validation)]
    if unused := [entry.name for entry in others if entry.is_dir() or is_image(entry.name)]:
        scored = validation.name if validation else "a share of it, as no other split has its classes"
        warn(f"Training on {training.name} and validating on {scored}. Left out: {listed(unused)}.")
    if validation is None:
        return classes, None
    held_out = find_classes(_unwrapped(validation), warn)
    if unknown := [name for name, paths in held_out.items() if paths and name not in classes]:
        raise ValueError(
            f"{validation} has classes that {training} lacks: {listed(unknown)}. Give the subfolders the "
            f"same names in both, or name {training} alone."
        )
    return classes, held_out


def _splits(folder: Path) -> list[Path]:
    """The subfolders that are splits. A class may well be called `train`, or `test_tube`."""
    subfolders = _subfolders(folder)
    families: dict[str, list[Path]] = defaultdict(list)  # Of names that differ only in the split.
    for sub in subfolders:
        if (name := _parsed(sub)).split:
            families[name.rest].append(sub)
    for _, family in sorted(families.items()):
        kinds = {_parsed(sub).split for sub in family}
        if kinds & {*_TRAINING} and kinds - {*_TRAINING}:
            return family
        others = [sub for sub in subfolders if sub not in family]
        if (len(kinds) > 1 or any(map(_subfolders, family))) and not any(map(_has_images, others)):
            return family
    return []


def _warn_of_possible_splits(folder: Path, warn: Warn) -> None:
    classes = _subfolders(folder)
    if doubtful := [sub.name for sub in classes if _parsed(sub).split and len(_subfolders(sub)) > 1]:
        warn(f"Taken for a class: {listed(doubtful)}. If it is a split, name the one to train on instead.")
    if divided := [sub.name for sub in classes if len(_splits(sub)) > 1]:
        warn(
            f"The splits within the classes {listed(divided)} are pooled, and all are trained on. To keep "
            "them apart, put the classes within the splits."
        )


def _training_split(folder: Path, splits: list[Path]) -> Path:
    training = [sub for sub in splits if _parsed(sub).split in _TRAINING]
    if len(training) != 1:
        raise ValueError(
            f"{folder} holds a data set's splits ({listed([sub.name for sub in splits])}), of which "
            f"{len(training) or 'none'} are for training. Name the subfolder to train on."
        )
    if not _subfolders(_unwrapped(training[0])):
        raise ValueError(
            f"{folder} holds a data set's splits, but {training[0].name} has no subfolders. Put each class's "
            f"images in a subfolder of it, or if {training[0].name} is a class, give it another name."
        )
    return training[0]


def _parsed(folder: Path) -> _Name:
    """`seg_TrainSet2` has the split "train", and the rest "seg"."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name)
    words = [word for word in re.findall(r"[^\W\d_]+", spaced.lower()) if not _FILLER.fullmatch(word)]
    for word, split in product(words, _SPLITS):
        if word.startswith(split) and _FILLER.fullmatch(word.removeprefix(split)):
            return _Name(split, " ".join(other for other in words if other != word))
    return _Name("", " ".join(words))


def _is_labelled(split: Path, classes: Classes) -> bool:
    """Unlabelled images lie loose, or in one subfolder with a name such as `unknown`."""
    names = [canonical(sub.name) for sub in _subfolders(_unwrapped(split)) if _has_images(sub)]
    return len(names) > 1 or any(name in classes for name in names)


def _unwrapped(split: Path) -> Path:
    """Archives often unpack as `train/train` or `train/images`."""
    match _subfolders(split):
        case [only] if only.name == split.name or _FILLER.fullmatch(only.name.lower()):
            return only
    return split


def _subfolders(folder: Path) -> list[Path]:
    return list(filter(Path.is_dir, entries_of(folder)))


def _has_images(folder: Path) -> bool:
    return any(map(is_image, files_in(folder, warn=lambda message: None)))
