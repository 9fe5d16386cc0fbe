"""Which of a network's arithmetic a rationed task needs while it trains."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from adahat_avalanche.equations import importance
from adahat_avalanche.gating.backbone import Backbone
from adahat_avalanche.gating.substitution import Forwards
from adahat_avalanche.gating.task_weights import task_weights
from adahat_avalanche.randomness import preserved_randomness

if TYPE_CHECKING:
    from adahat_avalanche.gating.task_store import TaskStore

_LOUD = 1000.0


def rationed_forwards(model: "TaskStore", x: Tensor, freeze: bool) -> Forwards:
    """For the task in training, from a batch of its inputs. With `freeze`, weights in use get no gradient."""
    task, ration, backbone = model.active_task, model.ration, model.backbone
    if task is None or ration is None:
        return {}
    used_rows, used = model.usage()
    with preserved_randomness():
        rows = _needed_rows(backbone, x, task, ration) | (used_rows > 0)
    counts = dict(model.plan.per_weight(used_rows, used, importance))
    # A gate that multiplies a weight gets its own gradient from that weight's.
    frozen = [layer for layer in model.plan.layers if freeze and (layer.gate is None or layer.gate_input)]
    learning = {name: torch.ones_like(count, dtype=torch.bool) for name, count in counts.items()}
    learning |= {layer.weight: counts[layer.weight] == 0 for layer in frozen}
    return backbone.narrowed(rows, ration, learning)


def _needed_rows(backbone: Backbone, x: Tensor, task: int, ration: Tensor) -> Tensor:
    """All but the rows that the ration shuts out, whatever the task may learn."""
    every_row = ration.new_ones(sum(backbone.plan.row_counts))
    # Running statistics would take a row that is left out to have no variance, and hand that to later tasks.
    if ration.all() or not all(isinstance(own, nn.Parameter) for own in backbone.own_tensors().values()):
        return every_row
    live, live_if_all_open = (backbone.find_rows(x, task, units, None) for units in (ration, ration | True))
    rows = live | ~live_if_all_open  # One that is silent even then, as behind a scale of 0, may wake.

    # A row may also be silent because it has lost a maximum so far. Made loud, it would show.
    weights = task_weights(backbone.plan, backbone.tensors, every_row, ration)
    kept = dict(backbone.plan.per_weight(rows, ration, lambda rows, columns: rows))

    @torch.no_grad()
    def logits(factor: float) -> Tensor:
        scaled = {name: torch.where(kept[name], weight, factor * weight) for name, weight in weights.items()}
        return backbone.run_finished(x.clone(), task, scaled, ration)

    return rows if all(torch.equal(logits(0), logits(loud)) for loud in (_LOUD, -_LOUD)) else every_row
