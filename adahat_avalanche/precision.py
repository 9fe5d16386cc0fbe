"""Autocast and loss scaling for an Avalanche strategy."""

from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class MixedPrecision(SupervisedTemplate):
    """A base class that runs a strategy's forward passes at `precision`: fp32, bf16 or fp16."""

    def __init__(self, *, precision: str = "fp32", **kwargs: Any) -> None:
        if precision not in _DTYPES:
            raise ValueError(f"precision must be one of {', '.join(_DTYPES)}, not {precision!r}.")
        super().__init__(**kwargs)
        self.precision = precision
        self.loss_scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")

    def forward(self) -> Tensor:
        if self.precision == "fp32":
            return self.logits()
        with self.autocast():
            return self.logits().float()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, _DTYPES[self.precision], enabled=self.precision != "fp32")

    def logits(self) -> Tensor:
        """The forward pass itself."""
        return super().forward()

    def backward(self) -> None:
        self.loss_scaler.scale(self.loss).backward(retain_graph=self.retain_graph)
        # Every plugin that follows, clipping or scaling, sees the true gradients.
        self.loss_scaler.unscale_(self.optimizer)

    def optimizer_step(self) -> None:
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()
