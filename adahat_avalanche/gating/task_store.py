"""The life of a task in a gated network: begun, then finished or abandoned."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche.equations import EMBEDDING_LIMIT, attention, binary_attention, importance
from adahat_avalanche.gating.backbone import Backbone
from adahat_avalanche.gating.fresh import redraw
from adahat_avalanche.gating.heads import TaskHeads
from adahat_avalanche.gating.inspection import inspect
from adahat_avalanche.gating.per_task import PerTask, Tally
from adahat_avalanche.gating.plan import Plan
from adahat_avalanche.gating.pretrained import OPEN_EMBEDDING, pretrained_flags, submodule_names
from adahat_avalanche.gating.ration import Ration
from adahat_avalanche.gating.settled import Settled
from adahat_avalanche.gating.starting_point import StartingPoint
from adahat_avalanche.gating.substitution import Forwards, device_of
from adahat_avalanche.gating.task_state import Copies, TaskState
from adahat_avalanche.gating.tuning import tuning_size
from adahat_avalanche.randomness import preserved_randomness


class TaskStore(nn.Module):
    """The state behind `GatedModel`.

    The task in training works on the network's own tensors, which the user's optimizer holds. When it
    finishes, whatever is not shared is copied out of the optimizer's reach.
    """

    # Both are there only while a rationed task is in training.
    ration: Tensor | None
    tuning: nn.Parameter | None

    def __init__(self, net: nn.Module, head: str | None, pretrained: bool | Iterable[str]) -> None:
        super().__init__()
        if isinstance(compiled := getattr(net, "_orig_mod", None), nn.Module):
            warnings.warn("A gated network runs without torch.compile.", stacklevel=3)
            net = compiled
        if any(isinstance(module, TaskHeads) for module in net.modules()):
            raise ValueError(
                "This network is already gated. Pass `strategy.model` to go on with its tasks, or build a "
                "new network to start afresh."
            )
        self.net = net
        self.pretrained = submodule_names(net, pretrained)
        self.embedding = nn.Parameter(torch.empty(0))
        self.register_buffer("ration", None)
        self.register_parameter("tuning", None)
        self.finished = PerTask()
        self.origin = Copies({})  # The own tensors before any task. Pretrained ones start every task.
        self.pretrained_weights = Copies({})  # Kept only once a rule may move them.
        self.profiles = PerTask()
        self.active_task: int | None = None
        self.scale = 400.0  # s of Eq. 1, which training anneals
        self.step_gates: Tensor | None = None  # The soft gates of the step under way, computed once.
        self.settled: Settled | None = None  # Held during training only.
        self.narrowed: Forwards = {}  # Quick kernels for the task in training.
        self._start: StartingPoint | None = None
        self.tally = Tally()
        self._chosen_head = head
        self._backbone: Backbone | None = None

    @property
    def has_gates(self) -> bool:
        return self._backbone is not None

    @property
    def backbone(self) -> Backbone:
        if self._backbone is None:
            raise RuntimeError("This model has seen no input yet. Train it, or give it an `example_input`.")
        return self._backbone

    @property
    def plan(self) -> Plan:
        return self.backbone.plan

    @property
    def tasks(self) -> list[int]:
        """The labels of the finished tasks, in the order in which they first came."""
        return list(map(int, self.finished))

    def place_gates(self, example_input: Tensor) -> None:
        """Discover the network's structure from a batch of inputs, or refuse the network."""
        if not isinstance(example_input, Tensor) or example_input.ndim == 0 or len(example_input) == 0:
            raise ValueError("example_input must be a tensor that holds a batch of at least one input.")
        with preserved_randomness():
            self._adopt(inspect(self.net, example_input.to(device_of(self.net)), self._chosen_head))

    def _adopt(self, plan: Plan) -> None:
        self._backbone = Backbone(self.net, plan, self.pretrained)
        self.embedding.data = self.backbone.heads.replaced[0].new_zeros(plan.n_units)
        self.update_heads()

    def state_of(self, task: int) -> Any:
        if str(task) not in self.finished:
            raise ValueError(
                f"Task {task} has not been trained; the trained tasks are {self.tasks}. Train it with a "
                "HAT strategy, or with a TaskGatesPlugin in another strategy."
            )
        return self.finished[str(task)]

    def gates(self) -> Tensor:
        """The soft gates of the task in training, over all gated units."""
        if self.step_gates is not None:
            return self.step_gates
        gates = attention(self.embedding, self.scale)
        return gates if self.ration is None else gates * self.ration

    def units(self, task: int) -> Tensor:
        """A task's binary gates, over all gated units."""
        return binary_attention(self.embedding) if task == self.active_task else self.state_of(task).units

    def pretrained_flags(self) -> tuple[Tensor, Tensor]:
        return pretrained_flags(self.plan, self.pretrained, self.embedding.device)

    def keep_pretrained_weights(self) -> None:
        """Copy them before they first move, so that `forget` can put them back."""
        if not self.pretrained_weights.tensors():
            masks = self.plan.per_weight(*self.pretrained_flags(), torch.logical_and)
            self.pretrained_weights = Copies({n: self.backbone.tensors[n] for n, mask in masks if mask.any()})

    def usage(self) -> tuple[Tensor, Tensor]:
        """How many tasks other than the one in training use each row, and each gated unit."""
        states: list[Any] = list(self.finished.values())
        counts = self.tally.of(states, without=getattr(self.finished, str(self.active_task), None))
        rows, units = self.pretrained_flags()
        counts = torch.cat([rows, units]) + counts.to(rows.device)
        return counts[: len(rows)], counts[len(rows) :]

    @torch.no_grad()
    def begin_task(self, task: int, classes: Iterable[int], ration: Ration | None = None) -> None:
        """Make `task` the one in training: a new one, or one that returns and trains on.

        A new task with a `ration` may use those units only, and learns a tuning too.
        """
        if self.active_task not in (None, task):
            raise RuntimeError(f"Task {self.active_task} is still in training. Call `finish_task` first.")
        self.settled = self.settled or Settled(self.backbone)
        self._start, self.narrowed = StartingPoint(self, task, self.settled), {}
        if not self.known_train_tasks_labels:
            self.origin = Copies(self.backbone.own_tensors())
        if self.active_task is None and str(task) in self.finished:
            self._take_up(self.state_of(task))
        elif self.active_task is None:
            if ration is None:
                self._draw_embedding()
            else:
                self._open(ration)
            self.backbone.heads.renew(task, self.backbone.heads.starting_out_features)
        self.backbone.heads.grow(task, sorted(classes))
        self.active_task = task
        self.update_heads()

    def _take_up(self, state: TaskState) -> None:
        self.embedding.copy_(state.embedding)
        self.backbone.load_own(state.own.tensors())
        if state.tuning is not None:
            self.ration, self.tuning = state.units, nn.Parameter(state.tuning.clone())

    def _open(self, ration: Ration) -> None:
        self.embedding.copy_(torch.where(ration.units, OPEN_EMBEDDING, -EMBEDDING_LIMIT))
        self._hold_ration(ration.units)
        counts = self.plan.per_weight(*self.usage(), importance)
        free = {name: count == 0 for name, count in counts if name in ration.trained}
        redraw(self.plan, self.backbone.tensors, free, ration.units)

    def _hold_ration(self, ration: Tensor | None) -> None:
        self.ration = ration
        self.tuning = (
            None if ration is None else nn.Parameter(self.embedding.new_zeros(tuning_size(self.plan)))
        )

    def _draw_embedding(self) -> None:
        self.embedding.normal_()
        for gate in self.plan.by_gate(self.embedding).values():
            gate.mul_(gate.max().sign())  # A narrow gate may be drawn all shut, and nothing would pass.
        _, pretrained = self.pretrained_flags()
        self.embedding.masked_fill_(pretrained, OPEN_EMBEDDING)

    def finish_task(self, x: Tensor) -> None:
        """Binarise the gates of the task in training and store it. `x` is any real batch of inputs."""
        task = self.active_task
        if task is None:
            raise RuntimeError("No task is in training. Call `begin_task` first.")
        if self.settled is None or self._start is None:  # It was loaded in the middle of its training.
            self.begin_task(task, self.backbone.heads.classes(task).nonzero().flatten().tolist() or [0])
        self._require_sound(task)
        with preserved_randomness():
            rows = self.backbone.find_rows(x, task, self.units(task), self.tuning)
        self.finished[str(task)] = TaskState(self.embedding, rows, self.tuning, self.backbone.own_tensors())
        self.state_of(task).no_input = x.new_empty(0, *x.shape[1:])
        self._hold_ration(None)
        if self.pretrained:
            self.backbone.load_own(self.origin.tensors())
        self.active_task = None
        self._end_training()

    def abandon_task(self) -> None:
        """Return to the state in which the task in training began."""
        if self._start is None:
            raise RuntimeError("No task has begun on this model. Call `begin_task` first.")
        self._start.restore(self)
        self._end_training()

    def _end_training(self) -> None:
        self._start, self.narrowed = None, {}
        self.update_heads()
        self.settle()

    def settle(self) -> None:
        """Take what finished tasks depend on, as it is now, to be what it must stay."""
        self.settled = Settled(self.backbone) if self.has_gates else None

    def restore_weights_in_use(self) -> None:
        """Undo any change, since `settle`, to what tasks other than the one in training use."""
        if self.settled is not None:
            self.settled.restore(*self.usage())
            active = getattr(self.backbone.heads.classifiers, str(self.active_task), None)
            self.settled.restore_heads(but=[] if active is None else list(active.parameters()))

    def _require_sound(self, task: int) -> None:
        head = self.backbone.heads.classifiers[str(task)]
        trained = [*self.parameters(recurse=False), *head.parameters()]
        trained += [tensor for tensor in self.backbone.tensors.values() if isinstance(tensor, nn.Parameter)]
        if not all(tensor.detach().sum(dtype=torch.float32).isfinite() for tensor in trained):
            self.abandon_task()
            raise FloatingPointError(
                f"Task {task} ended with weights that are not finite. The model is as it was before this "
                "task. Lower the learning rate, or clip the gradients."
            )
        if edited := self.settled and self.settled.edited_constants():
            self.abandon_task()
            raise RuntimeError(
                f"Training task {task} changed {', '.join(edited)}, which all tasks share and which did not "
                "change on the example input. The model is as it was before this task. Give GatedModel an "
                "`example_input` that changes them, or keep them constant."
            )

    def update_heads(self) -> None:
        self.step_gates = None
        heads = self.backbone.heads
        heads.update(self.active_task)
        known = set(self.tasks if self.active_task is None else [*self.tasks, self.active_task])
        self.known_train_tasks_labels = heads.known_train_tasks_labels = known
        self.max_class_label = heads.widest

    def __getstate__(self) -> dict[str, Any]:
        # A copy is not in training, and a step's gates are part of a graph, which cannot be copied.
        return super().__getstate__() | {"step_gates": None, "settled": None, "_start": None}
