"""A network bound to its plan: the forward pass under a task's gates."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from avalanche.models import DynamicModule
from torch import Tensor, nn

from adahat_avalanche.gating.heads import TaskHeads
from adahat_avalanche.gating.live_rows import live_rows
from adahat_avalanche.gating.plan import Layer, Plan
from adahat_avalanche.gating.pretrained import pretrained_norms
from adahat_avalanche.gating.quick_layers import QuickLayers
from adahat_avalanche.gating.single_call import large_layers
from adahat_avalanche.gating.substitution import Forwards, Slots, call, forwarding
from adahat_avalanche.gating.task_state import TaskState
from adahat_avalanche.gating.task_weights import task_weights
from adahat_avalanche.gating.tuning import gained, shifted


class Backbone:
    def __init__(self, net: nn.Module, plan: Plan, pretrained: list[str]) -> None:
        """Put a head per task in place of the network's classifier, which is its only edit."""
        self.net, self.plan = net, plan
        original = net.get_submodule(plan.head)
        self.heads = TaskHeads(original, plan.head)
        for module in list(net.modules()):
            for name, child in module._modules.items():
                if child is original:
                    module._modules[name] = self.heads
        for module in net.modules():
            if isinstance(module, DynamicModule):
                module._auto_adapt = False  # Avalanche would add heads whenever it evaluates.
        self.tensors = Slots(net, without=self.heads)
        self.pretrained_norms = pretrained_norms(net, pretrained)
        weighted = [layer for layer in plan.layers if f"{layer.name}.weight" == layer.weight]
        self._modules = {layer.weight: net.get_submodule(layer.name) for layer in weighted}
        self.quick_layers = QuickLayers(self._modules)
        self.quick = False
        self.large_layers = large_layers(net, plan, self.quick_layers.plain)

    @contextmanager
    def quick_kernels(self) -> Iterator[None]:
        """Within the block, some layers do the same arithmetic in a quicker way."""
        outer = self.quick
        try:
            self.quick = True
            yield
        finally:
            self.quick = outer

    def own_tensors(self) -> dict[str, Tensor]:
        """The network's tensors that belong to the task in training."""
        return {name: self.tensors[name] for name in self.plan.per_task}

    @torch.no_grad()
    def load_own(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.tensors[name].copy_(tensor)

    def run_gated(
        self, x: Tensor, task: int, units: Tensor, tuning: Tensor | None, narrowed: Forwards
    ) -> Tensor:
        """The task in training: soft or binary gates multiply the columns of the weights that read them."""
        gates = self.plan.by_gate(gained(units, tuning))
        weights, hooks = shifted(self.plan, self.tensors, tuning), []
        try:
            for layer in self.plan.layers:
                if layer.gate is not None and layer.gate_input:
                    # A hook, because PyTorch's fused transformer layer steps aside for one.
                    hook = partial(_gate_input, layer, gates[layer.gate])
                    hooks.append(self._modules[layer.weight].register_forward_pre_hook(hook))
                elif layer.gate is not None:
                    weights[layer.weight] = self.tensors[layer.weight] * layer.on_columns(gates[layer.gate])
            with self.tensors.evaluating(self.pretrained_norms):
                return self._run(x, task, weights, gates, narrowed)
        finally:
            for handle in hooks:
                handle.remove()

    def weights_of(self, state: TaskState, **options: Any) -> tuple[dict[str, Tensor], Tensor]:
        """Every tensor that a finished task runs on, and its gates. Nothing else can reach its logits."""
        shared = task_weights(self.plan, self.tensors, state.rows, state.units, state.tuning, **options)
        return shared | state.own.tensors(), gained(state.units, state.tuning)

    def narrowed(self, rows: Tensor, units: Tensor, learning: dict[str, Tensor] | None = None) -> Forwards:
        """Quick kernels for a task with these rows and units: a finished one, unless some are `learning`."""
        return self.quick_layers.narrowed(
            dict(self.plan.per_weight(rows, units, torch.logical_and)), learning
        )

    def run_finished(
        self,
        x: Tensor,
        task: int,
        weights: dict[str, Tensor],
        units: Tensor,
        narrowed: Forwards | None = None,
    ) -> Tensor:
        with self.tensors.evaluating():  # Replayed examples must not move its running statistics.
            return self._run(x, task, weights, self.plan.by_gate(units), narrowed or {})

    def features(self, x: Tensor, weights: dict[str, Tensor]) -> Tensor:
        """What the head reads when every gate is open."""
        read: list[Tensor] = []
        every_unit = torch.ones(self.plan.n_units, dtype=torch.bool, device=x.device)
        with self.heads.classifiers["0"].register_forward_pre_hook(lambda _, args: read.append(args[0])):
            self.run_finished(x, 0, weights, every_unit)
        return read[0].reshape(len(x), -1, self.heads.in_features).mean(1)

    def find_rows(self, x: Tensor, task: int, units: Tensor, tuning: Tensor | None) -> Tensor:
        def run(x: Tensor, weights: dict[str, Tensor]) -> Tensor:
            return self.run_finished(x.clone(), task, weights, gained(units, tuning))

        with torch.autocast(x.device.type, enabled=False):
            return live_rows(self.plan, self.tensors, units, tuning, x, run)

    def _run(
        self, x: Tensor, task: int, weights: dict[str, Tensor], gates: dict[str, Tensor], narrowed: Forwards
    ) -> Tensor:
        forwards = self.quick_layers.whole | narrowed if self.quick else narrowed
        try:
            self.heads.request.append((task, gates.get(self.plan.head_gate or "")))
            with self.tensors.holding(weights), forwarding(forwards):
                return self.heads.masked(call(self.net, x, task), task)
        finally:
            self.heads.request.clear()


def _gate_input(layer: Layer, gate: Tensor, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    x = args[0]
    if x.is_nested:  # From a transformer with a padding mask, in evaluation.
        return torch.nested.as_nested_tensor([part * layer.on_input(gate, part) for part in x.unbind()])
    return x * layer.on_input(gate, x)
