"""Count how often the host waits for a device, and how many operators it dispatches, while a task trains."""

import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager

import torch
from avalanche.core import SupervisedPlugin
from torch.utils._python_dispatch import TorchDispatchMode


class Counting(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.counts, self._scope = Counter(), ExitStack()

    @contextmanager
    def attached_to(self, strategy):
        strategy.plugins.append(self)
        try:
            with self._scope:
                yield self
        finally:
            strategy.plugins.remove(self)


class WaitCounter(Counting):
    """By their line of code, over whole epochs: with the loading of batches, and what ends an epoch."""

    def before_training_epoch(self, strategy, **kwargs):
        on_cuda = strategy.device.type == "cuda"
        self._scope.enter_context(self._on_cuda() if on_cuda else self._on_simulated_device())

    def after_training_epoch(self, strategy, **kwargs):
        self._scope.close()

    @contextmanager
    def _on_cuda(self):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.counts.update(f"{w.filename}:{w.lineno}" for w in caught if "called a synchr" in str(w.message))

    @contextmanager
    def _on_simulated_device(self):
        from second_device import syncs

        syncs.clear()
        yield
        self.counts.update(syncs)


class OperatorCounter(Counting):
    """By name, within steps. A view does no work, and an operator on a list of tensors counts once."""

    def before_training_iteration(self, strategy, **kwargs):
        self._scope.enter_context(_Tally(self.counts))

    def after_training_iteration(self, strategy, **kwargs):
        self._scope.close()


class _Tally(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten" and not operator.is_view:
            self._counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **kwargs or {})
