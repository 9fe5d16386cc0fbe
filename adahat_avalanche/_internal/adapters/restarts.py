"""The plugins that start each experience from the first weights. Here that means the free ones."""

from typing import Any, ClassVar

import torch
from avalanche.training.plugins import FromScratchTrainingPlugin, GDumbPlugin

from adahat_avalanche._internal.adapters.adapter import Adapter
from adahat_avalanche._internal.adapters.examples import order_groups
from adahat_avalanche._internal.adapters.memory import PolicyMemory
from adahat_avalanche._internal.adapters.plain_data import to_plain
from adahat_avalanche._internal.adapters.stand_ins import SharedWeights
from adahat_avalanche._internal.model import GatedModel


class FromScratch(Adapter, of=[FromScratchTrainingPlugin]):
    """A task's head, its gates and the optimizer's state are new in any case."""

    kept = ("initial_weights",)
    replaces: ClassVar[tuple[str, ...]] = "before_training", "before_training_exp"

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if self.plugin.initial_weights is None and self.model.has_gates:
            weights = SharedWeights(self.model).named_parameters()
            self.plugin.initial_weights = {name: to_plain(weight) for name, weight in weights}

    @torch.no_grad()
    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        for name, weight in SharedWeights(self.model).named_parameters():
            weight.copy_(self.plugin.initial_weights[name])
        self.model.store.revert_claimed_weights()


class GDumb(PolicyMemory, FromScratch, of=[GDumbPlugin]):
    """Each task learns from the buffer alone. The plugin would also replace the model, with all its tasks."""

    guards = False
    replaces = *FromScratch.replaces, "before_train_dataset_adaptation", "before_eval_dataset_adaptation"

    def __init__(self, plugin: Any, model: GatedModel) -> None:
        super().__init__(plugin, model)
        plugin.initial_weights = None

    def get_ready(self) -> None:
        super().get_ready()
        self.keep_only(self.model.known_train_tasks_labels)  # The last task may have been rolled back.

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        pass

    before_eval_dataset_adaptation = before_train_dataset_adaptation

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self.plugin.after_train_dataset_adaptation(self.labelled(strategy), **kwargs)
        strategy.adapted_dataset.collate_fn = (
            strategy.experience.dataset.collate_fn
        )  # No checkpoint holds it.
        order_groups(self.plugin.storage_policy)
