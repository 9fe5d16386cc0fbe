"""Import Avalanche and PyTorch without the garbage collector at their heels."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Do not search what exists after the block for garbage until the exit. That saves a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or extension modules print hundreds of lines about leaks.
