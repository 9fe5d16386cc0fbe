"""Save a strategy between tasks, and go on from there in another process."""

import os
import pickle
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from avalanche.distributed import DistributedHelper
from avalanche.training.plugins import LRSchedulerPlugin

from adahat_avalanche._internal.files import atomic_write
from adahat_avalanche._internal.randomness import random_state, set_random_state

CHECKPOINT_FORMAT = 1
_KIND = "adahat-avalanche checkpoint"


def save(strategy: Any, path: str | os.PathLike[str], plugins: dict[str, Any] | None = None) -> None:
    """`plugins` is the state of those that have no `state_dict` of their own, as plain data."""
    if not DistributedHelper.is_main_process:
        return
    checkpoint = {
        "kind": _KIND,
        "format_version": CHECKPOINT_FORMAT,
        "model": strategy.model.state_dict(),
        "clock": {name: count for name, count in vars(strategy.clock).items() if isinstance(count, int)},
        "learning_rates": [float(group["lr"]) for group in strategy.optimizer.param_groups],
        "parts": {name: part.state_dict() for name, part in _stateful_parts(strategy).items()},
        "plugins": plugins or {},
        "random": random_state(),
    }
    with atomic_write(path) as file:
        torch.save(checkpoint, file)
        file.flush()
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise ValueError(
                f"A plugin's, metric's or scheduler's state holds {', '.join(unsafe)}, which could not be "
                "loaded without running code. Keep to tensors, numbers, strings, lists and dicts, in a "
                "`state_dict` and in stored examples."
            )


def load(strategy: Any, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Restore the strategy, and return what `save` was given as `plugins`."""
    checkpoint = _read(path)
    try:
        strategy.model.load_state_dict(checkpoint["model"])
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from error
    strategy.model.to(strategy.device)
    vars(strategy.clock).update(checkpoint["clock"])
    parts = _stateful_parts(strategy)
    for name in parts.keys() & checkpoint["parts"].keys():
        parts[name].load_state_dict(checkpoint["parts"][name])
    if any(name.startswith("scheduler") for name in parts.keys() & checkpoint["parts"].keys()):
        # Without a schedule to continue, the rate that the user has just chosen stands.
        for group, rate in zip(strategy.optimizer.param_groups, checkpoint["learning_rates"], strict=False):
            group["lr"] = rate
    set_random_state(checkpoint["random"])
    return checkpoint.get("plugins", {})


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    damaged = f"{path} is damaged, or was not written by `strategy.save`. Load another copy of it."
    with Path(path).expanduser().open("rb") as file:
        try:
            # PyTorch writes checksums, but does not check them.
            intact = zipfile.ZipFile(file).testzip() is None
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True) if intact else None
        except (
            zipfile.BadZipFile,
            pickle.UnpicklingError,
            RuntimeError,
            EOFError,
            OSError,
            ValueError,
        ) as error:
            raise ValueError(damaged) from error
    if not isinstance(checkpoint, dict) or checkpoint.get("kind") != _KIND:
        raise ValueError(damaged)
    if checkpoint["format_version"] > CHECKPOINT_FORMAT:
        raise ValueError(f"{path} was written by a newer adahat-avalanche. Upgrade to load it.")
    return checkpoint


def _stateful_parts(strategy: Any) -> dict[str, Any]:
    """The schedulers, plugins and metrics that have a `state_dict`, named by kind and order."""
    by_kind = defaultdict(list)
    for part in [*strategy.plugins, *strategy.evaluator.metrics]:
        if isinstance(part, LRSchedulerPlugin):
            by_kind[f"scheduler {type(part.scheduler).__name__}"].append(part.scheduler)
        elif hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            by_kind[type(part).__name__].append(part)
    if strategy.loss_scaler.is_enabled():
        by_kind["loss scaler"].append(strategy.loss_scaler)
    return {f"{kind} {place}": part for kind, parts in by_kind.items() for place, part in enumerate(parts)}
