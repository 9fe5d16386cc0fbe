"""RationedHAT's method: each task gets a ration of the free units, and the use of all earlier ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise, takewhile

import torch
from torch import Tensor, nn

from adahat_avalanche._internal import equations
from adahat_avalanche._internal.methods.hard_attention import OPEN_EMBEDDING, HardAttention
from adahat_avalanche._internal.methods.tapering import Tapered
from adahat_avalanche._internal.protection.step_limits import size_of
from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.initialisation import redraw
from adahat_avalanche._internal.structure.plan import Plan
from adahat_avalanche._internal.tasks.method import Progress, Tensors
from adahat_avalanche._internal.tasks.training import TaskInTraining
from adahat_avalanche._internal.validation import number, whole_number

_HORIZON = 16  # Without a hint, each task leaves room for this many, itself included.
_LEAST_UNITS = 8  # Fewer carry too little of a task, and it is better that later tasks go without.
_GAIN_STEP = 16.0  # A gain or a shift is one number where a unit's weights are hundreds.
_HIGHEST_LR = 0.016  # No longer step takes a learning rate past this: SGD would diverge.
_FULL = 0.99  # The share of units in use from which a network counts as full.


@dataclass
class RationedAttention(HardAttention, Tapered):
    """HAT's gates, which start open on a task's ration and stay shut outside it.

    Beside HAT's state a task has `gains`, one for each gated unit, and `shifts`, one for each bias. They
    adapt the units whose weights it may not change. While it trains, its `ration` flags the units.

    Args:
        expected_tasks: A hint of how many tasks will come. More may come, and they still learn.
        plasticity: In a full network, a weight that n tasks use takes `plasticity / (n + plasticity)` of
            each update. With 0, a finished task never changes.
    """

    expected_tasks: int | None = None
    plasticity: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        Tapered.__post_init__(self)
        self.expected_tasks = whole_number().or_none().check("expected_tasks", self.expected_tasks)
        self.plasticity = number(at_least=0, at_most=1).check("plasticity", self.plasticity)

    def begin(self, task: TaskInTraining) -> Tensors:
        plan, zeros = task.plan, task.network.new_zeros
        ration = self._ration(plan, task.usage.units > 0, task.others)
        free = {name: ~used for name, used in task.usage.masks(plan).items() if name in task.trainable}
        redraw(plan, task.shared, free, ration)
        embedding = (zeros(plan.n_units) - equations.EMBEDDING_LIMIT).masked_fill(ration, OPEN_EMBEDDING)
        state = {
            "embedding": embedding,
            "gains": zeros(plan.n_units),
            "shifts": zeros(sum(plan.bias_sizes.values())),
        }
        learned = {name: nn.Parameter(tensor) for name, tensor in state.items()}
        return self.resume({**learned, **self._pretrained_units(task)})

    def resume(self, state: Tensors) -> Tensors:
        return {**super().resume(state), "ration": equations.binary_attention(state["embedding"])}

    def weights(self, plan: Plan, shared: Tensors, state: Tensors, progress: Progress | None) -> Tensors:
        shifts = state["shifts"].split_with_sizes(list(plan.bias_sizes.values()))
        biases = [shared[name] for name in plan.bias_sizes]
        return dict(zip(plan.bias_sizes, torch._foreach_add(biases, shifts), strict=True)) if biases else {}

    def gates(self, plan: Plan, state: Tensors, progress: Progress | None) -> Tensor | None:
        attention = super().gates(plan, state, progress)
        return None if attention is None else attention * state["ration"]

    def gains(self, plan: Plan, state: Tensors) -> Tensor | None:
        return 1 + state["gains"]

    def sizes(self, task: TaskInTraining) -> Tensors:
        if not (sizes := super().sizes(task)):
            return {}
        shifts = [
            torch.where(rows, size_of(task.shared[layer.bias]), math.inf)
            for layer, rows in task.plan.by_layer(task.pretrained.rows)
            if layer.bias is not None
        ]
        return {**sizes, "gains": sizes["embedding"], **({"shifts": torch.cat(shifts)} if shifts else {})}

    def reachable(self, task: TaskInTraining) -> Claims | None:
        ration = task.state["ration"]
        return Claims(task.reachable_rows(ration) | (task.usage.rows > 0), ration)

    def step_factors(self, task: TaskInTraining, rates: Mapping[Tensor, float]) -> Mapping[Tensor, Tensor]:
        factors = {}
        if self.plasticity and (task.usage.units > 0).sum() >= _FULL * task.plan.n_units:
            for name, count in task.usage.per_weight(task.plan).items():
                factors[task.shared[name]] = equations.adjustment_rate(count, 0, self.plasticity, epsilon=1)
        else:
            factors = {
                task.shared[name]: (~used).float() for name, used in task.usage.masks(task.plan).items()
            }
        for weight, longer in _longer_steps(task).items():
            limit = max(1, _HIGHEST_LR / rates[weight]) if rates.get(weight) else 1
            protection = factors.get(weight, torch.ones_like(longer))
            factors[weight] = torch.where(protection == 1, longer.clamp(max=limit), protection)
        return factors

    def _ration(self, plan: Plan, used: Tensor, finished: int) -> Tensor:
        """One flag for each gated unit, given those that `finished` tasks have `used`."""
        expected = self.expected_tasks
        tasks_left = _HORIZON if expected is None else max(1, expected - finished)
        # A layer's weights are rationed once its inputs are, so a gate after a wider one is shared whole.
        whole = {name for (_, before), (name, units) in pairwise(plan.gates.items()) if units < before}
        opened = used.clone()
        for place, (name, gate) in enumerate(plan.by_gate(opened).items()):
            free = (~gate).nonzero().flatten()
            share = 1 / tasks_left if finished else _first_share(plan, place, tasks_left)
            least = min(_LEAST_UNITS, len(free) / 3) if expected is None or not finished else 0
            # The same places in every gate, so that the gates along a shortcut agree.
            gate[free if name in whole else free[: math.ceil(max(least, round(share * len(free))))]] = True
            gate[0] |= ~gate.any()
        return opened


def _first_share(plan: Plan, place: int, tasks: int) -> float:
    """The share of a gate's units with which the first task freezes one task's share of the weights."""
    share = math.sqrt(1 / tasks)  # Of both the rows and the columns of a layer.
    raw = sum(layer.size for layer in takewhile(lambda layer: layer.gate is None, plan.layers))
    if place == 0 and raw:  # A unit that reads the raw input freezes all its columns.
        return min(share, sum(layer.size for layer in plan.layers) / tasks / raw)
    return share


def _longer_steps(task: TaskInTraining) -> dict[Tensor, Tensor]:
    """How many times as long the steps of free weights are, so that few move a unit as far as many would."""
    plan, state = task.plan, task.state
    opened = equations.binary_attention(state["embedding"])
    new, every = plan.by_gate(opened & (task.usage.units == 0)), plan.by_gate(opened)
    longer = {}
    for layer, used_rows in plan.by_layer(task.usage.rows > 0):
        if layer.gate is not None and not layer.is_table:
            # The share of each row's columns that are open and free.
            share = torch.where(used_rows, new[layer.gate].float().mean(), every[layer.gate].float().mean())
            longer[task.shared[layer.weight]] = layer.on_rows(share).rsqrt()
    if plan.head is not None and plan.head.gate is not None:
        longer[task.network.head()[task.network.head_names[0]]] = every[plan.head.gate].float().mean().rsqrt()
    if not task.pretrained.rows.any():  # Pretrained units are close to right already.
        longer |= {state[name]: state[name].new_tensor(_GAIN_STEP) for name in ("gains", "shifts")}
    return longer
