"""The base of the adapters whose plugins store training examples."""

from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any, ClassVar

import torch

from adahat_avalanche._internal.adapters import examples as stored
from adahat_avalanche._internal.adapters.adapter import Adapter
from adahat_avalanche._internal.adapters.stand_ins import StandIn
from adahat_avalanche._internal.model import GatedModel


class Memory(Adapter, ABC):
    """Each stored example has its task's label, so that it is replayed through that task, and can be dropped.

    Attributes:
        labels_in_batches: False if the plugin joins its examples to batches that may have no task labels.
        lacks_examples: Whether the plugin was loaded from a checkpoint that left its examples out.
    """

    guards = True
    labels_in_batches: ClassVar[bool] = True
    lacks_examples = False

    @abstractmethod
    def is_empty(self) -> bool: ...

    @abstractmethod
    def keep_only(self, tasks: Container[int]) -> None: ...

    @abstractmethod
    def examples(self) -> Any:
        """The examples, and what the plugin knows about them, as plain data."""

    @abstractmethod
    def restore_examples(self, state: Any) -> None: ...

    def labelled(self, strategy: Any) -> StandIn:
        """The strategy, with task labels in its experience."""
        dataset = stored.labelled(strategy.experience.dataset, self.task, self.labels_in_batches)
        return StandIn(strategy, experience=StandIn(strategy.experience, dataset=dataset))

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.plugin.after_training_exp(self.labelled(strategy), **kwargs)

    def get_ready(self) -> None:
        if self.lacks_examples:
            raise ValueError(
                f"{self.name} needs the examples that it had stored, and the checkpoint holds none. Write "
                "one with `strategy.save(path, examples=True)`, or go on with an empty buffer after "
                "`strategy.load(path, examples=False)`."
            )

    def forget(self, task: int) -> None:
        self.keep_only(self.model.tasks)

    def start_empty(self) -> None:
        self.keep_only(())
        self.lacks_examples = False

    def state(self, examples: bool) -> Any:
        return {
            "kept": super().state(examples),
            "examples": self.examples() if examples else None,
            "lacks_examples": self.lacks_examples or not (examples or self.is_empty()),
        }

    def restore(self, state: Any, device: torch.device) -> None:
        self.start_empty()
        super().restore(state["kept"], device)
        if state["examples"] is not None:
            self.restore_examples(state["examples"])
        self.lacks_examples = state["lacks_examples"]


class PolicyMemory(Memory):
    """For a plugin that has its examples in a `storage_policy`."""

    def __init__(self, plugin: Any, model: GatedModel) -> None:
        super().__init__(plugin, model)
        selection = getattr(plugin.storage_policy, "selection_strategy", None)
        extractor: Any = getattr(selection, "feature_extractor", None)
        if getattr(extractor, "model", None) is model.net:  # Herding would call it without gates.
            extractor.model = model

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super().after_training_exp(strategy, **kwargs)
        stored.order_groups(self.plugin.storage_policy)

    def is_empty(self) -> bool:
        return len(self.plugin.storage_policy.buffer) == 0

    def keep_only(self, tasks: Container[int]) -> None:
        stored.keep_in_policy(self.plugin.storage_policy, tasks)

    def examples(self) -> Any:
        return stored.policy_state(self.plugin.storage_policy)

    def restore_examples(self, state: Any) -> None:
        stored.restore_policy(self.plugin.storage_policy, state)


class ListMemory(Memory):
    """For a plugin that has a data set for each experience, in the list that `attribute` names."""

    attribute: ClassVar[str]

    @property
    def datasets(self) -> list[Any]:
        return getattr(self.plugin, self.attribute)

    def is_empty(self) -> bool:
        return not self.datasets

    def keep_only(self, tasks: Container[int]) -> None:
        self.datasets[:] = filter(len, [stored.of_tasks(dataset, tasks) for dataset in self.datasets])

    def examples(self) -> Any:
        return list(map(stored.dataset_state, self.datasets))

    def restore_examples(self, state: Any) -> None:
        self.datasets[:] = map(stored.dataset_from, state)
