"""Import Avalanche and PyTorch without the garbage collector at their heels."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Never search what exists after the block for garbage. That saves a second now, and one at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
