"""The plugins that train on stored examples: Replay, RAR, MIR and GSS."""

from collections.abc import Container
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.data_loader import ReplayDataLoader
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.training.plugins import GSS_greedyPlugin, MIRPlugin, RARPlugin, ReplayPlugin
from torch import Tensor
from torch.utils.data import StackDataset

from adahat_avalanche._internal.adapters.memory import Memory, PolicyMemory
from adahat_avalanche._internal.adapters.plain_data import to_plain
from adahat_avalanche._internal.adapters.stand_ins import SharedWeights, StandIn
from adahat_avalanche._internal.model import GatedModel
from adahat_avalanche._internal.plugins.routing import TrainingLabels
from adahat_avalanche._internal.randomness import preserved_randomness
from adahat_avalanche._internal.structure.calls import Call


class Replay(PolicyMemory, of=[ReplayPlugin]):
    labels_in_batches = False


class RAR(Replay, of=[RARPlugin]):
    def __init__(self, plugin: Any, model: GatedModel) -> None:
        super().__init__(plugin, model)
        if plugin.use_adversarial_replay:
            raise ValueError(
                f"{self.name} moves old examples towards the new classes that they would be mistaken for, "
                "but here an old example goes through its own task's head, which has no new classes. Pass "
                "`use_adversarial_replay=False` to replay them as they are."
            )

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._drop_loader()  # It would go on with the last task's buffer, which no checkpoint has.
        self.plugin.before_training_exp(strategy, **kwargs)

    def keep_only(self, tasks: Container[int]) -> None:
        super().keep_only(tasks)
        self._drop_loader()

    def _drop_loader(self) -> None:
        self.plugin.replay_loader = self.plugin.iter_replay = None


class MIR(PolicyMemory, of=[MIRPlugin]):
    kept = ("last_classes",)  # It does not replay the classes of the last experience's last batch.

    def __init__(self, plugin: Any, model: GatedModel) -> None:
        super().__init__(plugin, model)
        plugin.last_classes = []

    def shown(self, strategy: Any) -> dict[str, Any]:
        return {"model": SharedWeights(self.model)}

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.plugin.last_classes = strategy.mb_y.unique().tolist()
        super().after_training_exp(strategy, **kwargs)

    def keep_only(self, tasks: Container[int]) -> None:
        super().keep_only(tasks)
        self._rebuild_loader()

    def restore_examples(self, state: Any) -> None:
        super().restore_examples(state)
        self._rebuild_loader()

    def _rebuild_loader(self) -> None:
        """The plugin does that after an experience, even after one without examples."""
        nothing = StandIn(None, dataset=concat_datasets([]))
        classes = torch.tensor(self.plugin.last_classes)
        MIRPlugin.after_training_exp(self.plugin, StandIn(None, experience=nothing, mb_y=classes))


class GSS(Memory, of=[GSS_greedyPlugin]):
    """The plugin stores no task labels, so they are kept beside its targets, as `ext_mem_list_t`."""

    replaces = ("before_training_exp",)
    _COLUMNS = "ext_mem_list_x", "ext_mem_list_y", "ext_mem_list_t", "buffer_score"

    def __init__(self, plugin: Any, model: GatedModel) -> None:
        super().__init__(plugin, model)
        plugin.ext_mem_list_t = torch.zeros_like(plugin.ext_mem_list_y)

    def get_ready(self) -> None:
        super().get_ready()
        self.keep_only(self.model.known_train_tasks_labels)  # The last task may have been rolled back.

    def before_training_exp(
        self, strategy: Any, num_workers: int = 0, shuffle: bool = True, **_: Any
    ) -> None:
        if self.is_empty():
            return
        x, y, tasks, _scores = (column.cpu() for column in self.examples())
        data = strategy.adapted_dataset
        in_batches = getattr(getattr(data, "targets_task_labels", None), "use_in_getitem", False)
        labels = DataAttribute(tasks, "targets_task_labels", use_in_getitem=in_batches)
        with preserved_randomness():  # A batch's targets must all be tensors, or all be numbers.
            targets = y if isinstance(data[0][1], Tensor) else y.tolist()
        memory = AvalancheDataset([StackDataset(x, targets)], data_attributes=[labels])
        options = {"batch_size": strategy.train_mb_size, "num_workers": num_workers, "shuffle": shuffle}
        strategy.dataloader = ReplayDataLoader(data, memory, oversample_small_tasks=True, **options)

    def after_forward(self, strategy: Any, **kwargs: Any) -> None:
        # The plugin passes inputs to the model and targets to the criterion. With the labels as a second
        # column of the targets, it is the criterion that has all it takes to run the model.
        def criterion(x: Tensor, targets: Tensor) -> Tensor:
            return strategy._criterion(self.model(x, targets[:, 1]), targets[:, 0])

        plugin, x, y = self.plugin, strategy.mb_x, strategy.mb_y
        tasks = TrainingLabels(self.task, strategy).of_batch(self.model, Call((x,))).to(y)
        size = plugin.ext_mem_list_current_index or len(x)  # It compares with stored batches of this size.
        model = StandIn(SharedWeights(self.model), forward=lambda x: x)
        batch = {"mb_x": x[:size], "mb_y": torch.stack([y, tasks], 1)[:size]}
        plugin.ext_mem_list_y = torch.stack([plugin.ext_mem_list_y, plugin.ext_mem_list_t.to(y)], 1)
        try:
            plugin.after_forward(StandIn(strategy, model=model, _criterion=criterion, **batch), **kwargs)
        finally:
            plugin.ext_mem_list_y, plugin.ext_mem_list_t = plugin.ext_mem_list_y.unbind(1)

    def is_empty(self) -> bool:
        return self.plugin.ext_mem_list_current_index == 0

    def keep_only(self, tasks: Container[int]) -> None:
        columns = self.examples()
        places = [place for place, task in enumerate(columns[2].tolist()) if task in tasks]
        self.restore_examples([column[places] for column in columns])

    def examples(self) -> Any:
        count = self.plugin.ext_mem_list_current_index
        return [to_plain(getattr(self.plugin, name)[:count]) for name in self._COLUMNS]

    def restore_examples(self, state: Any) -> None:
        for name, column in zip(self._COLUMNS, state, strict=True):
            getattr(self.plugin, name).zero_()[: len(column)] = column
        self.plugin.ext_mem_list_current_index = len(state[0])
