"""A run's settings: one flat dictionary of numbers, strings, booleans and None."""

from collections.abc import Mapping
from typing import Any

from adahat_avalanche._internal.validation import BOOLEAN, Requirement, number, one_of, whole_number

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
    "per_class": None,
    "network": None,
    "image_size": None,
    "device": "cpu",
    "precision": "fp32",
    "weight_decay": 0.0,
    "decoupled": False,
    "clip_norm": 0.0,
}

# These shape the tasks and the network, before any training.
SETUP = ("validation", "per_class", "network", "image_size")

# Runs that agree on these can be compared with each other, and share their references.
PROTOCOL = (
    "benchmark",
    "scenario",
    "seed",
    "tasks",
    "epochs",
    "batch_size",
    "lr",
    *SETUP,
    "device",
    "precision",
)

# Far above real use. Beyond them, a mistyped number would fill the memory before anything is trained.
MOST_TASKS = 1000
MOST_RUNS = 10_000
SWEEP_LIMITS = {
    "seeds": whole_number(at_most=1000),
    "jobs": whole_number(at_most=1024).or_none(),
    "threads": whole_number(at_most=1024),
}

SCENARIOS = ("task", "domain", "class")
PRECISIONS = ("fp32", "bf16", "fp16")

_STORABLE = Requirement(
    "a number, a string, True, False or None",
    lambda value: (
        isinstance(value, str | bool | None) or (type(value) in (int, float) and number().accepts(value))
    ),
)
REQUIREMENTS = {
    "seed": whole_number(at_least=0, at_most=2**32 - 1),
    "scenario": one_of(*SCENARIOS),
    "tasks": whole_number(at_most=MOST_TASKS),
    "epochs": whole_number(),
    "batch_size": whole_number(),
    "lr": number(above=0),
    "validation": number(at_least=0, below=1),
    "per_class": whole_number().or_none(),
    "network": Requirement("a name such as resnet18.a1_in1k", lambda value: type(value) is str).or_none(),
    "image_size": whole_number(at_most=2048).or_none(),
    "device": Requirement("a name such as cpu or cuda", lambda value: type(value) is str),
    "precision": one_of(*PRECISIONS),
    "weight_decay": number(at_least=0),
    "clip_norm": number(at_least=0),
}
_BY_DEFAULT_TYPE: dict[type, Requirement] = {int: number(), float: number(), bool: BOOLEAN}


def changed(defaults: Settings, changes: Mapping[str, Any]) -> Settings:
    """`defaults` with `changes` made, once their names and values have been checked."""
    settings = dict(defaults)
    for name, given in changes.items():
        value = given.tolist() if hasattr(given, "tolist") else given  # Also NumPy's strings and booleans.
        if name not in defaults:
            known = ", ".join(sorted(defaults.keys() - {"benchmark", "method"}))
            raise ValueError(f"{defaults['method']} has no setting {name!r}. Its settings are: {known}.")
        if requirement := REQUIREMENTS.get(name) or _BY_DEFAULT_TYPE.get(type(defaults[name])):
            requirement.check(name, value)
        _STORABLE.check(name, value)
        # 100 and 100.0 are one setting, and so must name one folder.
        settings[name] = float(value) if type(defaults[name]) is float else value
    return settings


def describe(settings: Mapping[str, Any]) -> list[str]:
    """Each setting as `--set` takes it."""
    return [f"{name}={value}" for name, value in settings.items()]
