"""What the three plugins share: following a strategy from task to task, and checkpoints."""

import copy
from abc import abstractmethod
from typing import Any, ClassVar

from avalanche.core import SupervisedPlugin
from avalanche.training import JointTraining

from adahat_avalanche._internal.diagnostics.samples import Sampler, observing


class DiagnosticPlugin[Record](SupervisedPlugin):
    """Notes what only training can show. Testing all tasks is left to `measure`, so that its cost, which
    grows with their number, is paid only when someone asks."""

    _saved: ClassVar[tuple[str, ...]]
    """The attributes in which a subclass keeps its notes."""

    def __init__(self, *samplers: Sampler) -> None:
        super().__init__()
        self._samplers = samplers
        self._earlier: list[int] = []
        self._latest: list[int] = []  # One task, unless training is joint.

    def measure(self, strategy: Any) -> list[Record]:
        """A record for each task so far, under the strategy's present weights. It changes nothing."""
        if not self._latest:
            raise RuntimeError(
                f"This {type(self).__name__} has seen no training. Put it in the strategy's `plugins`, and "
                "train first."
            )
        with observing(strategy.model):
            return [self._record(strategy, task) for task in [*self._earlier, *self._latest]]

    def before_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        # A task is taken to end only here, as the next begins and before the model adapts to that. By now
        # every plugin has consolidated it, whatever their order, and an online stream has no more pieces.
        experiences = strategy._experiences if isinstance(strategy, JointTraining) else [strategy.experience]
        coming = [_task_of(experience) for experience in experiences]
        if coming == self._latest:
            return
        for sampler in self._samplers:
            for task in coming:
                sampler.require(task)
        ended = self._latest
        self._earlier = [task for task in [*self._earlier, *ended] if task not in coming]
        self._latest = coming
        with observing(strategy.model):
            self._switch(strategy, ended)

    def state_dict(self) -> dict[str, Any]:
        notes = {name: getattr(self, name) for name in ("_earlier", "_latest", *self._saved)}
        return {"sampling": self._sampling(), "notes": copy.deepcopy(notes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["sampling"] != self._sampling():
            raise ValueError(
                f"This {type(self).__name__} has {self._sampling()}, and the saved one had "
                f"{state['sampling']}. Build it as that one was."
            )
        for name, notes in copy.deepcopy(state["notes"]).items():
            setattr(self, name, notes)

    @abstractmethod
    def _switch(self, strategy: Any, ended: list[int]) -> None:
        """The weights are still those with which the `ended` tasks were learned."""

    @abstractmethod
    def _record(self, strategy: Any, task: int) -> Record: ...

    def _sampling(self) -> str:
        return f"sample_size={self._samplers[0].size}, seed={self._samplers[0].seed}"


def _task_of(experience: Any) -> int:
    whole = getattr(experience, "origin_experience", experience)  # An online stream cuts a task up.
    if whole is None:
        raise ValueError("This online stream blends its tasks, and the diagnostics need one after another.")
    return int(whole.current_experience)
