"""The built-in methods, one to a file. Importing one is what lets a checkpoint name it."""

from adahat_avalanche.methods.hard_attention import HardAttention
from adahat_avalanche.methods.rationed_attention import RationedAttention

__all__ = ["HardAttention", "RationedAttention"]
