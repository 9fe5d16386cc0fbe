"""A run's settings: one flat dictionary of numbers, strings, booleans and None."""

import math
from collections.abc import Callable, Mapping
from typing import Any

Settings = dict[str, Any]

# What every method has, at the values that a benchmark or a method does not change.
DEFAULTS: Settings = {
    "scenario": "task",
    "seed": 0,
    "tasks": 10,
    "epochs": 1,
    "batch_size": 128,
    "lr": 1e-3,
    "validation": 0.0,
    "device": "cpu",
    "precision": "fp32",
    "weight_decay": 0.0,
    "decoupled": False,
    "clip_norm": 0.0,
}

# Runs that agree on these can be compared with each other, and share their references.
PROTOCOL = (
    "benchmark",
    "scenario",
    "seed",
    "tasks",
    "epochs",
    "batch_size",
    "lr",
    "validation",
    "device",
    "precision",
)

SCENARIOS = ("task", "domain", "class")
PRECISIONS = ("fp32", "bf16", "fp16")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


_Requirement = tuple[str, Callable[[Any], bool]]
_COUNT: _Requirement = ("a whole number, 1 or more", lambda value: type(value) is int and value >= 1)
_AMOUNT: _Requirement = ("a number, 0 or more", lambda value: _is_number(value) and value >= 0)
_NUMBER: _Requirement = ("a number", _is_number)
_SWITCH: _Requirement = ("true or false", lambda value: type(value) is bool)
_STORABLE: _Requirement = (
    "a number, a string, true, false or none",
    lambda value: value is None or _is_number(value) or type(value) in (str, bool),
)
_BY_NAME: dict[str, _Requirement] = {
    "seed": ("a whole number from 0 to 2**32 - 1", lambda value: type(value) is int and 0 <= value < 2**32),
    "scenario": (f"one of {', '.join(SCENARIOS)}", lambda value: value in SCENARIOS),
    "tasks": _COUNT,
    "epochs": _COUNT,
    "batch_size": _COUNT,
    "lr": ("a number above 0", lambda value: _is_number(value) and value > 0),
    "validation": ("a share, from 0 to below 1", lambda value: _is_number(value) and 0 <= value < 1),
    "device": ("a name such as cpu or cuda", lambda value: type(value) is str),
    "precision": (f"one of {', '.join(PRECISIONS)}", lambda value: value in PRECISIONS),
    "weight_decay": _AMOUNT,
    "clip_norm": _AMOUNT,
}
_BY_DEFAULT_TYPE: dict[type, _Requirement] = {int: _NUMBER, float: _NUMBER, bool: _SWITCH}


def changed(defaults: Settings, changes: Mapping[str, Any]) -> Settings:
    """`defaults` with `changes` made, once their names and values have been checked."""
    settings = dict(defaults)
    for name, given in changes.items():
        value = given.tolist() if hasattr(given, "tolist") else given  # NumPy's numbers
        if name not in defaults:
            known = ", ".join(sorted(defaults.keys() - {"benchmark", "method"}))
            raise ValueError(f"{defaults['method']} has no setting {name!r}. Its settings are: {known}.")
        wanted, accepts = _BY_NAME.get(name) or _BY_DEFAULT_TYPE.get(type(defaults[name]), _STORABLE)
        if not accepts(value):
            raise ValueError(f"{name} must be {wanted}, not {value!r}.")
        # 100 and 100.0 are one setting, and so must name one folder.
        settings[name] = float(value) if type(defaults[name]) is float else value
    return settings


def describe(settings: Mapping[str, Any]) -> list[str]:
    """Each setting as `--set` takes it."""
    return [f"{name}={value}" for name, value in settings.items()]
