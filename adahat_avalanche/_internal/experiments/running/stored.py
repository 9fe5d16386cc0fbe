"""A run's folder: which run it holds, and who is using it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from adahat_avalanche._internal.experiments.results import FILE_NAME, Result
from adahat_avalanche._internal.experiments.running.jobs import Job
from adahat_avalanche._internal.files import atomic_write

LOCK_NAME = ".lock"
_SOURCES = "sources.json"


def stored_result(job: Job, out: Path) -> Result | None:
    """What `out` holds of this job. Raises ValueError if it holds another."""
    if not (out / FILE_NAME).exists():
        return None
    result = Result.load(out)
    # A setting that is newer than the stored run was, in effect, at its default.
    stored, wanted = job.defaults | result.settings, job.settings
    differences = [
        f"{name}={stored[name]}, not {wanted.get(name)}"
        for name in stored
        if stored[name] != wanted.get(name)
    ]
    if differences:
        raise ValueError(
            f"{out} holds a run with other settings ({'; '.join(differences)}). Choose another output "
            "folder, or delete that one."
        )
    if job.diagnose and result.diagnostics is None:
        raise ValueError(
            f"{out} holds this run without diagnostics, and they can only be taken during training. Choose "
            "another output folder, or delete that one."
        )
    if result.finished or checkpoint_of(out, result).exists():
        _refuse_if_outdated(job, out)
    return result


def checkpoint_of(out: Path, result: Result) -> Path:
    return out / f"checkpoint-after-{len(result.accuracy)}.pt"


def note_sources(job: Job, out: Path) -> None:
    """Record which state of the user's files the run in `out` stands for."""
    if job.checksums and job.checksums != _noted_sources(out):
        with atomic_write(out / _SOURCES) as file:
            file.write(json.dumps(job.checksums, indent=2).encode())


def _noted_sources(out: Path) -> dict[str, str] | None:
    try:
        return dict(json.loads((out / _SOURCES).read_bytes()))
    except FileNotFoundError:
        return None
    except TypeError, ValueError:  # A damaged note vouches for no file.
        return {}


def _refuse_if_outdated(job: Job, out: Path) -> None:
    noted = _noted_sources(out)
    if noted is not None and (differences := noted.items() ^ job.checksums.items()):
        raise ValueError(
            f"{out} holds a run from before a change to {', '.join(sorted(dict(differences)))}. Delete that "
            f"folder to train again, or choose another. If the change cannot affect the run, delete only "
            f"its {_SOURCES}."
        )


@contextmanager
def alone_in(out: Path) -> Iterator[None]:
    if out.is_file():
        raise ValueError(f"{out} is a file. Name a folder for the results.")
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / LOCK_NAME).acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"Another process is training in {out}. Wait for it, or choose another folder."
        ) from None
    with lock:
        yield


def make_room(job: Job, sweep: Path) -> None:
    """Rename a run that is in this job's folder only because a default has changed since it was made.

    A sweep's folders are named for the settings that are not at their defaults.
    """
    folder = sweep / job.folder
    if not (folder / FILE_NAME).exists():
        return
    stored = job.defaults | Result.load(folder).settings
    same_kind = stored.keys() == job.settings.keys() and stored["benchmark"] == job.settings["benchmark"]
    if same_kind and not (proper := sweep / replace(job, settings=stored).folder).exists():
        proper.parent.mkdir(exist_ok=True)
        folder.rename(proper)
        logging.getLogger(__name__).warning(
            f"The run in {folder} had other defaults, and is now in {proper}."
        )
