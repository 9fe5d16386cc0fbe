"""A table of what a gated network shares, and of what each task costs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from adahat_avalanche._internal.structure.calls import tensors_in
from adahat_avalanche._internal.tasks.store import TaskStore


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
    pretrained: tuple[str, ...]
    """The parts whose weights are kept as they came, where "" is the whole network."""
    shared_bytes: int
    carried_bytes: int
    """Once: what the method keeps for the next task to start from. Prediction does not need it."""
    gate_bytes: int
    """Per task: the largest state that a method has stored so far, such as gates and live rows."""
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
        pretrained = ", ".join(name or "the whole network" for name in self.pretrained) or "nothing"
        carried = f"Kept for the next task to start from: {self.carried_bytes:,} bytes."
        return "\n".join(
            [
                *lines,
                "",
                f"Gates: {len(self.gates)}, over {sum(self.gates.values()):,} units. Tasks: {self.tasks}.",
                f"Pretrained: {pretrained}.",
                f"Shared weights: {self.shared_bytes:,} bytes.",
                *([carried] if self.carried_bytes > self.task_bytes else []),  # Less is not worth a line.
                f"Each task: {self.task_bytes:,} bytes ({self.gate_bytes:,} of its method's state, "
                f"{self.copied_bytes:,} of copied state, {self.head_bytes:,} of head, "
                f"{self.profile_bytes:,} of statistics).",
            ]
        )

    def __contains__(self, text: str) -> bool:
        return text in repr(self)


def summarize(store: TaskStore) -> Summary:
    network, plan, version = store.network, store.network.plan, store.version
    tasks, shared = list(version.finished.values()), network.shared()
    used = store.usage_of(tasks).masks(plan)
    kept = [task.claims(network).rows for task in tasks]
    always_kept = torch.stack(kept).all(0) if kept else torch.zeros(sum(plan.row_counts), dtype=torch.bool)
    layers = tuple(
        LayerSummary(
            layer.name,
            layer.gate,
            layer.shape,
            in_use=int(used[layer.weight].count_nonzero()) / used[layer.weight].numel(),
            keeps_every_row=bool(its_rows.all()),
        )
        for layer, its_rows in plan.by_layer(always_kept)
    )
    return Summary(
        layers,
        dict(plan.gates),
        tasks=len(tasks),
        pretrained=tuple(store.pretrained),
        shared_bytes=_most_bytes([[shared[name] for name in plan.shared]]),
        carried_bytes=_most_bytes([store.method_state.tensors()]),
        gate_bytes=_most_bytes(task.state for task in tasks),
        copied_bytes=_most_bytes([network.per_task()]),
        head_bytes=_most_bytes([task.own[name] for name in network.head_names] for task in tasks),
        profile_bytes=_most_bytes(task.profile for task in tasks),
    )


def _most_bytes(groups: Iterable[Any]) -> int:
    return max((sum(tensor.nbytes for tensor in tensors_in(group)) for group in groups), default=0)
