"""Steps that shorten towards a task's end, so that it ends in a minimum and not on its way round one."""

from dataclasses import dataclass, field

from adahat_avalanche._internal.tasks.method import Method, Progress
from adahat_avalanche._internal.validation import BOOLEAN

_TAPERED_SHARE = 0.4


def taper(done: float) -> float:
    """1, and then falling in a line to 0 as the share of the steps that is `done` reaches 1."""
    return min(1, (1 - done) / _TAPERED_SHARE)


@dataclass
class Tapered(Method):
    """A method whose learning rate falls towards the end of each task.

    Args:
        taper: Let the learning rate fall to 0 over the last 40% of each task, unless it has a scheduler.
    """

    taper: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        self.taper = BOOLEAN.check("taper", self.taper)

    def lr_factor(self, progress: Progress) -> float:
        return taper(progress.done) if self.taper else 1.0
