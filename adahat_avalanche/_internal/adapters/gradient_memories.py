"""The plugins that keep a step from raising the loss on stored examples: GEM and A-GEM."""

from collections.abc import Container
from typing import Any

from avalanche.benchmarks.utils.data_loader import GroupBalancedInfiniteDataLoader
from avalanche.training.plugins import AGEMPlugin, GEMPlugin

from adahat_avalanche._internal.adapters.memory import ListMemory, Memory
from adahat_avalanche._internal.adapters.plain_data import from_plain, to_plain
from adahat_avalanche._internal.adapters.stand_ins import SharedWeights, StandIn


class GEM(Memory, of=[GEMPlugin]):
    _COLUMNS = "memory_x", "memory_y", "memory_tid"

    def shown(self, strategy: Any) -> dict[str, Any]:
        # It expects a memory for each experience that the clock has counted.
        clock = StandIn(strategy.clock, train_exp_counter=len(self.plugin.memory_x))
        return {"model": SharedWeights(self.model), "clock": clock}

    def is_empty(self) -> bool:
        return not self.plugin.memory_x

    def keep_only(self, tasks: Container[int]) -> None:
        numbers = [number for number, labels in self.plugin.memory_tid.items() if int(labels[0]) in tasks]
        for name in self._COLUMNS:
            column = getattr(self.plugin, name)
            setattr(self.plugin, name, dict(enumerate(column[number] for number in numbers)))

    def examples(self) -> Any:
        return {name: to_plain(getattr(self.plugin, name)) for name in self._COLUMNS}

    def restore_examples(self, state: Any) -> None:
        vars(self.plugin).update(from_plain(state))


class AGEM(ListMemory, of=[AGEMPlugin]):
    attribute = "buffers"

    def shown(self, strategy: Any) -> dict[str, Any]:
        return {"model": SharedWeights(self.model)}

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        plugin = self.plugin
        if plugin.buffers and plugin.buffer_dataloader is None:
            size, collate = plugin.sample_size // len(plugin.buffers), strategy.adapted_dataset.collate_fn
            plugin.buffers[
                0
            ].collate_fn = collate  # No checkpoint holds it, and the loader takes the first's.
            plugin.buffer_dataloader = GroupBalancedInfiniteDataLoader(plugin.buffers, batch_size=size)
            plugin.buffer_dliter = iter(plugin.buffer_dataloader)
        plugin.before_training_exp(strategy, **kwargs)

    def keep_only(self, tasks: Container[int]) -> None:
        super().keep_only(tasks)
        self.plugin.buffer_dataloader, self.plugin.buffer_dliter = None, iter([])
