"""AdaHAT and the HAT family as drop-in Avalanche strategies."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so that `adahat --help` need not
# wait for PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
