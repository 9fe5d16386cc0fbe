"""Choose the images to validate on, so that none of them is one that the task has trained on."""

import os
import zlib
from collections import Counter
from collections.abc import Collection, Mapping

from adahat_avalanche._internal.images.folders import Classes, Warn
from adahat_avalanche._internal.images.names import listed

_MOST_HELD_OUT = 200  # Of a class. More would only take images from training.

Fingerprints = Mapping[str, str]
"""By path. Copies of a picture have the same one."""


def hold_out(
    classes: Classes, share: float, fingerprints: Fingerprints, trained: Collection[str], warn: Warn
) -> tuple[Classes, Classes]:
    """The images to train on, and a share of each class's distinct pictures, rounded down, to validate on.

    They are chosen by name, so a task that trains on from the same folder is scored on the same ones.
    Pictures with a fingerprint among `trained` are not held out, nor are those that two classes claim.
    """
    distinct = {name: _distinct(sorted(paths, key=_rank), fingerprints) for name, paths in classes.items()}
    claims = Counter(picture for pictures in distinct.values() for picture in pictures)
    if disputed := [path for paths in classes.values() for path in paths if claims[fingerprints[path]] > 1]:
        warn(f"The same picture is in more than one class: {listed(disputed)}. Keep each in one.")
    training, validation = {}, {}
    for name, pictures in distinct.items():
        unseen = [picture for picture in pictures if picture not in trained and claims[picture] == 1]
        held = unseen[: min(int(share * len(pictures)), _MOST_HELD_OUT)]
        validation[name] = [pictures[picture] for picture in held]
        training[name] = [path for path in sorted(classes[name], key=_rank) if fingerprints[path] not in held]
    return training, validation


def unseen_in_training(
    split: Classes, training: Classes, fingerprints: Fingerprints, trained: Collection[str], warn: Warn
) -> Classes:
    """A validation split's distinct pictures, less those in `training` or with a fingerprint in `trained`."""
    seen = {*trained, *(fingerprints[path] for paths in training.values() for path in paths)}
    if copies := [path for paths in split.values() for path in paths if fingerprints[path] in seen]:
        warn(f"Not scored, as the task trains on the same pictures: {listed(copies)}.")
    return {
        name: [path for picture, path in _distinct(paths, fingerprints).items() if picture not in seen]
        for name, paths in split.items()
    }


def _distinct(paths: list[str], fingerprints: Fingerprints) -> dict[str, str]:
    """One path for each fingerprint, in order."""
    return {fingerprints[path]: path for path in paths}


def _rank(path: str) -> int:
    return zlib.crc32(os.fsencode(os.path.basename(path)))
