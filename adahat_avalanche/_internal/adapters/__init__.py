"""What each of Avalanche's own plugins needs in order to work on a gated model.

Those plugins take a model to be one set of weights with one classifier. An `Adapter` stands between the
strategy and such a plugin. Importing a module here registers its adapters.
"""

from adahat_avalanche._internal.adapters import (  # noqa: F401
    class_means,
    distillation,
    evaluation,
    generative,
    gradient_memories,
    penalties,
    refused,
    replay,
    restarts,
)
