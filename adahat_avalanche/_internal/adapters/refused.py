"""The plugins that have no meaning where each task has a head of its own."""

from typing import Any

from avalanche.training.plugins import BiCPlugin, CoPEPlugin, CWRStarPlugin

from adahat_avalanche._internal.adapters.adapter import Adapter
from adahat_avalanche._internal.model import GatedModel

_REASONS = {
    BiCPlugin: "corrects one shared classifier's bias towards new classes, but here each task has its own "
    "head, and rescaling it would change a finished task's outputs. Use ReplayPlugin for the replay alone.",
    CoPEPlugin: "classifies by prototypes of all classes in one feature space, which it keeps moving, but "
    "here each task has its own features. Use CurrentDataNCMUpdate, which gives each its own prototypes.",
    CWRStarPlugin: "rewrites one shared classifier so that old classes keep their weights, but here each "
    "task has its own head, which later tasks never change. Leave it out.",
}


class Refused(Adapter, of=list(_REASONS)):
    def __init__(self, plugin: Any, model: GatedModel) -> None:
        reason = next(reason for kind, reason in _REASONS.items() if isinstance(plugin, kind))
        raise ValueError(f"{type(plugin).__name__} {reason}")
