"""A model folder on disk. All of it is one file, so it changes at once and readers need no lock."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from adahat_avalanche._internal.files import atomic_write
from adahat_avalanche._internal.images.catalog import FILE_NAME, Catalog, NewerFormatError

_CATALOG, _WEIGHTS, _LOCK = "catalog.json", "weights.pt", ".lock"
_PARTIAL = f".{FILE_NAME}.*.partial"
_HARMLESS = (_LOCK, _PARTIAL, ".DS_Store", "._*", "Thumbs.db", "desktop.ini")


def holds_model(folder: Path) -> bool:
    return (folder / FILE_NAME).is_file()


def read(folder: Path) -> tuple[Catalog, bytes]:
    """The catalog and the weights, each checked against its checksum."""
    _require_model(folder)
    with (folder / FILE_NAME).open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            return Catalog.from_json(archive.read(_CATALOG)), archive.read(_WEIGHTS)
        except NewerFormatError:
            raise ValueError(
                f"{folder} was written by a newer adahat-avalanche. Upgrade to use it."
            ) from None
        except Exception as error:  # A changed byte can fail anywhere in zipfile or json.
            raise damaged(folder) from error


def damaged(folder: Path) -> ValueError:
    return ValueError(f"{folder / FILE_NAME} is damaged, or is no model. Restore it from a copy.")


def write(folder: Path, catalog: Catalog, weights: bytes) -> None:
    """Replace the model. The caller is `changing` the folder."""
    with atomic_write(folder / FILE_NAME) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_CATALOG, catalog.to_json())
        archive.writestr(_WEIGHTS, weights)


@contextmanager
def changing(folder: Path) -> Iterator[None]:
    """Be the only process that changes this model."""
    _require_model(folder)
    with _locked(folder):
        yield


def require_vacant(folder: Path) -> None:
    """Refuse a place in which a new model cannot or should not be made."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"{nearest} is not a folder that can be written to. Choose another for the model.")
    if holds_model(folder):
        raise ValueError(f"Another process has just made a model in {folder}. Run this again to add to it.")
    if nearest == folder and not all(any(map(entry.match, _HARMLESS)) for entry in folder.iterdir()):
        raise ValueError(f"{folder} holds other files and no model. Name a new or empty folder for it.")


def create(folder: Path, catalog: Catalog, weights: bytes) -> None:
    """Write a first model. Nothing is on disk before this, so a failed first task leaves no trace."""
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        require_vacant(folder)
        try:
            write(folder, catalog, weights)
        finally:
            if not existed and not holds_model(folder):
                with suppress(OSError):
                    (folder / _LOCK).unlink()
                    folder.rmdir()


def _require_model(folder: Path) -> None:
    if not holds_model(folder):
        raise ValueError(f"There is no model in {folder}. Name a folder that adahat learn has made.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another process is changing {folder}. Run this again when it has ended.") from None
    with lock:
        # A process that was killed as it wrote has left a copy, which may hold a task to be forgotten.
        for partial in folder.glob(_PARTIAL):
            partial.unlink()
        yield
