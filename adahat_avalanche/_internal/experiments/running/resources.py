"""Say plainly when a disk or a device has run out of room. Importing this loads no torch."""

import errno
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


class DiskFullError(OSError):
    """No other run of a comparison could be stored either."""


@contextmanager
def shortages_explained(out: object) -> Iterator[None]:
    import torch

    try:
        yield
    except DiskFullError:
        raise
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            "The device is out of memory. Lower batch_size or image_size, or make fewer runs at a time."
        ) from error
    except Exception as error:
        if not _is_for_a_full_disk(error):
            raise
        raise DiskFullError(
            f"The disk is full, or your quota is. Free some space for {out}, and repeat the command."
        ) from error


@cache
def mute_echoes_of_a_full_disk() -> None:
    """For a process of our own: a log's writing thread and unclosed files would print tracebacks."""

    def muted(hook: Callable[[Any], object]) -> Callable[[Any], object]:
        return lambda failure: _is_for_a_full_disk(failure.exc_value) or hook(failure)

    threading.excepthook, sys.unraisablehook = muted(threading.excepthook), muted(sys.unraisablehook)


def _is_for_a_full_disk(error: BaseException | None) -> bool:
    """`torch.save` raises a RuntimeError of its own while it handles the OSError."""
    if error is None:
        return False
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _is_for_a_full_disk(
        error.__context__
    )
