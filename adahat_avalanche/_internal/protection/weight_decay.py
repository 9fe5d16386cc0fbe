"""Weight decay that obeys the adjustment rates.

An optimizer adds its decay after the gradient is scaled, and Adam then amplifies it to a full step. So
for the length of each step the optimizer's decay is switched off, and applied here.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_COUPLED = {"SGD", "Adam", "NAdam", "RAdam", "Adamax", "RMSprop", "Adagrad", "Adadelta", "ASGD"}
_DECOUPLED = {"AdamW", "Adafactor", "Muon"}


class WeightDecay:
    """Takes an optimizer's decay over for one step at a time. The `exempt` parameters get none."""

    def __init__(self, optimizer: Optimizer, exempt: Iterable[Tensor]) -> None:
        self._optimizer, self._exempt = optimizer, set(exempt)
        kinds = {kind.__name__ for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.")}
        self.understood = bool(kinds & (_COUPLED | _DECOUPLED))
        self._decoupled = bool(kinds & _DECOUPLED)
        self._suspended: list[tuple[dict[str, Any], float]] = []

    @property
    def in_use(self) -> bool:
        return any(group.get("weight_decay") for group in self._optimizer.param_groups)

    def take_over(self, rates: Mapping[Tensor, Tensor]) -> None:
        """Apply this step's decay. Call it before the gradients are scaled by their rates."""
        for group in self._optimizer.param_groups if self.understood else []:
            if decay := group.get("weight_decay"):
                self._suspended.append((group, decay))
                group["weight_decay"] = 0.0
                for parameter in group["params"]:
                    if parameter.grad is not None and parameter not in self._exempt:
                        self._decay(parameter, group, decay, rates.get(parameter))

    def hand_back(self) -> None:
        for group, decay in self._suspended:
            group["weight_decay"] = decay
        self._suspended = []

    def _decay(self, parameter: Any, group: dict[str, Any], decay: float, rate: Tensor | None) -> None:
        pull = parameter.detach()
        if rate is not None:
            # A shared weight behind a closed gate is not this task's to decay: it is an earlier task's,
            # or a free one that would shrink to 0 before a later task could use it.
            pull = pull * parameter.grad.sign().abs_()
        if self._decoupled or group.get("decoupled_weight_decay"):
            parameter.detach().sub_(
                pull if rate is None else pull.mul_(rate), alpha=float(group["lr"]) * decay
            )
        else:
            parameter.grad.add_(pull, alpha=-decay if group.get("maximize") else decay)
