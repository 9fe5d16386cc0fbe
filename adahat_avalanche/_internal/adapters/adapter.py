"""`Adapter`: all that the strategies know about one of Avalanche's plugins."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch

from adahat_avalanche._internal.adapters.plain_data import from_plain, to_plain
from adahat_avalanche._internal.adapters.stand_ins import StandIn
from adahat_avalanche._internal.model import GatedModel

ATTRIBUTE = "_adapter"  # On the plugin, so that the two last equally long.
_REGISTRY: dict[type, type[Adapter]] = {}


class Adapter:
    """Subclass it with `of=[SomePlugin]`. A method named after a callback runs in place of the plugin's.

    The constructor raises a `ValueError` if the plugin has no meaning on this model.

    Attributes:
        kept: The plugin's attributes that a checkpoint keeps.
        replaces: The callbacks at which the plugin's own code does not run at all.
        guards: Whether the plugin's only job is to keep earlier tasks from being forgotten.
        task: The label of the task that is being trained, or has just been.
    """

    kept: ClassVar[tuple[str, ...]] = ()
    replaces: ClassVar[tuple[str, ...]] = ()
    guards: bool = False
    task: int

    def __init_subclass__(cls, of: list[type] | None = None) -> None:
        _REGISTRY.update(dict.fromkeys(of or [], cls))

    def __init__(self, plugin: Any, model: GatedModel) -> None:
        self.plugin, self.model, self.name = plugin, model, type(plugin).__name__
        stock: Any = stock_class(plugin)
        for event in self.replaces:
            if getattr(type(plugin), event) is not getattr(stock, event):
                raise ValueError(
                    f"{self.name} overrides `{event}`, which would not run: this strategy does that part of "
                    f"{stock.__name__}'s work itself, task by task. Put your code in a plugin of its own."
                )

    def shown(self, strategy: Any) -> dict[str, Any]:
        """What the plugin sees in place of the strategy's attributes of these names."""
        return {}

    def get_ready(self) -> None:
        """Runs as `train` starts, and raises a `ValueError` if the plugin cannot go on."""

    def forget(self, task: int) -> None:
        """Drop what the plugin holds of a task that the model has just forgotten."""

    def state(self, examples: bool) -> Any:
        """What a checkpoint keeps, as plain data. It has training examples only if `examples`."""
        return {name: to_plain(getattr(self.plugin, name)) for name in self.kept}

    def restore(self, state: Any, device: torch.device) -> None:
        vars(self.plugin).update(from_plain(state, device))

    def lost(self) -> list[str]:
        """The names of the plugin, or of its parts, that now have state which no checkpoint keeps."""
        return []

    def warn_if_idle(self) -> None:
        """Say once that the plugin guards what cannot change. Runs when a task is ready for its steps."""
        model, transaction = self.model, self.model.store.version.transaction
        is_new = model.tasks and model.active_task not in model.tasks
        if self.guards and is_new and transaction is not None and not transaction.moves_claimed:
            self.guards = False
            warnings.warn(
                f"{self.name} runs, but has nothing to guard: this strategy lets no finished task change. "
                "Leave it out to save time, or use AdaHAT, under which finished tasks move.",
                stacklevel=2,
            )

    def run(self, event: str, strategy: Any, /, **kwargs: Any) -> None:
        if self.model.active_task is not None:
            self.task = self.model.active_task
        shown = self.shown(strategy)
        callback = getattr(self, event, None) or getattr(self.plugin, event)
        callback(StandIn(strategy, **shown) if shown else strategy, **kwargs)


def stock_class(plugin: Any) -> type | None:
    """The class by which the plugin has an adapter: its own, or its nearest base that has one."""
    return next((kind for kind in type(plugin).__mro__ if kind in _REGISTRY), None)


def adapter_of(plugin: Any, model: GatedModel) -> Adapter | None:
    if (kind := stock_class(plugin)) is None:
        return None
    adapter = vars(plugin).get(ATTRIBUTE)
    if adapter is None or adapter.model is not model or adapter.plugin is not plugin:
        adapter = vars(plugin)[ATTRIBUTE] = _REGISTRY[kind](plugin, model)
    model.forget_listeners.add(adapter)
    return adapter


def adapters_of(strategy: Any) -> list[Adapter]:
    return [adapter for plugin in strategy.plugins if (adapter := adapter_of(plugin, strategy.model))]


def callback_of(plugin: Any, model: GatedModel, event: str) -> Callable[..., Any] | None:
    """What is to run for the plugin at this event, if anything."""
    adapter, own = adapter_of(plugin, model), getattr(plugin, event, None)
    if adapter is not None and (own is not None or hasattr(adapter, event)):
        return partial(adapter.run, event)
    return own
