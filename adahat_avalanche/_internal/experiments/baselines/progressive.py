"""Avalanche's progressive neural network (Rusu et al., 2016), which adds a column of layers for each task."""

from typing import Any

from avalanche.models import PNN, MultiHeadClassifier, MultiTaskModule
from torch import nn
from torch.optim import Optimizer

from adahat_avalanche._internal.experiments.baselines.methods import Baseline
from adahat_avalanche._internal.experiments.baselines.taper import Taper
from adahat_avalanche._internal.experiments.networks import with_task_heads
from adahat_avalanche._internal.validation import whole_number


def pnn(
    *, model: nn.Module, optimizer: Optimizer, column_width: int = 100, taper: bool = True, **kwargs: Any
) -> Baseline:
    """A column has as many hidden layers as `model`, each of `column_width` units."""
    heads = {m for head in model.modules() if isinstance(head, MultiHeadClassifier) for m in head.modules()}
    layers = [m for m in model.modules() if m not in heads and any(p.ndim > 1 for p in m.parameters(False))]
    if not isinstance(model, MultiTaskModule):
        raise ValueError("pnn needs task labels to choose a column. Use the scenario task.")
    if {type(layer) for layer in layers} != {nn.Linear}:
        raise ValueError(
            "Avalanche's PNN is made of linear layers, and this benchmark's network is not. Leave pnn out."
        )
    width = whole_number().check("column_width", column_width)
    columns = with_task_heads(PNN(len(layers), layers[0].get_parameter("weight").shape[1], width)).to(
        kwargs["device"]
    )
    optimizer.param_groups[0]["params"] = list(columns.parameters())
    return Baseline(model=columns, optimizer=optimizer, plugins=[Taper()] * taper, **kwargs)
