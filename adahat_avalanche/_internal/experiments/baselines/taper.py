"""Our methods' taper, for a strategy that has no `Method`."""

from typing import Any

from avalanche.core import SupervisedPlugin

from adahat_avalanche._internal.methods.tapering import taper
from adahat_avalanche._internal.plugins.pace import Pace


class Taper(SupervisedPlugin):
    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._pace = Pace(strategy)

    def before_update(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        steps = len(strategy.dataloader) * strategy.train_epochs
        self._pace.scale(taper((strategy.clock.train_exp_iterations + 0.5) / steps))

    def after_update(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._pace.restore()
