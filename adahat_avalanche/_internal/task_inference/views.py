"""A batch's examples as every task sees them alike, now and later, so that densities can be compared."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from adahat_avalanche._internal.structure import layouts
from adahat_avalanche._internal.structure.calls import Call, tensors_in
from adahat_avalanche._internal.task_inference.features import head_input
from adahat_avalanche._internal.task_inference.profile import pooled
from adahat_avalanche._internal.tasks.finished import PreparedTask
from adahat_avalanche._internal.tasks.store import TaskStore

Prepare = Callable[[int | None], PreparedTask]
_WORD_BINS = 1024
_SMALL_IMAGE = torch.empty(3, 4, 4)  # The shape to which images of unequal size are pooled.


def common_view(store: TaskStore, prepare: Prepare, call: Call) -> Tensor:
    """One row for each example: of a pretrained network's features, or else of the first input."""
    network = store.network
    size = layouts.count(call, network.plan.layout)
    if "" in store.pretrained and network.plan.head is not None:
        return head_input(network, prepare(None), call).mean(1)  # As versions up to 0.4 stored it.
    examples = _first_input(store, call)
    if len(examples) != size:  # Such as text that the network tokenises. The tasks' logits then decide.
        return network.new_zeros(size, 1)
    if not examples[0].is_floating_point() and any(layer.is_table for layer in network.plan.layers):
        return _words_in(examples, network.net, call.kwargs.get("attention_mask"))
    if isinstance(examples, Tensor):
        return examples
    return torch.cat(
        [pooled(x[None], _SMALL_IMAGE) if x.ndim > 2 else x.float().mean(0)[None] for x in examples]
    )


def _first_input(store: TaskStore, call: Call) -> Any:
    """A tensor or a list of them. Keywords count in the network's order, so that `labels` is not first."""
    layout = store.network.plan.layout
    names = inspect.signature(type(store.network.net).forward).parameters
    inputs = list(layouts.inputs_of((call.args, tuple(map(call.kwargs.get, names)), call.kwargs), layout))
    first = next((value for value in inputs if getattr(value, "ndim", 2) > 1), inputs[0] if inputs else [])
    if isinstance(first, PackedSequence):
        return unpack_sequence(first)
    if isinstance(first, Tensor):
        return first.movedim(1, 0) if layout == "second" and first.ndim > 1 else first
    return [tensor for example in first for tensor in list(tensors_in(example))[:1]]


def _words_in(examples: Any, net: nn.Module, attended: Tensor | None) -> Tensor:
    """Flags on the token ids that each example holds, other than padding. Large ids share bins."""
    padding = {getattr(module, "padding_idx", None) for module in net.modules()} - {None}
    flags = torch.zeros(len(examples), _WORD_BINS, device=examples[0].device)
    for place, ids in enumerate(examples):
        if attended is not None and attended.shape[1:] == ids.shape:
            ids = ids[attended[place] != 0]
        flags[place, ids[~torch.isin(ids, ids.new_tensor(list(padding)))].long() % _WORD_BINS] = 1
    return flags
