"""The fast data path, for any Avalanche strategy."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.benchmarks.utils.data_loader import ReplayDataLoader
from avalanche.training.plugins import EWCPlugin
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.base_sgd import BaseSGDTemplate

from adahat_avalanche._internal.data import NOTHING_KEPT, Caps, FastLoader, accelerate, fetched_in_batches
from adahat_avalanche._internal.plugins.distributable import DistributablePlugin
from adahat_avalanche._internal.validation import number

_SMALL_PIECE = 32  # Taking an online stream's piece apart costs as much as fetching this many examples.


class FastDataPlugin(DistributablePlugin):
    """Serves whole batches, with the stock loader's values and order, and does deterministic work once.

    Data that it does not recognise is left alone. So is a loader that the strategy or another plugin makes,
    except for Avalanche's replay. Of several such plugins in a strategy, the last one acts.

    Args:
        memory: The most bytes of decoded and transformed inputs to keep in main memory while `train` runs.
        device_memory: The most bytes of inputs to keep on the strategy's device, if that is not the CPU.
    """

    caps = Caps()
    # Holding a loader holds what it keeps. The strategy holds the one that it trains on. While `train`
    # runs, this holds those of its evaluations.
    _evaluated: dict[Any, Any] | None = None

    def __init__(self, memory: float = Caps.host, device_memory: float = Caps.device) -> None:
        super().__init__()
        size = number(at_least=0)
        self.caps = Caps(size.check("memory", memory), size.check("device_memory", device_memory))

    def before_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._evaluated = {}

    def after_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._evaluated = None

    # By the next callback another plugin may have installed its loader, and that can be of the stock type.
    # So each swap happens within one call of the strategy's own method, whatever the plugins' order.

    def after_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self._acts_in(strategy):
            self._evaluated = {}  # The new experience comes first to the memory.
            _wrap_next_stock_call(strategy, BaseSGDTemplate.make_train_dataloader, self._make_loader)
            for plugin in strategy.plugins:
                _wrap_next_stock_call(plugin, EWCPlugin.compute_importances, _measure_on_batches)

    def before_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self._acts_in(strategy) and not strategy._stop_training:
            _wrap_next_call(strategy, "training_epoch", self._run_epoch)

    def after_eval_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self._acts_in(strategy):
            _wrap_next_stock_call(strategy, BaseSGDTemplate.make_eval_dataloader, self._make_loader)
            _wrap_next_call(strategy, "eval_epoch", self._run_epoch)

    def _acts_in(self, strategy: Any) -> bool:
        last_first = (plugin for plugin in reversed(strategy.plugins) if isinstance(plugin, FastDataPlugin))
        return next(last_first, self) is self

    def _make_loader(self, make_stock: Any, **kwargs: Any) -> None:
        make_stock(**kwargs)
        strategy = make_stock.__self__
        if (
            isinstance(strategy.experience, OnlineCLExperience)
            and len(strategy.adapted_dataset) <= _SMALL_PIECE
        ):
            return
        caps = NOTHING_KEPT if self._evaluated is None else self.caps  # Only within `train` is it read again.
        strategy.dataloader = accelerate(strategy.dataloader, caps)

    def _run_epoch(self, run: Any, **kwargs: Any) -> Any:
        strategy = run.__self__
        if type(strategy.dataloader) is ReplayDataLoader and len(strategy.dataloader) > 1:
            strategy.dataloader = accelerate(strategy.dataloader, self.caps)
        loader = strategy.dataloader
        # A subclass that unpacks batches in its own way may need them on the host.
        only_moves = type(strategy)._unpack_minibatch is SupervisedTemplate._unpack_minibatch
        with loader.on(strategy.device) if isinstance(loader, FastLoader) and only_moves else nullcontext():
            result = run(**kwargs)
        if self._evaluated is not None and not strategy.is_training:
            self._evaluated[_name_of(strategy.experience)] = loader
        return result


def _name_of(experience: Any) -> Any:
    """Avalanche makes an experience anew each time that its stream is read, and hides its number."""
    with suppress(AssertionError, AttributeError):  # One that was made by hand may have no stream.
        return (logged := experience.logging()).origin_stream.name, logged.current_experience
    return None


def _measure_on_batches(
    measure: Any, model: Any, criterion: Any, optimizer: Any, dataset: Any, *args: Any, **kwargs: Any
) -> Any:
    """EWC builds a loader of its own for one more pass over each task."""
    return measure(model, criterion, optimizer, fetched_in_batches(dataset), *args, **kwargs)


def _wrap_next_stock_call(owner: object, stock: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """If `owner` has the method `stock`, and no version of its own, send its next call through `wrapper`."""
    if getattr(getattr(owner, stock.__name__, None), "__func__", None) is stock:
        _wrap_next_call(owner, stock.__name__, wrapper)


def _wrap_next_call(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
    vars(owner).setdefault(method, partial(_call_once, owner, method, wrapper))


def _call_once(owner: object, method: str, wrapper: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    delattr(owner, method)
    return wrapper(getattr(owner, method), *args, **kwargs)
