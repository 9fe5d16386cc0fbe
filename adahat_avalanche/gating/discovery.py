"""Run an example through a network, and see which weights read which activations."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from adahat_avalanche.gating.classifier import entrance
from adahat_avalanche.gating.layer_kinds import KINDS, Reading, hand_written, tensors_in
from adahat_avalanche.gating.plan import Axis, Layer, Plan
from adahat_avalanche.gating.rehearsal import Rehearsal

# These take their values from the first operand, and only a shape or a type from the second.
_LIKE_ANOTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_REORDERING = {"permute", "transpose", "movedim", "swapaxes"}
_WEIGHTED_MODULES = (nn.Linear, nn.modules.conv._ConvNd)
_PLAIN_FORWARDS = {kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}
_USUAL_BATCH = 128


@dataclass(frozen=True)
class _Origin:
    """What a tensor was computed from."""

    parameters: frozenset[str] = frozenset()  # Only kept until the tensor meets an activation.
    activation: bool = False
    learned: bool = False  # It has passed a shared weight, so it is no longer the raw input.
    channels: int = 0  # Set on a convolution's feature map, and kept when that is flattened.


def _is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) >= 2


class _Tracer(TorchFunctionMode):
    def __init__(self, parameters: dict[str, Tensor], example: Tensor) -> None:
        super().__init__()
        self.parameters = parameters
        self.layers: dict[str, Layer] = {}
        self.gates: dict[Any, tuple[str, int]] = {}  # what is read: the gate's name and units
        self.uses: Counter[str] = Counter()
        # Each tensor is kept alive beside its origin, so that no other can take its id.
        self._origins = {id(p): (p, _Origin(frozenset([name]))) for name, p in parameters.items()}
        self._origins[id(example)] = (example, _Origin(activation=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        function = getattr(func, "__name__", "")
        outputs = [args[0]] if function == "__setitem__" else list(tensors_in(result))
        inputs = list(tensors_in(args[:1] if function in _LIKE_ANOTHER else (args, kwargs)))
        if outputs and inputs:
            weighted = [self._record(reading) for reading in self._readings(function, inputs, args, kwargs)]
            origin = self._merged(inputs, any(weighted))
            for output in outputs:
                channels = self._channels(function, inputs[0], output, any(weighted))
                self._origins[id(output)] = (output, replace(origin, channels=channels))
        return result

    def _origin(self, tensor: Tensor) -> _Origin:
        return self._origins[id(tensor)][1] if id(tensor) in self._origins else _Origin()

    def _readings(self, function: str, inputs: list[Tensor], args: Any, kwargs: Any) -> list[Reading]:
        if function in KINDS:
            return list(KINDS[function](args, kwargs))
        activations = [t for t in inputs if self._origin(t).activation and t.ndim]
        matrices = [t for t in inputs if t.ndim >= 2 and self._matrices_behind(t)]
        return [r for x in activations[-1:] for weight in matrices for r in hand_written(function, weight, x)]

    def _matrices_behind(self, tensor: Tensor) -> list[str]:
        return [name for name in self._origin(tensor).parameters if _is_matrix(self.parameters[name])]

    def _merged(self, inputs: list[Tensor], weighted: bool) -> _Origin:
        origins = [self._origin(tensor) for tensor in inputs]
        parameters = frozenset().union(*(origin.parameters for origin in origins))
        self.uses.update(parameters)
        if weighted or any(origin.activation for origin in origins):
            return _Origin(activation=True, learned=weighted or any(origin.learned for origin in origins))
        return _Origin(parameters)

    def _channels(self, function: str, source: Tensor, output: Tensor, weighted: bool) -> int:
        if weighted:
            return output.shape[1] if function.startswith("conv") else 0
        channels = self._origin(source).channels
        if not channels or function in _REORDERING:
            return 0
        if min(source.ndim, output.ndim) > 2:
            return output.shape[1]
        return channels if output.ndim == 2 and output.numel() == source.numel() else 0

    def _record(self, reading: Reading) -> bool:
        """Add the parameters behind a reading's operand as layers, and say whether there were any."""
        found = False
        for name in sorted(self._origin(reading.weight).parameters):
            parameter = self.parameters[name]
            if (aligned := _aligned(reading, parameter)) is not None:
                self._add_layer(name, aligned)
            elif _is_matrix(parameter):  # One factor of the weight, as in a low-rank product.
                self.layers.setdefault(name, _ungated(name, parameter))
            found |= name in self.layers
        return found

    def _add_layer(self, name: str, reading: Reading) -> None:
        shape = tuple(self.parameters[name].shape)

        def axis(dim: int) -> Axis:
            groups = reading.groups if dim == 1 else 1
            return Axis(dim, shape[dim] * groups, groups)

        # A weight that is used twice keeps its first rows and its first gate.
        layer = self.layers.setdefault(name, Layer(name, shape, axis(reading.row_dim)))
        if layer.gate is None and reading.column_dim is not None:
            columns = axis(reading.column_dim)
            if gate := self.gate(layer.name, reading.source, columns.units, flat=len(shape) == 2):
                self.layers[name] = replace(layer, gate=gate[0], columns=replace(columns, units=gate[1]))

    def gate(self, reader: str, source: Tensor | None, width: int, flat: bool) -> tuple[str, int] | None:
        """The gate on `source`, which all its readers share. The raw input and a lone unit have none."""
        if source is None:
            return self.gates.setdefault(reader, (reader, width)) if width > 1 else None
        origin = self._origin(source)
        flattened = flat and source.ndim == 2 and origin.channels > 1 and width % origin.channels == 0
        units = origin.channels if flattened else width
        if not origin.learned or units == 1:
            return None
        return self.gates.setdefault((id(source), flat, units), (reader, units))


