"""Model merging: adapt each task from the same starting network, and average the adaptations."""

import re
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.models import MultiHeadClassifier
from torch import Tensor, nn

from adahat_avalanche._internal.experiments.networks import shared_parameters


class Merge(SupervisedPlugin):
    """Between tasks the model holds the mean of the adapted networks, and each task's own head.

    Batch normalisation's statistics restart and are averaged with the weights, since they describe them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._start: dict[str, Tensor] = {}
        self._mean: dict[str, Tensor] = {}

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._mean = _copy_shared_state(strategy.model)
        self._start = self._start or self._mean
        strategy.model.load_state_dict(self._start, strict=False)
        strategy.optimizer.state.clear()  # Its moments would carry one task into the next.

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        adapted, share = strategy.model.state_dict(), 1 / (strategy.clock.train_exp_counter + 1)
        mean = {
            name: old.lerp(adapted[name], share)
            for name, old in self._mean.items()
            if old.is_floating_point()
        }
        strategy.model.load_state_dict(mean, strict=False)
        self._mean = {}

    def state_dict(self) -> dict[str, Tensor]:
        return self._start

    def load_state_dict(self, start: dict[str, Tensor]) -> None:
        self._start = start


class MergeAdapters(Merge):
    """`Merge`, with the weights of linear layers and convolutions adapted through LoRA.

    A task's adapters are folded into the weights first: the mean of products is not the product of means.
    """

    def __init__(self, rank: int) -> None:
        super().__init__()
        try:
            import peft
        except ImportError as error:
            raise ModuleNotFoundError(
                "lora_rank needs PEFT: pip install 'adahat-avalanche[lora]'."
            ) from error
        self._peft, self.rank = peft, rank

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        super().before_training_exp(strategy, *args, **kwargs)
        model, layers = strategy.model, _adaptable_layers(strategy.model)
        trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
        self._held = {layer.weight for layer in layers.values()}
        # A pattern, because PEFT would match a list of names by their endings.
        targets = "|".join(map(re.escape, layers))
        config = self._peft.LoraConfig(r=self.rank, lora_alpha=self.rank, target_modules=targets)
        self._lora = self._peft.LoraModel(model, config, "task")  # In place, and it freezes all else.
        group = strategy.optimizer.param_groups[0]
        self._enrolled = group["params"]
        group["params"] = [*self._enrolled, *(p for p in model.parameters() if p.requires_grad)]
        for parameter in trainable - self._held:
            parameter.requires_grad_()

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._lora.merge_and_unload()
        for weight in self._held:
            weight.requires_grad_()
        strategy.optimizer.param_groups[0]["params"] = self._enrolled
        strategy.optimizer.state.clear()
        super().after_training_exp(strategy, *args, **kwargs)


def _copy_shared_state(model: nn.Module) -> dict[str, Tensor]:
    heads = tuple(f"{name}." for name, part in model.named_modules() if isinstance(part, MultiHeadClassifier))
    return {name: tensor.clone() for name, tensor in model.state_dict().items() if not name.startswith(heads)}


def _adaptable_layers(model: nn.Module) -> dict[str, Any]:
    # No subclasses: attention reads its projection's weight without calling it, and so would skip an adapter.
    shared = shared_parameters(model)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d)
        and getattr(layer, "groups", 1) == 1  # PEFT cannot fold an adapter into a grouped convolution.
        and f"{name}.weight" in shared
    }
    if not layers:
        raise ValueError(
            "The network has no trainable linear layer or convolution for LoRA outside its heads. Unfreeze "
            "one, or leave lora_rank unset."
        )
    return layers
