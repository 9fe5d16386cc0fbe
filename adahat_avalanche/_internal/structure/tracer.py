"""Follow a forward pass, and note which weights read which activations."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from adahat_avalanche._internal.structure.calls import tensors_in
from adahat_avalanche._internal.structure.layer_kinds import KINDS, Reading, hand_written
from adahat_avalanche._internal.structure.plan import Axis, Layer

# These take their values from the first operand, and only a shape or a type from the second.
_LIKE_ANOTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_REORDERING = {"permute", "transpose", "movedim", "swapaxes"}


@dataclass(frozen=True)
class _Origin:
    """What a tensor was computed from."""

    parameters: frozenset[str] = frozenset()  # Only kept until the tensor meets an activation.
    activation: bool = False
    last_layers: frozenset[str] = frozenset()  # The weights that it passed last. The raw input has none.
    channels: int = 0  # Set on a convolution's feature map, and kept when that is flattened.


def is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) >= 2


class Tracer(TorchFunctionMode):
    def __init__(self, parameters: dict[str, Tensor], inputs: list[Tensor]) -> None:
        super().__init__()
        self.parameters = parameters
        self.layers: dict[str, Layer] = {}
        self.gates: dict[Any, tuple[str, int]] = {}  # what is read: the gate's name and units
        self.uses: Counter[str] = Counter()
        self.hidden: set[str] = set()  # The layers whose output another layer reads.
        self.indexed: set[str] = set()  # Those that read the inputs, as a table of words does its ids.
        # Each tensor is kept alive beside its origin, so that no other can take its id.
        self._origins = {id(p): (p, _Origin(frozenset([name]))) for name, p in parameters.items()}
        self._origins |= {id(x): (x, _Origin(activation=True)) for x in inputs}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        function = getattr(func, "__name__", "")
        outputs = [args[0]] if function == "__setitem__" else list(tensors_in(result))
        inputs = list(tensors_in(args[:1] if function in _LIKE_ANOTHER else (args, kwargs)))
        if outputs and inputs:
            readings = self._readings(function, inputs, args, kwargs)
            layers = [name for reading in readings for name in self._record(reading)]
            origin = self._merged(inputs, layers)
            for output in outputs:
                channels = self._channels(function, inputs[0], output, bool(layers))
                self._origins[id(output)] = (output, replace(origin, channels=channels))
        return result

    def last_layers(self, tensor: Tensor) -> frozenset[str]:
        return self._origin(tensor).last_layers

    def _origin(self, tensor: Tensor) -> _Origin:
        return self._origins[id(tensor)][1] if id(tensor) in self._origins else _Origin()

    def _readings(self, function: str, inputs: list[Tensor], args: Any, kwargs: Any) -> list[Reading]:
        if function in KINDS:
            return list(KINDS[function](args, kwargs))
        activations = [t for t in inputs if self._origin(t).activation and t.ndim]
        matrices = [t for t in inputs if t.ndim >= 2 and self._matrices_behind(t)]
        return [r for x in activations[-1:] for weight in matrices for r in hand_written(function, weight, x)]

    def _matrices_behind(self, tensor: Tensor) -> list[str]:
        return [name for name in self._origin(tensor).parameters if is_matrix(self.parameters[name])]

    def _merged(self, inputs: list[Tensor], layers: list[str]) -> _Origin:
        origins = [self._origin(tensor) for tensor in inputs]
        parameters = frozenset().union(*(origin.parameters for origin in origins))
        self.uses.update(parameters)
        earlier = frozenset().union(*(origin.last_layers for origin in origins))
        if layers:
            self.hidden |= earlier
        if not earlier and any(origin.activation for origin in origins):
            self.indexed.update(layers)
        if layers or any(origin.activation for origin in origins):
            return _Origin(activation=True, last_layers=frozenset(layers) or earlier)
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

    def _record(self, reading: Reading) -> list[str]:
        """Add the parameters behind a reading's operand as layers, and return their names."""
        names = sorted(self._origin(reading.weight).parameters)
        for name in names:
            parameter = self.parameters[name]
            if (aligned := _aligned(reading, parameter)) is not None:
                self._add_layer(name, aligned)
            elif is_matrix(parameter):  # One factor of the weight, as in a low-rank product.
                self.layers.setdefault(name, ungated(name, parameter))
        return [name for name in names if name in self.layers]

    def _add_layer(self, name: str, reading: Reading) -> None:
        shape = tuple(self.parameters[name].shape)

        def axis(dim: int) -> Axis:
            groups = reading.groups if dim == 1 else 1
            return Axis(dim, shape[dim] * groups, groups)

        # A weight that is used twice keeps its first rows and its first gate.
        layer = self.layers.setdefault(name, Layer(name, shape, axis(reading.row_dim)))
        if layer.gate is None and reading.column_dim is not None:
            columns = axis(reading.column_dim)
            if gate := self._gate(layer.name, reading.source, columns.units, flat=len(shape) == 2):
                self.layers[name] = replace(layer, gate=gate[0], columns=replace(columns, units=gate[1]))

    def _gate(self, reader: str, source: Tensor | None, width: int, flat: bool) -> tuple[str, int] | None:
        """The gate on `source`, which all its readers share. The raw input and a lone unit have none."""
        if source is None:
            return self.gates.setdefault(reader, (reader, width)) if width > 1 else None
        origin = self._origin(source)
        flattened = flat and source.ndim == 2 and origin.channels > 1 and width % origin.channels == 0
        units = origin.channels if flattened else width
        if not origin.last_layers or units == 1:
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


def ungated(name: str, parameter: Tensor) -> Layer:
    return Layer(name, tuple(parameter.shape), Axis(0, len(parameter)))
