"""`Method`: what a task learns, and how it turns the shared weights into its own."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from adahat_avalanche._internal.structure.claims import Claims
from adahat_avalanche._internal.structure.plan import Plan

Tensors = Mapping[str, Tensor]
# A method gets the `TaskInTraining`. That class is built on this one, so it is not imported here.
TaskInTraining = Any


class Progress(NamedTuple):
    """How far a task's training has come. `batch` and `epoch` count from 1."""

    batch: int
    batches: int
    epoch: int
    epochs: int

    @property
    def steps(self) -> int:
        return self.batches * self.epochs

    @property
    def done(self) -> float:
        """The share of the task's steps that lies before the middle of this one."""
        return ((self.epoch - 1) * self.batches + min(self.batch, self.batches) - 0.5) / self.steps


class Method:
    """A way to fit many tasks into one network. Subclass it, and pass an instance to `GatedStrategy`.

    A task is a function from the shared weights to the weights that it runs on. The method says which
    function, and which weights the task claims. The library keeps claimed weights still, and shows a finished
    task no others.

    All that a task learns goes into its `state`, a dictionary of tensors. The method's own attributes are
    settings: numbers, strings and lists, which are saved with each task. As it is, this class gives the first
    task the whole network, and later ones only their heads and normalisation layers.
    """

    undecayed: ClassVar[tuple[str, ...]] = ()
    """The entries of the state that weight decay must skip."""

    fine_tunes: ClassVar[bool] = False
    """Whether a task on a pretrained network begins as that network. Its head then starts as a linear probe,
    and the steps of the head, of the normalisation layers and of what `sizes` names are kept short."""

    _by_name: ClassVar[dict[str, type[Method]]] = {}

    def begin(self, task: TaskInTraining) -> Tensors:
        """The state of a new task. Its `nn.Parameter`s are trained. It may redraw free shared weights.

        It is also called with the label -1 as `train` starts, if the model holds no state yet, for plugins
        that list the parameters only once.
        """
        return {}

    def resume(self, state: Tensors) -> Tensors:
        """The state with which a finished task trains on, from a copy of what `finish` returned."""
        return state

    def after_resume(self, task: TaskInTraining) -> None:
        """Runs once a returning task holds that state, and may edit it in the light of the shared weights."""

    def finish(self, task: TaskInTraining) -> Tensors:
        """What is stored of the task."""
        return task.state

    def carried_over(self, state: Tensors) -> Tensors:
        """The part of the trained state that stays in the model, as `task.state` for the next `begin`."""
        return state

    def weights(self, plan: Plan, shared: Tensors, state: Tensors, progress: Progress | None) -> Tensors:
        """The tensors that the task runs on in place of those in `shared`, by name. Edit neither argument.

        `progress` is None outside a training step.
        """
        return {}

    def gates(self, plan: Plan, state: Tensors, progress: Progress | None) -> Tensor | None:
        """How far each unit that a layer or the head reads is open, of shape (plan.n_units,). None is 1."""
        return None

    def gains(self, plan: Plan, state: Tensors) -> Tensor | None:
        """A further factor on each of those units, which `penalty` does not see."""
        return None

    def claims(self, plan: Plan, state: Tensors) -> Claims:
        """The shared weights that the task uses. It sees 0 in place of the others, which stay free."""
        return Claims.everything(plan)

    def penalty(self, task: TaskInTraining, gates: Tensor | None) -> Tensor | None:
        """A scalar that is added to the loss, times the strategy's `sparsity`. Rules get it as `sparsity`."""
        return None

    def before_step(self, state: Tensors, progress: Progress) -> None:
        """Runs before each step of the optimizer, and may edit the state's gradients."""

    def lr_factor(self, progress: Progress) -> float:
        """A factor on the learning rate of this step. It is not used if the optimizer has a scheduler."""
        return 1.0

    def own_step(self, state: Tensors, progress: Progress, pace: float) -> None:
        """Train part of the state without the user's optimizer, and set those gradients to None.

        `pace` is the learning rate as a share of its peak, by `lr_factor` or by the user's scheduler.
        """

    def after_step(self, state: Tensors) -> None:
        """Runs after each step of the optimizer, and may edit the state."""

    def step_factors(self, task: TaskInTraining, rates: Mapping[Tensor, float]) -> Mapping[Tensor, Tensor]:
        """Factors on the optimizer's update, by parameter. `rates` has each one's highest learning rate.

        Without an entry, a weight that another task claims gets 0, and any other 1. A factor above 0 on a
        claimed weight gives up the guarantee. A strategy that has a `rule` uses that instead.
        """
        return {}

    def sizes(self, task: TaskInTraining) -> Tensors:
        """For entries of the state that adapt pretrained numbers, how large those are, by the entry's name.

        Each step is then limited to a small share of that size. It may be infinite for some of the numbers.
        """
        return {}

    def reachable(self, task: TaskInTraining) -> Claims | None:
        """All that the task could come to claim, if it is less than everything. The rest is not computed."""
        return None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        taken = Method._by_name.get(cls.__name__)
        if taken and taken.__module__ != cls.__module__ and taken.__module__.startswith("adahat_avalanche."):
            raise TypeError(f"Tasks are saved under their method's name, and {cls.__name__} is taken.")
        Method._by_name[cls.__name__] = cls


Method._by_name["Method"] = Method


def to_config(method: Method) -> dict[str, Any]:
    """The method as plain data, from which `from_config` makes it again."""
    try:
        return {"name": type(method).__name__, "settings": json.loads(json.dumps(vars(method)))}
    except TypeError as error:
        raise ValueError(
            f"The attributes of {type(method).__name__} are saved with each task, so they must be numbers, "
            f"strings or lists ({error}). Keep tensors in the task's state."
        ) from error


def require_tensors(method: Method, step: str, returned: Any, among: Tensors | None = None) -> Tensors:
    """What one of a method's steps `returned`, if that is tensors by name, and by the names `among` those."""
    fits = isinstance(returned, Mapping) and all(isinstance(t, Tensor) for t in returned.values())
    if not fits or not returned.keys() <= (returned if among is None else among).keys():
        names = "" if among is None else f", under names such as {list(among)[:2]}"
        raise TypeError(f"{type(method).__name__}.{step} must return a dictionary of tensors{names}.")
    return returned


def unit_factors(method: Method, plan: Plan, state: Tensors, gates: Tensor | None) -> Tensor | None:
    gains = method.gains(plan, state)
    return gains if gates is None else gates if gains is None else gates * gains


def from_config(description: Mapping[str, Any]) -> Method:
    """Only a class that the program has defined can be named, so this runs no code from a file."""
    if description["name"] not in Method._by_name:
        raise ValueError(
            f"This state has a task of the method {description['name']}. Define or import that class first."
        )
    method = object.__new__(Method._by_name[description["name"]])
    vars(method).update(description["settings"])
    return method
