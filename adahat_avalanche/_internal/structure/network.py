"""The user's network, with its plan: which tensors are whose, and a replica that runs on a task's."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from avalanche.models import DynamicModule, MultiTaskModule
from torch import Tensor, nn

from adahat_avalanche._internal.structure.heads import GROWING, class_dim, linear_name
from adahat_avalanche._internal.structure.plan import Axis, Layer, Plan
from adahat_avalanche._internal.structure.replica import Replica, named_tensors

_PLAIN = {bool, int, float, str}
_NO_SETTINGS = {"training", "out_features", "out_channels"}  # The last two follow the head's width.


class SharedNetwork:
    """Takes the network over. From now on it holds the task in training, and refuses to be called itself."""

    def __init__(self, net: nn.Module, plan: Plan) -> None:
        self.net, self.plan = net, plan
        # The layer that refuses calls: the head's linear layer, or else the whole network.
        self._last = "" if plan.head is None else linear_name(net, plan.head.name)
        self.head_names = [] if plan.head is None else [f"{self._last}.weight", f"{self._last}.bias"]
        classifier = plan.head and net.get_submodule(plan.head.name)
        self.head_grows = isinstance(classifier, GROWING)
        # A head that the user has frozen, while other layers train, keeps its values and its width.
        trained = [name for name, parameter in net.named_parameters() if parameter.requires_grad]
        self.head_is_fixed = bool(trained) and set(trained).isdisjoint(self.head_names)
        # Whether it is fitted to each task's classes, if the targets are class ids.
        has_logits = self.head_grows or (plan.head is not None and plan.head.output != "other")
        self.takes_class_ids = has_logits and not self.head_is_fixed
        self.masks_classes: bool = getattr(classifier, "masking", True)
        self.mask_value: float = getattr(classifier, "mask_value", -1000)
        self.first_width: int = getattr(classifier, "starting_out_features", 2)
        for module in net.modules():
            if isinstance(module, DynamicModule):
                module._auto_adapt = False  # Avalanche would add heads whenever it evaluates.
        if plan.head is not None:
            self._give_head_its_own_parameters()
        net.register_state_dict_pre_hook(_warn_if_saved_alone)
        vars(net.get_submodule(self._last))["forward"] = refuse_ungated_call

    @property
    def device(self) -> torch.device:
        return next(self.net.parameters()).device

    def new_zeros(self, *shape: int) -> Tensor:
        """Zeros with the type and device of the network's weights."""
        return next(self.net.parameters()).new_zeros(shape)

    def shared(self) -> dict[str, Tensor]:
        """The tensors that all tasks read: the plan's weights and biases, and the constant buffers."""
        own, head = set(self.plan.per_task), f"{self.plan.head_name}."
        tensors = named_tensors(self.net).items()
        return {name: tensor for name, tensor in tensors if name not in own and not name.startswith(head)}

    def per_task(self) -> dict[str, Tensor]:
        """The tensors, other than the head, that each task has a copy of."""
        tensors = named_tensors(self.net) if self.plan.per_task else {}
        return {name: tensors[name] for name in self.plan.per_task}

    def settings(self) -> dict[str, Any]:
        """The modules' numbers, flags and strings, such as a temperature that a plugin may anneal."""
        return {
            f"{name}.{key}": value
            for name, module in self.net.named_modules()
            for key, value in vars(module).items()
            if type(value) in _PLAIN and key not in _NO_SETTINGS
        }

    def head(self, width: int | None = None) -> dict[str, Tensor]:
        """The head's weight and bias, or their first `width` rows."""
        if self.plan.head is None:
            return {}
        linear: Any = self.net.get_submodule(self._last)
        rows = (p if width in (None, len(p)) else p[:width] for p in (linear.weight, linear.bias))
        return dict(zip(self.head_names, rows, strict=True))

    def resize_head(self, width: int) -> None:
        """Give the head `width` rows, and keep the values of those that it has."""
        linear = self.net.get_submodule(self._last)
        for name, old in zip(("weight", "bias"), self.head().values(), strict=True):
            if len(old) != width:
                values = old.new_zeros(width, *old.shape[1:])
                values[: len(old)] = old.detach()[:width]
                setattr(linear, name, nn.Parameter(values))
        _note_width(linear)

    def gated(
        self,
        tensors: Mapping[str, Tensor],
        by_name: Mapping[str, Tensor],
        layers: list[Layer],
        multiply: Any = torch.mul,
    ) -> dict[str, Tensor]:
        """The weights of these layers and of the head, with each column multiplied by its unit's gate."""
        head = self.plan.head
        products = {
            layer.weight: multiply(tensors[layer.weight], layer.on_columns(by_name[layer.gate]))
            for layer in layers
            if layer.gate is not None
        }
        if head is not None and head.gate is not None:
            weight, gate = tensors[self.head_names[0]], by_name[head.gate]
            products[self.head_names[0]] = weight * Axis(1, len(gate)).spread(gate, weight.shape)
        return products

    def replica(
        self, tensors: Mapping[str, Tensor], absent: Tensor | None, settings: Mapping[str, Any] | None = None
    ) -> Replica:
        """A callable replica on these tensors, in which the classes flagged `absent` get `mask_value`."""
        replica = Replica(self.net, tensors)
        for name, value in (settings or {}).items():
            module, _, key = name.rpartition(".")
            vars(replica.modules[module])[key] = value
        last, head = replica.modules[self._last], self.plan.head
        vars(last).pop("forward", None)
        if head is None:
            return replica
        _note_width(last)
        if absent is not None:
            shape = -1, *[1] * (last.weight.ndim - 2)
            vars(last)["forward"] = partial(_masked, last.forward, absent.view(shape), self.mask_value)
        if self.head_grows:
            only_head = partial(_call_only_head, last)
            vars(replica.modules[head.name]).update(forward=only_head, forward_single_task=only_head)
        if isinstance(root := replica.module, MultiTaskModule):
            vars(root)["max_class_label"] = len(last.weight)
        if absent is not None and head.output == "resizable":  # A ReLU after the head would undo its mask.
            vars(root)["forward"] = partial(_masked, root.forward, absent, self.mask_value)
        return replica

    def _give_head_its_own_parameters(self) -> None:
        """Every task's head is a plain weight and a bias, which no other layer reads."""
        linear: Any = self.net.get_submodule(self._last)
        if nn.utils.parametrize.is_parametrized(linear, "weight"):
            nn.utils.parametrize.remove_parametrizations(linear, "weight")
        elif "weight_g" in linear._parameters:
            nn.utils.remove_weight_norm(linear)
        if sum(p is linear.weight for _, p in self.net.named_parameters(remove_duplicate=False)) > 1:
            linear.weight = nn.Parameter(linear.weight.detach().clone())
        if linear.bias is None:
            linear.bias = nn.Parameter(linear.weight.new_zeros(len(linear.weight)), not self.head_is_fixed)


def is_taken_over(net: nn.Module) -> bool:
    return any(vars(module).get("forward") is refuse_ungated_call for module in net.modules())


def refuse_ungated_call(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "This network now belongs to a GatedModel, and its answers mean nothing without a task's gates. "
        "Call `strategy.model(x, task_labels)`, or get a task's network with `strategy.model.for_task(t)`."
    )


def _warn_if_saved_alone(net: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not prefix and is_taken_over(net):
        warnings.warn(
            "A gated network's own state_dict lacks its tasks' heads, gates and normalisation. Save "
            "`strategy.model.state_dict()`, or use `strategy.save`.",
            stacklevel=3,
        )


def _note_width(linear: Any) -> None:
    vars(linear)["out_features" if class_dim(linear) == -1 else "out_channels"] = len(linear.weight)


def _masked(
    forward: Callable[..., Tensor], absent: Tensor, value: float, *args: Any, **kwargs: Any
) -> Tensor:
    logits = forward(*args, **kwargs)
    return logits.masked_fill(absent.to(logits.device), value)


def _call_only_head(linear: nn.Module, x: Tensor, *task: Any, **task_by_name: Any) -> Tensor:
    return linear(torch.atleast_2d(x))  # A network that squeezes its features loses a batch of one.
