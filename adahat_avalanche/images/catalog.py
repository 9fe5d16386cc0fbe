"""What a model folder says about itself. Reading it needs no torch."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from adahat_avalanche.images.names import canonical

FILE_NAME = "model.adahat"
FORMAT_VERSION = 1
SMALL = "small"
DEFAULT_BACKBONE = "resnet18.a1_in1k"
LEAST_SIZE, MOST_SIZE = 16, 1024
_FEW_IMAGES = 100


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

    def outweighed_tasks(self) -> list[str]:
        """Those with so few images beside another task that inferring the task seldom finds them."""
        most = max((task.trained_on for task in self.tasks.values()), default=0)
        return [name for name, task in self.tasks.items() if task.trained_on < min(_FEW_IMAGES, most / 4)]

    def task(self, name: str) -> Task:
        if canonical(name) not in self.tasks:
            raise ValueError(f"This model has no task {name!r}. Its tasks are {list(self.tasks)}.")
        return self.tasks[canonical(name)]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: bytes) -> "Catalog":
        stored = json.loads(text)
        if stored.pop("format_version") > FORMAT_VERSION:
            raise NewerFormatError
        tasks = {name: _checked(Task, task) for name, task in stored["tasks"].items()}
        return _checked(cls, stored | {"tasks": tasks})


def _checked(kind: Any, stored: dict[str, Any]) -> Any:
    for name, hint in kind.__annotations__.items():
        if not isinstance(stored[name], getattr(hint, "__origin__", hint)):  # `list[str]` is a `list`.
            raise TypeError(f"{name} is not of type {hint}")
    return kind(**stored)
