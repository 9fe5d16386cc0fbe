"""The built-in methods, one to a file. Importing one is what lets a checkpoint name it."""

from adahat_avalanche._internal.methods.hard_attention import HardAttention
from adahat_avalanche._internal.methods.iterative_pruning import IterativePruning
from adahat_avalanche._internal.methods.rationed_attention import RationedAttention
from adahat_avalanche._internal.methods.sparse_attention import SparseAttention
from adahat_avalanche._internal.methods.supermasks import SupermasksInSuperposition
from adahat_avalanche._internal.methods.winning_subnetworks import WinningSubnetworks

__all__ = [
    "HardAttention",
    "IterativePruning",
    "RationedAttention",
    "SparseAttention",
    "SupermasksInSuperposition",
    "WinningSubnetworks",
]
