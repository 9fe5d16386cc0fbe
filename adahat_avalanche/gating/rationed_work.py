"""Which of a network's arithmetic a rationed task needs while it trains."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from adahat_avalanche.equations import importance
from adahat_avalanche.gating.substitution import Forwards
from adahat_avalanche.randomness import preserved_randomness

if TYPE_CHECKING:
    from adahat_avalanche.gating.task_store import TaskStore


class RationedWork(NamedTuple):
    rows: Tensor  # Those that are computed. The task cannot come to use any other.
    forwards: Forwards


def rationed_work(model: "TaskStore", x: Tensor, freeze: bool) -> RationedWork | None:
    """For the task in training, from a batch of its inputs. With `freeze`, weights in use get no gradient."""
    task, ration, backbone = model.active_task, model.ration, model.backbone
    if task is None or ration is None:
        return None
    used_rows, used = model.usage()
    rows = torch.ones_like(used_rows, dtype=torch.bool)
    # Running statistics would take a row that is left out to have no variance, and hand that to later tasks.
    keeps_statistics = any(not isinstance(tensor, nn.Parameter) for tensor in backbone.own_tensors().values())
    if not (ration.all() or keeps_statistics):
        with preserved_randomness():
            live = backbone.find_rows(x, task, ration, model.tuning)
            live_if_all_open = backbone.find_rows(x, task, torch.ones_like(ration), model.tuning)
        # A row that is silent even then, as behind a scale that starts at 0, may still wake.
        rows = live | ~live_if_all_open | (used_rows > 0)
    counts = dict(model.plan.per_weight(used_rows, used, importance))
    # A gate that multiplies a weight gets its own gradient from that weight's.
    frozen = [layer for layer in model.plan.layers if freeze and (layer.gate is None or layer.gate_input)]
    learning = {name: torch.ones_like(count, dtype=torch.bool) for name, count in counts.items()}
    learning |= {layer.weight: counts[layer.weight] == 0 for layer in frozen}
    return RationedWork(rows, backbone.narrowed(rows, ration, learning))
