"""Avalanche redraws its progress bar at every batch, which is up to a tenth of a small network's time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from avalanche.logging import InteractiveLogger


@contextmanager
def paced(evaluator: Any) -> Iterator[None]:
    """Within the block, the evaluator's bars count every batch, but are drawn only at tqdm's own pace."""
    loggers = getattr(evaluator, "loggers", [])
    bars = [logger._pbar for logger in loggers if isinstance(logger, InteractiveLogger)]
    bars = [bar for bar in bars if bar is not None and not bar.disable and "refresh" not in vars(bar)]
    try:
        for bar in bars:
            bar.refresh = _PacedRefresh(bar)
        yield
    finally:
        for bar in bars:
            vars(bar).pop("refresh", None)


class _PacedRefresh:
    def __init__(self, bar: Any) -> None:
        self._refresh, self._interval, self._drawn = bar.refresh, bar.mininterval, -math.inf

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if (now := time.monotonic()) - self._drawn >= self._interval:
            self._drawn = now
            self._refresh(*args, **kwargs)
