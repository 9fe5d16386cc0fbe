"""The rivals that mask single weights. They share our core, so they take any network and forget nothing."""

from typing import Any

from adahat_avalanche._internal.gated_strategy import GatedStrategy
from adahat_avalanche._internal.methods import IterativePruning, SupermasksInSuperposition, WinningSubnetworks
from adahat_avalanche._internal.signatures import passes_on

_preset = passes_on(GatedStrategy, but=("method", "rule", "s_max", "sparsity"))


class WSN(GatedStrategy):
    @_preset
    def __init__(
        self, *, density: float = 0.3, score_size: float = 0.01, taper: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(method=WinningSubnetworks(density, score_size, taper=taper), **kwargs)


class SupSup(GatedStrategy):
    @_preset
    def __init__(self, *, density: float = 0.1, taper: bool = True, **kwargs: Any) -> None:
        super().__init__(method=SupermasksInSuperposition(density, taper=taper), **kwargs)


class PackNet(GatedStrategy):
    @_preset
    def __init__(self, *, keep: float = 0.05, taper: bool = False, **kwargs: Any) -> None:
        super().__init__(method=IterativePruning(keep, taper=taper), **kwargs)
