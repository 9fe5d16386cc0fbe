"""The global random generators: seeding them, and storing and restoring their state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def reseed(*keys: int) -> None:
    """Seed Python's, NumPy's and PyTorch's generators from keys such as a seed, a task and an epoch."""
    # The length comes first because SeedSequence does not tell (0,) from (0, 0).
    seed = int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state() -> dict[str, Any]:
    """The state of Python's, NumPy's and PyTorch's generators, in types that `weights_only` loads."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "mps": torch.mps.get_rng_state() if torch.mps.is_available() else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"]:
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if state.get("mps") is not None and torch.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


@contextmanager
def preserved_randomness() -> Iterator[None]:
    """Whatever the block draws, the draws after it are those that would have come without it."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)
