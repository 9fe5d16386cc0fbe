"""What a model folder says about itself. Reading it needs no torch."""

import json
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from types import GenericAlias
from typing import Any

from adahat_avalanche._internal.images.names import canonical

FILE_NAME = "model.adahat"
FORMAT_VERSION = 2
SMALL = "small"
DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
LEAST_SIZE, MOST_SIZE = 16, 1024
DEFAULT_VALIDATION = 0.2
# What format 1 did not store of a task. It read every 16-bit file as using all its bits.
_TASK_OF_FORMAT_1 = {"unscored": [], "class_sizes": {}, "fingerprints": [], "bits": 16}


class NewerFormatError(Exception):
    """The catalog is of a format that this version does not know."""


@dataclass
class Task:
    """A named task: its label in the `GatedModel`, and its classes in the order of its logits."""

    label: int
    classes: list[str]
    trained_on: int
    held_out: int
    correct: int = 0
    unscored: list[str] = field(default_factory=list)
    """The classes of which no image was held out."""
    class_sizes: dict[str, int] = field(default_factory=dict)
    """The most distinct pictures that each class has trained on at once."""
    fingerprints: list[str] = field(default_factory=list, repr=False)
    """A hash of each picture that it has trained on, so that none is held out later."""
    bits: int | None = None
    """How many bits its 16-bit files use, if it had any."""

    @property
    def accuracy(self) -> float | None:
        """On the images that were held out when it last trained, if any were."""
        return self.correct / self.held_out if self.held_out else None


@dataclass
class Catalog:
    backbone: str
    size: int
    mean: list[float]
    std: list[float]
    expected_tasks: int | None
    tasks: dict[str, Task] = field(default_factory=dict)
    free_share: float = 1.0  # Of the shared weights. A pretrained backbone has none, and needs none.
    task_bytes: int = 0

    @property
    def pretrained(self) -> bool:
        return self.backbone != SMALL

    def bits(self, task: str | None) -> int | None:
        """The least depth at which to read a 16-bit file for this task, or for one that is not yet known."""
        tasks = self.tasks.values() if task is None else [self.task(task)]
        return min((each.bits for each in tasks if each.bits), default=None)

    def task(self, name: str) -> Task:
        if canonical(name) not in self.tasks:
            raise ValueError(f"This model has no task {name!r}. Its tasks are {list(self.tasks)}.")
        return self.tasks[canonical(name)]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: bytes) -> Catalog:
        stored = json.loads(text)
        if (version := stored.pop("format_version")) > FORMAT_VERSION:
            raise NewerFormatError
        absent = _TASK_OF_FORMAT_1 if version == 1 else {}
        tasks = {name: _checked(Task, deepcopy(absent) | task) for name, task in stored["tasks"].items()}
        return _checked(cls, stored | {"tasks": tasks})


def _checked(kind: Any, stored: dict[str, Any]) -> Any:
    for name, hint in kind.__annotations__.items():
        expected: Any = hint.__origin__ if isinstance(hint, GenericAlias) else hint
        if not isinstance(stored[name], expected):
            raise TypeError(f"{name} is not of type {hint}")
    return kind(**stored)
