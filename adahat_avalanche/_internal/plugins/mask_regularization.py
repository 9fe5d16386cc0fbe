"""HAT's sparsity penalty."""

from typing import Any

from adahat_avalanche._internal.plugins.distributable import DistributablePlugin
from adahat_avalanche._internal.plugins.task_gates import join_task_gates
from adahat_avalanche._internal.validation import number


class MaskRegularizationPlugin(DistributablePlugin):
    """Eq. 5: adds `sparsity` times the method's penalty to the loss.

    Under HAT that is R (Eq. 6), so that a task leaves free units to later ones.

    Args:
        sparsity: The paper's c.
    """

    def __init__(self, sparsity: float = 0.1) -> None:
        super().__init__()
        self.sparsity = number(at_least=0).check("sparsity", sparsity)

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        join_task_gates(strategy)

    before_eval = before_training

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        if (penalty := strategy.model.router.step.penalty) is not None:
            strategy.loss = strategy.loss.add(penalty, alpha=self.sparsity)
