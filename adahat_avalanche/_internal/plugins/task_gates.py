"""HAT's gates, as a plugin for any Avalanche strategy."""

from typing import Any

from adahat_avalanche._internal.methods import HardAttention
from adahat_avalanche._internal.plugins.tasks import TaskPlugin


class TaskGatesPlugin(TaskPlugin):
    """Learns each task's gates (Eq. 1) with HAT's annealing and gradient compensation, and stores them.

    It wraps `strategy.model` in a `GatedModel` if it is not one. The paper's other plugins add it to a
    strategy that lacks it; add it yourself to set `s_max`.

    Args:
        s_max: The scale that the gates reach at the end of each epoch.
    """

    def __init__(self, s_max: float = 400.0) -> None:
        super().__init__(HardAttention(s_max))


def join_task_gates(strategy: Any) -> None:
    """Add the plugin to a strategy that has nothing to take its model through the tasks."""
    if not any(isinstance(plugin, TaskPlugin) for plugin in strategy.plugins):
        plugin = TaskGatesPlugin()
        strategy.plugins = [plugin, *strategy.plugins]  # A new list: Avalanche is walking the old one.
        (plugin.before_training if strategy.is_training else plugin.before_eval)(strategy)
