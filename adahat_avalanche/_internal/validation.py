"""Checks on an argument's type and range. `adahat --help` imports them, so they load no torch or NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Number, Real
from typing import Any


@dataclass(frozen=True)
class Requirement:
    """What a value must be.

    Attributes:
        description: Completes the sentence "alpha must be ...".
        accepts: Tells whether a value meets the requirement.
    """

    description: str
    accepts: Callable[[Any], bool]

    def check(self, name: str, value: Any) -> Any:
        """Return `value`, a NumPy number as a Python one, or raise a ValueError that names the argument."""
        if isinstance(value, Number) and hasattr(value, "item"):  # JSON and checkpoints cannot hold NumPy's.
            value = value.item()
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.description}, not {value!r}.")
        return value

    def or_none(self) -> Requirement:
        return Requirement(f"{self.description}, or None", lambda value: value is None or self.accepts(value))


def number(
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Requirement:
    """A finite real number within the bounds that are given. True and False are not numbers."""

    def accepts(value: Any) -> bool:
        return (
            _is_a(Real, value)
            and -math.inf < value < math.inf
            and (at_least is None or value >= at_least)
            and (above is None or value > above)
            and (at_most is None or value <= at_most)
            and (below is None or value < below)
        )

    noun = "a finite number" if at_most is None and below is None else "a number"
    return Requirement(_describe(noun, at_least, above, at_most, below), accepts)


def whole_number(at_least: int = 1, at_most: int | None = None) -> Requirement:
    """An integer within the bounds. Neither 2.0 nor True is one."""
    in_range = number(at_least=at_least, at_most=at_most).accepts
    return Requirement(
        _describe("a whole number", at_least, None, at_most, None),
        lambda value: _is_a(Integral, value) and in_range(value),
    )


def one_of(*values: Any) -> Requirement:
    """One of `values`, in type too: 1 does not pass for True."""
    return Requirement(
        f"one of {', '.join(map(str, values))}",
        lambda value: any(_is_a(type(choice), value) and value == choice for choice in values),
    )


BOOLEAN = Requirement("True or False", lambda value: isinstance(value, bool))

# NaN, for an accuracy that is not known, passes.
FRACTIONS = Requirement(
    "a list of fractions from 0 to 1", lambda values: not any(value < 0 or value > 1 for value in values)
)


def _is_a(kind: type, value: Any) -> bool:
    """`isinstance`, except that a bool is nothing but a bool."""
    return kind is bool if isinstance(value, bool) else isinstance(value, kind)


def _describe(
    noun: str, at_least: float | None, above: float | None, at_most: float | None, below: float | None
) -> str:
    given = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    bounds = {words: bound for words, bound in given.items() if bound is not None}
    if bounds.keys() == {"at least", "at most"}:
        return f"{noun} from {at_least} to {at_most}"
    limits = " and ".join(f"{words} {bound}" for words, bound in bounds.items())
    return f"{noun} of {limits}" if limits.startswith("at ") else f"{noun} {limits}".rstrip()
