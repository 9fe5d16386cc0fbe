"""Give each new task its ration of the free units."""

import math
from numbers import Integral

from torch import Tensor

from adahat_avalanche.arguments import require_between
from adahat_avalanche.gating.ration import ration
from adahat_avalanche.plugins.task_gates import TaskGatesPlugin


class RationedGatesPlugin(TaskGatesPlugin):
    """HAT's gates, which start open on a task's ration and stay shut outside it."""

    def __init__(self, s_max: float, expected_tasks: int | None) -> None:
        super().__init__(s_max)
        if expected_tasks is not None:
            if not isinstance(expected_tasks, Integral) or isinstance(expected_tasks, bool):
                raise ValueError(f"expected_tasks must be a whole number or None, not {expected_tasks!r}.")
            require_between("expected_tasks", expected_tasks, 1, math.inf)
        self.expected_tasks = expected_tasks

    def _ration(self) -> Tensor:
        _, units = self.model.usage()
        return ration(self.model.plan, units > 0, len(self.model.tasks), self.expected_tasks)
