"""Take from an experience the statistics by which its task is inferred."""

import warnings
from typing import Any

from adahat_avalanche.plugins.batches import sample_batches

_PROFILED_EXAMPLES = 1024


def profile(strategy: Any, experience: Any, label: int, options: dict[str, Any]) -> None:
    model = strategy.model
    try:
        sample = sample_batches(strategy, experience, experience.dataset.eval(), _PROFILED_EXAMPLES, options)
        model.profile_task(label, sample, brief=not model.infers_tasks)
    except Exception as error:
        if model.infers_tasks:
            raise
        # Training with labels needs no evaluation transform on the training set, so it goes on.
        warnings.warn(f"infer_task will not know task {label}: its data failed with {error!r}.", stacklevel=2)


def require_profilable(strategy: Any, experience: Any, options: dict[str, Any]) -> None:
    try:
        sample_batches(strategy, experience, experience.dataset.eval(), strategy.train_mb_size, options)
    except Exception as error:
        raise ValueError(
            f"To infer tasks, their statistics are taken from `dataset.eval()`, which gives no batch "
            f"({error}). Give the training set an evaluation transform that yields tensors of one size."
        ) from error