def _aligned(reading: Reading, parameter: Tensor) -> Reading | None:
    """The reading in the parameter's own dimensions, if its operand is that parameter in some form."""
    operand = reading.weight
    is_2d = operand.ndim == parameter.ndim == 2
    if is_2d and operand.shape == parameter.T.shape and operand.stride()[0] < operand.stride()[1]:
        flipped = None if reading.column_dim is None else 1 - reading.column_dim
        return replace(reading, row_dim=1 - reading.row_dim, column_dim=flipped)
    fits = parameter.ndim > max(1, reading.row_dim, reading.column_dim or 0)
    return reading if fits and operand.shape[1] == parameter.shape[1] else None


def _ungated(name: str, parameter: Tensor) -> Layer:
    return Layer(name, tuple(parameter.shape), Axis(0, len(parameter)))


def _with_bias(layer: Layer, parameters: dict[str, Tensor]) -> Layer:
    module, dot, attribute = layer.weight.rpartition(".")
    bias = module + dot + attribute.replace("weight", "bias")
    if bias in parameters and parameters[bias].shape == (layer.rows.units,):
        return replace(layer, bias=bias)
    return layer


def discover(rehearsal: Rehearsal, head: str, changing_buffers: list[str]) -> Plan:
    """Trace the rehearsal's network, whose classifier is the module named `head`."""
    net = rehearsal.net
    state = rehearsal.state()
    names = [name for name in rehearsal.parameter_names if not name.startswith(f"{head}.")]
    parameters = {name: state[name] for name in names}
    tracer = _Tracer(parameters, rehearsal.example)
    features: list[Tensor] = []
    input_sizes: dict[str, int] = {}

    def note_input(name: str, args: Any) -> None:
        if name == entrance(net, head):
            features.append(args[0])
        elif type(net.get_submodule(name)).forward in _PLAIN_FORWARDS and args:
            input_sizes[f"{name}.weight"] = args[0].numel() * _USUAL_BATCH // len(rehearsal.example)

    with rehearsal.watching(note_input), tracer, torch.no_grad():
        rehearsal.run(state, example=rehearsal.example)
    flat = not isinstance(net.get_submodule(head), nn.modules.conv._ConvNd)
    head_gate = tracer.gate(head, features[0], features[0].shape[-1 if flat else 1], flat)

    for name, parameter in parameters.items():
        # A weight that this example never reached may serve other inputs, so it is protected too.
        owner = net.get_submodule(name.rpartition(".")[0])
        if _is_matrix(parameter) and (name not in tracer.uses or isinstance(owner, _WEIGHTED_MODULES)):
            tracer.layers.setdefault(name, _ungated(name, parameter))
    for name, size in input_sizes.items():
        if name in tracer.layers and tracer.uses[name] == 1 and size < parameters[name].numel():
            tracer.layers[name] = replace(tracer.layers[name], gate_input=True)
    layers = tuple(_with_bias(layer, parameters) for layer in tracer.layers.values())
    shared = {name for layer in layers for name in (layer.weight, layer.bias)}
    per_task = [name for name in parameters if name not in shared] + changing_buffers
    return Plan(dict(tracer.gates.values()), layers, tuple(per_task), head, head_gate and head_gate[0])
