"""Run an example through a network, and plan its gates, its head and what each task keeps for itself."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from adahat_avalanche._internal.structure.calls import main_output
from adahat_avalanche._internal.structure.heads import find_head, kind_of_output, linear_name
from adahat_avalanche._internal.structure.layouts import find_layout
from adahat_avalanche._internal.structure.plan import Head, Layer, Plan
from adahat_avalanche._internal.structure.tracer import Tracer, is_matrix, ungated
from adahat_avalanche._internal.structure.trial import Trial

_WEIGHTED_MODULES = (nn.Linear, nn.modules.conv._ConvNd)
_PLAIN_FORWARDS = {kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}
_USUAL_BATCH = 128
_LEAST_VOCABULARY = 17  # A smaller table may have as many rows as a classifier by chance.


@torch.no_grad()
def discover(trial: Trial, chosen_head: str | None, changing_buffers: list[str]) -> Plan:
    net = trial.net
    # Of a usual batch, by the weight that reads it. A table has its output's.
    input_sizes: dict[str, int] = {}
    called: list[str] = []

    def note_input(name: str, args: Any) -> None:
        module: Any = net.get_submodule(name)
        is_table = type(module).forward is nn.Embedding.forward and module.max_norm is None
        if args and (is_table or type(module).forward in _PLAIN_FORWARDS):
            size = args[0].numel() * (module.embedding_dim if is_table else 1)
            input_sizes[f"{name}.weight"] = size * _USUAL_BATCH // trial.example.size

    with trial.watching(note_input, lambda name, output: called.append(name)):
        tracer, output = _trace(trial, training=False)
    layout = find_layout(lambda call: trial.run(trial.state(), example=call), trial.example)
    layers, parameters = tracer.layers, tracer.parameters
    vocabulary = _vocabulary_layers(layers, tracer.indexed)
    last = tracer.last_layers(main_output(output))
    # An encoder's output is a sum over its residual blocks, and the last of those is no head.
    is_residual = len(last) > 1 and last & tracer.hidden and chosen_head is None
    head_name = None if is_residual else find_head(net, called, last - vocabulary, chosen_head)
    of_head = [name for name in parameters if name.startswith(f"{head_name}.")]

    # Other output layers, and those that only training uses, are as much a task's own as its head.
    own = {*of_head, *layers.keys() - tracer.hidden - vocabulary}
    own |= _trace(trial, training=True)[0].uses.keys() - tracer.uses.keys()
    for name, parameter in parameters.items():
        # A weight that this example never reached may serve other inputs, so it is protected too.
        owner = net.get_submodule(name.rpartition(".")[0])
        if is_matrix(parameter) and (name not in tracer.uses or isinstance(owner, _WEIGHTED_MODULES)):
            layers.setdefault(name, ungated(name, parameter))
    for name, size in input_sizes.items():
        if name in layers and tracer.uses[name] == 1:
            layers[name] = replace(layers[name], is_plain=True, gate_input=size < parameters[name].numel())

    shared = tuple(_with_bias(layer, parameters) for name, layer in layers.items() if name not in own)
    read = {layer.gate for layer in shared}
    gates, head, not_copied = dict(tracer.gates.values()), None, set()
    if head_name is not None:
        linear = linear_name(net, head_name)
        gate = next((layers[name].gate for name in of_head if name in layers and layers[name].gate), None)
        if gate is not None and gate not in read:  # It is named after the head, and not after a part of it.
            gates, gate = {head_name if name == gate else name: n for name, n in gates.items()}, head_name
        width = len(net.get_submodule(linear).weight)
        head = Head(head_name, gate, width, kind_of_output(trial, head_name, width, layout))
        read.add(gate)
        not_copied = {f"{linear}.weight", f"{linear}.bias"} if linear == head_name else set(of_head)
    not_copied |= {name for layer in shared for name in (layer.weight, layer.bias) if name}
    per_task = (*(name for name in parameters if name not in not_copied), *changing_buffers)
    gates = {name: units for name, units in gates.items() if name in read}
    return Plan(gates, shared, per_task, head, len(trial.example.args), layout)


def _trace(trial: Trial, training: bool) -> tuple[Tracer, Any]:
    state, example = trial.state(), trial.example.copy()
    with Tracer({name: state[name] for name in trial.parameter_names}, example.tensors) as tracer:
        return tracer, trial.run(state, training=training, example=example)


def _vocabulary_layers(layers: dict[str, Layer], indexed: set[str]) -> set[str]:
    """The embedding tables, and any layer with a row for each word: a language model's output layer."""
    tables = {name for name, layer in layers.items() if layer.is_table}
    words = {layers[name].shape[0] for name in tables & indexed} - set(range(_LEAST_VOCABULARY))
    return tables | {name for name, layer in layers.items() if layer.rows.units in words}


def _with_bias(layer: Layer, parameters: dict[str, Tensor]) -> Layer:
    module, dot, attribute = layer.weight.rpartition(".")
    bias = module + dot + attribute.replace("weight", "bias")
    if bias in parameters and parameters[bias].shape == (layer.rows.units,):
        return replace(layer, bias=bias)
    return layer
