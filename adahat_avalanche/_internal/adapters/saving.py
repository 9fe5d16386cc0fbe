"""Plugins' state in a checkpoint, and warnings about the state that is not in it."""

import warnings
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor

from adahat_avalanche._internal.adapters.adapter import ATTRIBUTE, Adapter, adapters_of, stock_class
from adahat_avalanche._internal.adapters.memory import Memory

# What these hold is in a checkpoint already, or starts afresh with each task.
_NOTHING_LOST = Clock, EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin, PeriodicEval
_DEPTH = 6  # Enough to reach the weights of a plugin's own small network.


class PluginStates:
    """Saves and restores the plugins of one strategy.

    A plugin without an adapter or a `state_dict` has state if its attributes change after it was first seen.
    """

    def __init__(self) -> None:
        self._first_seen: list[tuple[Any, Any]] = []

    def watch(self, strategy: Any) -> None:
        for plugin in filter(_may_lose_state, strategy.plugins):
            if not any(plugin is seen for seen, _ in self._first_seen):
                self._first_seen.append((plugin, _outline_of(plugin, strategy)))

    def state(self, strategy: Any, examples: bool | None) -> dict[str, Any]:
        adapters = _by_name(strategy)
        lost = [name for adapter in adapters.values() for name in adapter.lost()] + [
            type(plugin).__name__
            for plugin, outline in self._first_seen
            if plugin in filter(_may_lose_state, strategy.plugins)
            and _outline_of(plugin, strategy) != outline
        ]
        if lost:
            _warn(
                f"The checkpoint lacks the state of {', '.join(lost)}, so a resumed run may differ. To keep "
                "it, give each a `state_dict` and a `load_state_dict`."
            )
        full = [a.name for a in adapters.values() if isinstance(a, Memory) and not a.is_empty()]
        if full and examples is None:
            _warn(
                f"The checkpoint lacks the examples that {', '.join(full)} has stored, which a resumed run "
                "needs. Pass `examples=True` to include them, or `examples=False` to leave them out."
            )
        return {name: adapter.state(bool(examples)) for name, adapter in adapters.items()}

    def restore(self, strategy: Any, states: dict[str, Any], examples: bool) -> None:
        for name, adapter in _by_name(strategy).items():
            if name in states:
                adapter.restore(states[name], strategy.device)
            elif strategy.model.tasks and adapter.state(examples=False):
                _warn(f"The checkpoint has nothing of {adapter.name}, which will not know the earlier tasks.")
            if isinstance(adapter, Memory) and not examples:
                adapter.start_empty()


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)  # At the call of `strategy.save` or `strategy.load`.


def _by_name(strategy: Any) -> dict[str, Adapter]:
    """The adapters, named by kind and order."""
    named, counts = {}, Counter[str]()
    for adapter in adapters_of(strategy):
        named[f"{adapter.name} {counts[adapter.name]}"] = adapter
        counts[adapter.name] += 1
    return named


def _may_lose_state(plugin: Any) -> bool:
    is_known = type(plugin) in (*_NOTHING_LOST, stock_class(plugin))
    is_ours = type(plugin).__module__.startswith("adahat_avalanche.")
    return not (is_known or is_ours or hasattr(plugin, "state_dict"))


def _outline_of(plugin: Any, strategy: Any) -> Any:
    """That of the plugin's attributes, without those that it inherits from a plugin of Avalanche's."""
    bases = [kind for kind in (*_NOTHING_LOST, stock_class(plugin)) if kind and isinstance(plugin, kind)]
    inherited = {name for kind in bases for name in vars(kind)["__init__"].__code__.co_names}
    if adapter := vars(plugin).get(ATTRIBUTE):
        inherited |= {ATTRIBUTE, *adapter.kept}
    saved = strategy, strategy.model, strategy.optimizer, *strategy.model.modules(), *strategy.plugins
    own = {name: value for name, value in vars(plugin).items() if name not in inherited}
    return _outline(own, {id(part) for part in (*saved, *strategy.model.parameters())}, _DEPTH)


def _outline(value: Any, skipped: set[int], depth: int) -> Any:
    """Something that compares unequal once `value` has changed, and holds no reference to it."""
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value)
    if depth == 0 or id(value) in skipped or isinstance(value, type):
        return None
    if isinstance(value, Tensor):
        return id(value), value._version, value.data_ptr()
    if isinstance(value, Mapping):
        return [(repr(key), _outline(item, skipped, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | deque):
        return [_outline(item, skipped, depth - 1) for item in value]
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    return id(value), _outline(getattr(value, "__dict__", None), skipped, depth)
