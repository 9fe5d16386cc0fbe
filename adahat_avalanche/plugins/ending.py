"""Act when a strategy's `train` ends. Avalanche has no callback for a failure, nor one after all others."""

from collections.abc import Callable
from functools import partial
from typing import Any

# What `train` calls once its plugins have had `before_training`.
_STAGES = "_before_training_exp", "_train_exp", "_after_training_exp", "_after_training", "_train_cleanup"


def when_training_ends(strategy: Any, action: Callable[[], None]) -> None:
    """Call `action` once, when the `train` that is running returns or raises."""
    vars(strategy).update({stage: partial(_run, strategy, stage, action) for stage in _STAGES})


def _run(strategy: Any, stage: str, action: Callable[[], None], /, *args: Any, **kwargs: Any) -> None:
    ends = True
    try:
        getattr(type(strategy), stage)(strategy, *args, **kwargs)
        ends = stage == _STAGES[-1]
    finally:
        if ends:
            for each in _STAGES:
                vars(strategy).pop(each, None)
            action()
