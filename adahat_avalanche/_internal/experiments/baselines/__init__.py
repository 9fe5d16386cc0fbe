"""The methods that ours are compared with, as functions that build a strategy."""

from adahat_avalanche._internal.experiments.baselines.methods import (
    REGULARISATION,
    Baseline,
    ewc,
    finetuning,
    freezing,
    lwf,
    mas,
    merging,
    replay,
    si,
)

__all__ = [
    "REGULARISATION",
    "Baseline",
    "ewc",
    "finetuning",
    "freezing",
    "lwf",
    "mas",
    "merging",
    "replay",
    "si",
]
