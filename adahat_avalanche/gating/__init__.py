"""Gates for any network. Nothing here knows of a training loop."""

from adahat_avalanche.gating.model import GatedModel
from adahat_avalanche.gating.refusals import UnsupportedNetworkError

__all__ = ["GatedModel", "UnsupportedNetworkError"]
