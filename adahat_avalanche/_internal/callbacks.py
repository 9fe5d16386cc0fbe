"""Callbacks that go through a plugin's adapter, and for each batch only to plugins that implement them."""

from collections.abc import Callable
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.evaluation import GenericPluginMetric, PluginMetric
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import BaseTemplate, SupervisedTemplate

from adahat_avalanche._internal.adapters.adapter import adapter_of, callback_of


def _listens(listener: Any, event: str) -> bool:
    method = getattr(listener, event, None)
    if type(listener) is EvaluationPlugin and event not in vars(listener):
        return any(_listens(part, event) for part in [*listener.metrics, *listener.loggers])
    silent = [SupervisedPlugin, PluginMetric, BaseLogger]
    if getattr(listener, "_reset_at", "iteration") != "iteration" and event.startswith("before"):
        silent.append(GenericPluginMetric)  # All that it does before a batch is to reset.
    does_nothing = [getattr(base, event, None) for base in silent]
    return method is not None and getattr(method, "__func__", method) not in does_nothing


def _batch_callbacks(strategy: Any, event: str) -> list[Any]:
    plugins, model = strategy.plugins, strategy.model
    heard = (p for p in plugins if _listens(p, event) or hasattr(adapter_of(p, model), event))
    return [callback_of(plugin, model, event) for plugin in heard]


def _trigger_all(event: str) -> Callable[..., None]:
    def trigger(self: Any, **kwargs: Any) -> None:
        for plugin in self.plugins:
            if callback := callback_of(plugin, self.model, event):
                callback(self, **kwargs)

    return trigger


def _trigger(event: str) -> Callable[..., None]:
    def trigger(self: LeanCallbacks, **kwargs: Any) -> None:
        if self._surveyed != self.plugins:
            self._surveyed, self._listeners = list(self.plugins), {}
        if event not in self._listeners:
            self._listeners[event] = _batch_callbacks(self, event)
        for callback in self._listeners[event]:
            callback(self, **kwargs)

    return trigger


class _OuterCallbacks(BaseTemplate):
    """Comes after Avalanche's other templates, which do work of their own before they pass these on."""

    _before_training = _trigger_all("before_training")
    _before_training_exp = _trigger_all("before_training_exp")
    _after_training_exp = _trigger_all("after_training_exp")
    _before_eval = _trigger_all("before_eval")


class LeanCallbacks(SupervisedTemplate, _OuterCallbacks):
    """Avalanche's evaluator copies the experience at each callback, even one that no metric or logger
    implements. On a small network that is a twentieth of a run."""

    _surveyed: list[Any] | None = None
    _listeners: dict[str, list[Any]]

    def training_epoch(self, **kwargs: Any) -> None:
        self._surveyed = None  # Metrics and loggers may have been added since the last one.
        super().training_epoch(**kwargs)

    def eval_epoch(self, **kwargs: Any) -> None:
        self._surveyed = None
        super().eval_epoch(**kwargs)

    _before_train_dataset_adaptation = _trigger_all("before_train_dataset_adaptation")
    _after_train_dataset_adaptation = _trigger_all("after_train_dataset_adaptation")
    _before_eval_dataset_adaptation = _trigger_all("before_eval_dataset_adaptation")
    _before_training_iteration = _trigger("before_training_iteration")
    _before_forward = _trigger("before_forward")
    _after_forward = _trigger("after_forward")
    _before_backward = _trigger("before_backward")
    _after_backward = _trigger("after_backward")
    _before_update = _trigger("before_update")
    _after_update = _trigger("after_update")
    _after_training_iteration = _trigger("after_training_iteration")
    _before_eval_iteration = _trigger("before_eval_iteration")
    _before_eval_forward = _trigger("before_eval_forward")
    _after_eval_forward = _trigger("after_eval_forward")
    _after_eval_iteration = _trigger("after_eval_iteration")


# Avalanche gives every template one, which would skip a strategy class that the user mixes in.
del _OuterCallbacks.__init__, LeanCallbacks.__init__
