"""Give each new task its ration of the free units."""

from torch.optim import Optimizer

from adahat_avalanche.arguments import whole_number
from adahat_avalanche.gating.ration import Ration, rationed_units
from adahat_avalanche.plugins.task_gates import TaskGatesPlugin


class RationedGatesPlugin(TaskGatesPlugin):
    """HAT's gates, which start open on a task's ration and stay shut outside it."""

    def __init__(self, s_max: float, expected_tasks: int | None) -> None:
        super().__init__(s_max)
        if expected_tasks is not None:
            expected_tasks = whole_number("expected_tasks", expected_tasks)
        self.expected_tasks = expected_tasks

    def _ration(self, optimizer: Optimizer) -> Ration:
        model = self.model
        _, counts = model.usage()
        units = rationed_units(model.plan, counts > 0, len(model.finished), self.expected_tasks)
        held = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        return Ration(units, [name for name, tensor in model.backbone.tensors.items() if tensor in held])
