"""Hold a context while a strategy's `train` or `eval` runs. Avalanche has no callback for a failure."""

from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

# What each calls once the plugins have had `before_training`, or `before_eval`.
TRAINING = "_before_training_exp", "_train_exp", "_after_training_exp", "_after_training"
EVALUATION = "_before_eval_exp", "_eval_exp", "_after_eval_exp", "_after_eval"


def hold(context: AbstractContextManager[Any], strategy: Any, stages: tuple[str, ...]) -> None:
    """Enter `context` as the first of these stages begins. Leave it after the last, or when one raises."""
    scope, waiting = ExitStack(), [context]
    for stage in stages:
        scope.callback(vars(strategy).pop, stage, None)

    def run(stage: str, /, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as ending:
            ending.push(scope)
            if waiting:
                scope.enter_context(waiting.pop())
            getattr(type(strategy), stage)(strategy, *args, **kwargs)
            if stage != stages[-1]:
                ending.pop_all()

    vars(strategy).update({stage: partial(run, stage) for stage in stages})
