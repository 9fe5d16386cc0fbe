"""The range check on hyperparameters."""

import math
from numbers import Real


def require_between(name: str, value: float, low: float, high: float, *, open_below: bool = False) -> None:
    """Raise a ValueError that gives the range unless `value` is a finite number within it."""
    is_number = isinstance(value, Real) and math.isfinite(value)
    if is_number and low <= value <= high and not (open_below and value == low):
        return
    lower = f"above {low}" if open_below else f"of at least {low}"
    upper = f" and at most {high}" if math.isfinite(high) else ""
    raise ValueError(f"{name} must be a finite number {lower}{upper}, not {value!r}.")
