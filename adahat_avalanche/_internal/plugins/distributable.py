"""The base of the plugins that work in a distributed run."""

from typing import Any

from avalanche.core import SupervisedPlugin


class DistributablePlugin(SupervisedPlugin):
    """Avalanche warns of a plugin that does not say so, and a subclass would not inherit the flag."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**{"supports_distributed": True} | kwargs)
