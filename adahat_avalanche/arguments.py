"""The range checks on hyperparameters."""

import math
from numbers import Integral, Real
from typing import Any


def require_between(name: str, value: float, low: float, high: float, *, open_below: bool = False) -> None:
    """Raise a ValueError that gives the range unless `value` is a finite number within it."""
    is_number = isinstance(value, Real) and math.isfinite(value)
    if is_number and low <= value <= high and not (open_below and value == low):
        return
    lower = f"above {low}" if open_below else f"of at least {low}"
    upper = f" and at most {high}" if math.isfinite(high) else ""
    raise ValueError(f"{name} must be a finite number {lower}{upper}, not {value!r}.")


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)
