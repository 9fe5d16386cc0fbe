"""A table of what a gated network shares, and of what each task costs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from adahat_avalanche.equations import importance
from adahat_avalanche.gating.task_store import TaskStore


@dataclass(frozen=True)
class LayerSummary:
    name: str
    gate: str | None
    shape: tuple[int, ...]
    in_use: float
    """The share of its weights that finished tasks use."""
    keeps_every_row: bool
    """Whether every finished task needed all its rows, so that only its gate frees weights."""


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it, or read its fields."""

    layers: tuple[LayerSummary, ...]
    gates: dict[str, int]
    tasks: int
    shared_bytes: int
    gate_bytes: int
    """Per task: its gate embedding and live rows, and its gains and shifts if it is rationed."""
    copied_bytes: int
    """Per task: its normalisation layers, position embeddings and the like."""
    head_bytes: int
    """Per task: the largest head so far."""
    profile_bytes: int
    """Per task: the largest statistics so far, which only `infer_task` reads."""

    @property
    def task_bytes(self) -> int:
        return self.gate_bytes + self.copied_bytes + self.head_bytes + self.profile_bytes

    def __repr__(self) -> str:
        rows = [("layer", "gate", "size", "in use", "")]
        for layer in self.layers:
            size = "×".join(map(str, layer.shape))
            note = "keeps every row" if layer.keeps_every_row else ""
            rows.append((layer.name, layer.gate or "-", size, f"{layer.in_use:.1%}", note))
        a, b, c, d = (max(len(row[column]) for row in rows) for column in range(4))
        lines = [f"{r[0]:{a}}  {r[1]:{b}}  {r[2]:>{c}}  {r[3]:>{d}}  {r[4]}".rstrip() for r in rows]
        return "\n".join(
            [
                *lines,
                "",
                f"Gates: {len(self.gates)}, over {sum(self.gates.values()):,} units. Tasks: {self.tasks}.",
                f"Shared weights: {self.shared_bytes:,} bytes.",
                f"Each task: {self.task_bytes:,} bytes ({self.gate_bytes:,} of gates and rows, "
                f"{self.copied_bytes:,} of copied state, {self.head_bytes:,} of head, "
                f"{self.profile_bytes:,} of statistics).",
            ]
        )

    def __contains__(self, text: str) -> bool:
        return text in repr(self)


def summarize(model: TaskStore) -> Summary:
    plan, tensors = model.plan, model.backbone.tensors
    rows, units = model.usage()
    used: dict[str, Tensor] = dict(plan.per_weight(rows, units, importance))
    kept = [model.state_of(task).rows for task in model.tasks]
    always_kept = torch.stack(kept).all(0) if kept else torch.zeros_like(rows, dtype=torch.bool)
    layers = tuple(
        LayerSummary(
            layer.name,
            layer.gate,
            layer.shape,
            in_use=int(used[layer.weight].count_nonzero()) / math.prod(used[layer.weight].shape),
            keeps_every_row=bool(its_rows.all()),
        )
        for layer, its_rows in plan.by_layer(always_kept)
    )
    tunings = [model.state_of(task).tuning for task in model.tasks]
    tuning_bytes = max((tuning.nbytes for tuning in tunings if tuning is not None), default=0)
    heads = model.backbone.heads.classifiers.values()
    return Summary(
        layers,
        dict(plan.gates),
        tasks=len(kept),
        shared_bytes=sum(tensors[name].nbytes for name in used),
        gate_bytes=model.embedding.nbytes + always_kept.nbytes + tuning_bytes,
        copied_bytes=sum(tensors[name].nbytes for name in plan.per_task),
        head_bytes=max(sum(parameter.nbytes for parameter in head.parameters()) for head in heads),
        profile_bytes=max((sum(t.nbytes for t in p.buffers()) for p in model.profiles.values()), default=0),
    )
