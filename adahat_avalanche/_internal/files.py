"""Writes that leave either the old file or the whole new one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once the block ends without an error.

    It has the permissions of the file that it replaces, from before anything is written to it.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file in it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    replaces = path.exists()
    try:
        partial.touch(0o600 if replaces else 0o666)
        with partial.open("wb") as file:
            if replaces:
                _copy_permissions(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(path, partial)
    finally:
        partial.unlink(missing_ok=True)


def _replace(path: Path, new: Path) -> None:
    try:
        new.replace(path)
    except PermissionError as error:  # Windows replaces no file that a program has open.
        kept = new.replace(path.with_stem(f"{path.stem}-new-{os.getpid()}"))
        raise PermissionError(
            f"Cannot replace {path}, so the new version is in {kept}. Close the program that has the old "
            f"one open, and rename the new one to {path.name}."
        ) from error


def _copy_permissions(old: Path, new: Path) -> None:
    """Copy the owner, group, mode and access list, as far as this user and file system may set them."""
    status = old.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
    with suppress(OSError):
        shutil.copystat(old, new)
        if new.stat().st_gid != status.st_gid:  # One group's rights must not pass to another.
            new.chmod(status.st_mode & 0o707 | (status.st_mode & 0o007) << 3)
