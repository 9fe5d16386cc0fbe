"""The fast data path, for any Avalanche strategy."""

from collections.abc import Callable
from functools import partial
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EWCPlugin
from avalanche.training.templates.base_sgd import BaseSGDTemplate

from adahat_avalanche.data import accelerate, fetched_in_batches


class FastDataPlugin(SupervisedPlugin):
    """Serves whole batches from MNIST, CIFAR and tensor data sets, with the stock loader's values and order.

    Data that it does not recognise, and a loader that the strategy or another plugin makes, are left alone.
    """

    # By the next callback another plugin may have installed its loader, and that can be of the stock type.
    # So the swap happens within the one call that makes the stock loader, whatever the plugins' order.

    def after_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        _wrap_next_call(strategy, BaseSGDTemplate.make_train_dataloader, _make_fast_loader)
        for plugin in strategy.plugins:
            _wrap_next_call(plugin, EWCPlugin.compute_importances, _measure_on_batches)

    def after_eval_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        _wrap_next_call(strategy, BaseSGDTemplate.make_eval_dataloader, _make_fast_loader)


def _make_fast_loader(make_stock: Any, **kwargs: Any) -> None:
    make_stock(**kwargs)
    strategy = make_stock.__self__
    strategy.dataloader = accelerate(strategy.dataloader)


def _measure_on_batches(
    measure: Any, model: Any, criterion: Any, optimizer: Any, dataset: Any, *args: Any, **kwargs: Any
) -> Any:
    """EWC builds a loader of its own for one more pass over each task."""
    return measure(model, criterion, optimizer, fetched_in_batches(dataset), *args, **kwargs)


def _wrap_next_call(owner: object, stock: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """If `owner` has the method `stock`, and no version of its own, send its next call through `wrapper`."""
    if getattr(getattr(owner, stock.__name__, None), "__func__", None) is stock:
        setattr(owner, stock.__name__, partial(_call_once, owner, stock.__name__, wrapper))


def _call_once(owner: object, method: str, wrapper: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    delattr(owner, method)
    return wrapper(getattr(owner, method), *args, **kwargs)
