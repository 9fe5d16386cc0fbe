"""HAT's sparsity penalty."""

import math
from typing import Any

from avalanche.core import SupervisedPlugin

from adahat_avalanche.arguments import require_between
from adahat_avalanche.equations import free_unit_shares, network_sparsity
from adahat_avalanche.plugins.task_gates import TaskGatesPlugin


class MaskRegularizationPlugin(SupervisedPlugin):
    """Eq. 5: adds `sparsity` times R (Eq. 6) to the loss, so that a task leaves free units to later ones.

    Args:
        sparsity: The paper's c.
    """

    def __init__(self, sparsity: float = 0.1) -> None:
        super().__init__()
        require_between("sparsity", sparsity, 0, math.inf)
        self.sparsity = sparsity

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        TaskGatesPlugin.join(strategy)

    before_eval = before_training

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        _, units = strategy.model.usage()
        self._weighted_shares = self.sparsity * free_unit_shares(units)

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        strategy.loss += network_sparsity(strategy.model.gates(), self._weighted_shares)
