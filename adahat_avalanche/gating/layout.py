"""The part of a `state_dict` that tells a fresh model what shape to take."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche.gating.classifier import can_be_head
from adahat_avalanche.gating.plan import Plan

STATE_FORMAT = 2


@dataclass(frozen=True)
class Layout:
    pretrained: list[str]
    plan: Plan | None  # None until the model has seen an input
    head_widths: dict[int, int]
    tasks: list[int]
    active_task: int | None

    def to_tensor(self) -> Tensor:
        """JSON as bytes, because tools that handle a `state_dict` expect tensors and nothing else."""
        fields = asdict(self) | {"head_widths": sorted(self.head_widths.items()), "format": STATE_FORMAT}
        return torch.frombuffer(bytearray(json.dumps(fields), "ascii"), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, encoded: Tensor) -> "Layout":
        fields = json.loads(bytes(encoded.tolist()))
        if fields.pop("format") > STATE_FORMAT:
            raise ValueError("This state was saved by a newer adahat-avalanche. Upgrade to load it.")
        plan = fields["plan"] and Plan.from_dict(fields["plan"])
        return cls(**fields | {"plan": plan, "head_widths": dict(fields["head_widths"])})

    def require_fit(
        self, net: nn.Module, its_plan: Plan | None, state: Mapping[str, Any], prefix: str
    ) -> None:
        """Raise before anything is loaded, unless `state` holds this network under `prefix`."""
        saved, own = (
            self._shapes(state, prefix),
            self._shapes(net.state_dict(prefix=prefix, keep_vars=True), prefix),
        )
        for name in own | saved:
            here, there = own.get(name, "missing"), saved.get(name, "missing")
            if here not in (None, there):
                raise _from_another_network(f"{name} is {there} there and {here} here")
        if self.plan is not None and not can_be_head(dict(net.named_modules()).get(self.plan.head)):
            raise _from_another_network(f"its head is {self.plan.head!r}, which is no classifier here")
        if its_plan not in (None, self.plan):
            raise _from_another_network("its gates are placed differently")

    def _shapes(self, state: Mapping[str, Any], prefix: str) -> dict[str, tuple[int, ...] | None]:
        """The shapes outside the head. A lazy parameter has none, and fits any."""
        heads = () if self.plan is None else f"{prefix}{self.plan.head}."
        return {
            key.removeprefix(prefix): None if nn.parameter.is_lazy(value) else tuple(value.shape)
            for key, value in state.items()
            if key.startswith(prefix) and not key.startswith(heads) and isinstance(value, Tensor)
        }


def _from_another_network(difference: str) -> ValueError:
    return ValueError(
        f"This state is from another network: {difference}. Load it into a freshly built copy of the "
        "network that it was saved from."
    )
