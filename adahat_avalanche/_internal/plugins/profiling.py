"""Take from an experience the statistics by which its task is inferred."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from adahat_avalanche._internal.plugins.batches import Batch, sampled
from adahat_avalanche._internal.plugins.streams import Piece
from adahat_avalanche._internal.task_inference.inference import recogniser, store_profile
from adahat_avalanche._internal.tasks.method import Tensors

_COMPACT_EXAMPLES = 1024


def profile(strategy: Any, piece: Piece, lasting: Tensors | None = None) -> Tensors | None:
    """Returns the statistics if training cannot change them. Given as `lasting`, they spare a pass."""
    model, label = strategy.model, piece.label
    if lasting is not None:
        store_profile(model.store, label, lasting)
        return lasting
    try:
        count = recogniser(model.dispatcher).most_examples if model.infers_tasks else _COMPACT_EXAMPLES
        with _sample(strategy, piece, count) as sample:
            model.profile_task(label, sample, compact=not model.infers_tasks)
    except Exception as error:
        if model.infers_tasks:
            raise
        # Training with labels needs no evaluation transform on the training set, so it goes on.
        warnings.warn(f"infer_task will not know task {label}: its data failed with {error!r}.", stacklevel=2)
        return None
    found = recogniser(model.dispatcher)
    return None if found.follows_training else found.profiles.get(label)


def require_profilable(strategy: Any, piece: Piece) -> None:
    try:
        with _sample(strategy, piece, strategy.train_mb_size) as sample:
            list(sample)
    except Exception as error:
        raise ValueError(
            f"To infer tasks, their statistics are taken from `dataset.eval()`, which gives no batch "
            f"({error}). Give the training set an evaluation transform that yields tensors of one size."
        ) from error


def _sample(strategy: Any, piece: Piece, count: int) -> AbstractContextManager[Iterator[Batch]]:
    return sampled(strategy, piece.whole, piece.whole.dataset.eval(), count, piece.options)
