"""Send the calls of a model, and of its network's methods and layers, to whoever knows their task."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from avalanche.models import DynamicModule, MultiTaskModule
from torch import nn

from adahat_avalanche._internal.structure.calls import Call

NO_LABEL = "no label"


class _Loop(threading.local):
    router: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Loop, ()


class RoutedModule(MultiTaskModule):
    """Stands in for the network `net`. A call goes to this thread's router, or else to `answer`."""

    net: nn.Module

    def __init__(self) -> None:
        DynamicModule.__init__(self)  # What `MultiTaskModule` would set is derived from the tasks.
        self._loop = _Loop()

    @contextmanager
    def routed_by(self, router: Any) -> Iterator[None]:
        """Within the block, `router(model, call, task_labels)` answers this thread's calls.

        A strategy's loop has one, since there the current batch says which task a call means.
        """
        outer = self.router
        try:
            self._loop.router = router
            yield
        finally:
            self._loop.router = outer

    @property
    def router(self) -> Any:
        return self._loop.router

    def __getattr__(self, name: str) -> Any:
        """The network's own attributes, for a script that takes `strategy.model` to be the network."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "net" or not hasattr(self.net, name):
                raise
        value = getattr(self.net, name)
        if isinstance(value, MethodType):
            return partial(self._call_part, name)
        if isinstance(value, nn.Module) and self.router is not None:
            # The same module in all but its calls, which would otherwise have no gates.
            calls = {"__call__": staticmethod(partial(self._call_part, name))}
            view: Any = object.__new__(type(type(value).__name__, (type(value),), calls))
            view.__dict__ = vars(value)
            return view
        return value

    def __getitem__(self, index: Any) -> Any:
        return self.net[index]  # type: ignore[index]

    def _call_part(self, name: str, /, *args: Any, task_labels: Any = NO_LABEL, **kwargs: Any) -> Any:
        call = Call(args, kwargs, name)
        if not self.has_gates or not call.tensors:  # It has no batch to compute on.
            return getattr(self.net, name)(*args, **kwargs)
        return self._route(call, task_labels)

    def _route(self, call: Call, task_labels: Any) -> Any:
        return self.router(self, call, task_labels) if self.router else self.answer(call, task_labels)
