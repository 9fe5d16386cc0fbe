"""Per-batch callbacks that go only to the plugins that implement them."""

from collections.abc import Callable
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.evaluation import GenericPluginMetric, PluginMetric
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate

from adahat_avalanche.progress_bars import paced


def _listens(listener: Any, event: str) -> bool:
    method = getattr(listener, event, None)
    if type(listener) is EvaluationPlugin and event not in vars(listener):
        return any(_listens(part, event) for part in [*listener.metrics, *listener.loggers])
    silent = [SupervisedPlugin, PluginMetric, BaseLogger]
    if getattr(listener, "_reset_at", "iteration") != "iteration" and event.startswith("before"):
        silent.append(GenericPluginMetric)  # All that it does before a batch is to reset.
    does_nothing = [getattr(base, event, None) for base in silent]
    return method is not None and getattr(method, "__func__", method) not in does_nothing


def _trigger(event: str) -> Callable[..., None]:
    def trigger(self: "LeanCallbacks", **kwargs: Any) -> None:
        if self._surveyed != self.plugins:
            self._surveyed, self._listeners = list(self.plugins), {}
        if event not in self._listeners:
            self._listeners[event] = [plugin for plugin in self.plugins if _listens(plugin, event)]
        for plugin in self._listeners[event]:
            getattr(plugin, event)(self, **kwargs)

    return trigger


class LeanCallbacks(SupervisedTemplate):
    """Avalanche's evaluator copies the experience at each callback, even one that no metric or logger
    implements. On a small network that is a tenth of the step."""

    _surveyed: list[Any] | None = None
    _listeners: dict[str, list[Any]]

    def training_epoch(self, **kwargs: Any) -> None:
        self._surveyed = None  # Metrics and loggers may have been added since the last one.
        with paced(self.evaluator):
            super().training_epoch(**kwargs)

    def eval_epoch(self, **kwargs: Any) -> None:
        self._surveyed = None
        with paced(self.evaluator):
            super().eval_epoch(**kwargs)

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
