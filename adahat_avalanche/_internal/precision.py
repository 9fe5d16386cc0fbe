"""Autocast and loss scaling for an Avalanche strategy."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from adahat_avalanche._internal.structure.calls import map_tensors
from adahat_avalanche._internal.validation import one_of

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _at_precision(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def wrapped(self: MixedPrecision, *args: Any, **kwargs: Any) -> Any:
        if self.precision == "fp32":
            return forward(self, *args, **kwargs)
        with self.autocast():
            output = forward(self, *args, **kwargs)
        return map_tensors(lambda t: t.float() if t.dtype is _DTYPES[self.precision] else t, output)

    vars(wrapped)["at_precision"] = True
    return wrapped


class MixedPrecision(SupervisedTemplate):
    """A base class that runs a strategy's `forward`, a subclass's too, at `precision`: fp32, bf16 or fp16."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls.forward, "at_precision"):
            cls.forward = _at_precision(cls.forward)

    def __init__(self, *, precision: str = "fp32", **kwargs: Any) -> None:
        self.precision = one_of(*_DTYPES).check("precision", precision)
        super().__init__(**kwargs)
        self.loss_scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, _DTYPES[self.precision], enabled=self.precision != "fp32")

    def _before_training(self, **kwargs: Any) -> None:
        # A scaler that was stopped within a step refuses to make another.
        state = self.loss_scaler.state_dict()
        scaler = torch.amp.GradScaler(self.device.type, enabled=self.loss_scaler.is_enabled())
        scaler.load_state_dict(state)
        self.loss_scaler = scaler
        super()._before_training(**kwargs)

    def backward(self) -> None:
        if not self.loss_scaler.is_enabled():
            return super().backward()
        # Between here and the step, gradients are the true ones: plugins clip them, and batches add to them.
        scale = self._loss_scale()
        self._multiply_gradients(scale)
        (self.loss * scale).backward(retain_graph=self.retain_graph)
        self._multiply_gradients(1 / scale)

    def optimizer_step(self) -> None:
        if not self.loss_scaler.is_enabled():
            return super().optimizer_step()
        self._multiply_gradients(self._loss_scale())
        self.loss_scaler.unscale_(self.optimizer)  # Which looks for an overflow, to skip the step.
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()

    def _loss_scale(self) -> Tensor:
        return self.loss_scaler.scale(torch.ones((), device=self.device))

    def _multiply_gradients(self, factor: Tensor) -> None:
        for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
            if parameter.grad is not None:
                parameter.grad *= factor
