"""The fast data path, for any Avalanche strategy."""

from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.templates.base_sgd import BaseSGDTemplate

from adahat_avalanche.data import accelerate


class FastDataPlugin(SupervisedPlugin):
    """Serves whole batches from MNIST, CIFAR and tensor data sets, with the stock loader's values and order.

    Data that it does not recognise, and a loader that the strategy or another plugin makes, are left alone.
    """

    def after_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        _accelerate_next_loader(strategy, "make_train_dataloader")

    def after_eval_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        _accelerate_next_loader(strategy, "make_eval_dataloader")


def _accelerate_next_loader(strategy: Any, method: str) -> None:
    # By the next callback another plugin may have installed its loader, and that can be of the stock type.
    # So the swap happens within the one call that makes the stock loader, whatever the plugins' order.
    make_stock = getattr(strategy, method)
    if getattr(make_stock, "__func__", None) is not getattr(BaseSGDTemplate, method):
        return

    def make_fast(**kwargs: Any) -> None:
        delattr(strategy, method)
        make_stock(**kwargs)
        strategy.dataloader = accelerate(strategy.dataloader)

    setattr(strategy, method, make_fast)
