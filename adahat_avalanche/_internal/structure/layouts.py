"""Where a batch keeps its examples: how to count them, take some, and join the outputs again."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from adahat_avalanche._internal.structure.calls import Call, is_record, main_output, map_tensors, tensors_in
from adahat_avalanche._internal.structure.plan import Layout

_DIVISIBLE: tuple[Layout, ...] = "first", "second", "listed"
_ROUNDING = 1e-3  # Of the largest output.


@torch.no_grad()
def find_layout(run: Callable[[Call], Any], example: Call) -> Layout:
    """The layout under which the outputs of the example's halves come closest to those of the whole."""
    whole, errors = run(example.copy()), {}
    for layout in _DIVISIBLE:
        with suppress(Exception):  # Under a wrong layout, the network may fail in any way.
            errors[layout] = _error_of_halves(run, example, layout, whole)
            if errors[layout] < _ROUNDING:
                break
    rows_agree = main_output(whole).shape[:1] == (count(example, "whole"),)
    return min(errors, key=errors.__getitem__, default="whole" if rows_agree else "unknown")


def count(call: Call, layout: Layout) -> int:
    """The number of examples. Under the layout "unknown", that is a guess."""
    for value in inputs_of((call.args, call.kwargs), layout):
        if isinstance(value, PackedSequence):
            return int(value.batch_sizes[0])
        return value.shape[_dim(value, layout)] if isinstance(value, Tensor) else len(value)
    return 1


def inputs_of(value: Any, layout: Layout) -> Iterator[Tensor | PackedSequence | list[Any]]:
    """The values in a nesting that may have an entry for each example."""
    is_texts = isinstance(value, tuple) and set(map(type, value)) == {str}  # As `default_collate` gives them.
    if isinstance(value, PackedSequence) or (layout == "listed" and (isinstance(value, list) or is_texts)):
        yield value
    elif isinstance(value, Tensor):
        yield from [value] if value.ndim and layout != "listed" else []
    elif isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from inputs_of(part, layout)
    elif is_record(value):
        yield from inputs_of(vars(value), layout)


def by_example(tensor: Tensor, size: int, layout: Layout) -> Tensor:
    """An input or output for `size` examples, with those along its first dimension."""
    dim = _example_dim([tensor], [size], layout)
    return tensor.unflatten(0, (size, -1)) if dim is None else tensor.movedim(dim, 0)


def part_of(call: Call, places: Tensor, size: int, layout: Layout) -> tuple[Call, Tensor]:
    """A batch that holds the examples at `places`, and the places of all that it holds."""
    if layout not in _DIVISIBLE or len(places) == size:
        return call, torch.arange(size, device=places.device)
    held = places.repeat(2) if len(places) == 1 else places  # Many networks squeeze a batch of one away.
    args = tuple(_selected(value, held, size, layout) for value in call.args)
    return Call(args, _selected(call.kwargs, held, size, layout), call.part), held


def in_groups(call: Call, groups: Tensor, layout: Layout, run: Callable[[Call, int], Any]) -> Any:
    """The outputs of `run(examples, group)` for each group of examples, joined in the batch's order."""
    sizes: list[int] = []
    outputs, shares, sources = [], [], torch.empty(len(groups), dtype=torch.long)
    for group in groups.unique().tolist():
        places = (groups == group).nonzero().flatten().cpu()
        part, held = part_of(call, places, len(groups), layout)
        outputs.append(run(part, int(group)))
        sources[places] = sum(sizes) + torch.searchsorted(held, places)
        sizes.append(len(held))
        shares.append(len(places) / len(groups))
    return joined(outputs, sizes, sources, shares, layout)


def joined(outputs: list[Any], sizes: list[int], sources: Tensor, shares: list[float], layout: Layout) -> Any:
    """One output from those of some batches of these `sizes`.

    Args:
        sources: The examples to keep, by their places in all the batches end to end.
        shares: Each batch's share of those.
    """

    def join(*tensors: Tensor) -> Tensor:
        if tensors[0].ndim == 0 and layout in _DIVISIBLE:  # A loss, which is the mean over its examples.
            return torch.stack([t * share for t, share in zip(tensors, shares, strict=True)]).sum()
        dim = _example_dim(tensors, sizes, layout)
        rows = [
            t.unflatten(0, (size, -1)) if dim is None else t.movedim(dim, 0)
            for t, size in zip(tensors, sizes, strict=True)
        ]
        ordered = torch.cat(_padded_alike(rows))[sources.to(rows[0].device)]
        return ordered.flatten(0, 1) if dim is None else ordered.movedim(0, dim).contiguous()

    return map_tensors(join, *outputs)


def _error_of_halves(run: Callable[[Call], Any], example: Call, layout: Layout, whole: Any) -> float:
    size = count(example, layout)
    next(inputs_of((example.args, example.kwargs), layout))  # There must be something to divide.
    halves = in_groups(example, torch.arange(size) % 2, layout, lambda part, _: run(part.copy()))
    if [t.shape for t in tensors_in(halves)] != [t.shape for t in tensors_in(whole)]:
        raise ValueError("The halves' outputs do not add up to the whole's.")
    found, expected = (main_output(output).cpu().double().nan_to_num() for output in (halves, whole))
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=math.ulp(1)))


def _dim(tensor: Tensor, layout: Layout) -> int:
    return int(layout == "second" and tensor.ndim > 1)


def _example_dim(tensors: Sequence[Tensor], sizes: Sequence[int], layout: Layout) -> int | None:
    """The dimension in which each tensor has its examples, or None if each example has several rows."""
    pairs = list(zip(tensors, sizes, strict=True))
    for dim in (1, 0) if layout == "second" and tensors[0].ndim > 2 else (0, 1):
        if all(tensor.shape[dim : dim + 1] == (size,) for tensor, size in pairs):
            return dim
    if layout == "first" and all(tensor.ndim and len(tensor) % size == 0 for tensor, size in pairs):
        return None
    raise ValueError(
        f"This batch mixes tasks, and an output of shape {tuple(tensors[0].shape)} has no row for each "
        "example. Put the examples first in each output, or keep each batch to one task (leave replay out)."
    )


def _padded_alike(tensors: list[Tensor]) -> list[Tensor]:
    """A network that pads its output does so only up to the longest example that it was given."""
    gaps = torch.tensor([tensor.shape[:0:-1] for tensor in tensors])
    return [
        pad(tensor, [side for gap in its_gaps for side in (0, gap)]) if any(its_gaps) else tensor
        for tensor, its_gaps in zip(tensors, (gaps.amax(0) - gaps).tolist(), strict=True)
    ]


def _selected(value: Any, places: Tensor, size: int, layout: Layout) -> Any:
    def of(part: Any) -> Any:
        return _selected(part, places, size, layout)

    if isinstance(value, Tensor):
        dim = _dim(value, layout)
        is_batch = value.shape[dim : dim + 1] == (size,)
        return value.index_select(dim, places.to(value.device)) if is_batch else value
    if isinstance(value, PackedSequence):
        return pack_sequence(_at(unpack_sequence(value), places), enforce_sorted=False)
    if isinstance(value, list | tuple):
        # Otherwise it holds the inputs' fields, each of which is a batch.
        of_examples = len(value) == size and (layout == "listed" or not any(1 for _ in tensors_in(value)))
        parts = _at(value, places) if of_examples else map(of, value)
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, MutableMapping) or is_record(value):
        value = copy.copy(value)
        fields = value if isinstance(value, MutableMapping) else vars(value)
        fields.update({name: of(field) for name, field in fields.items()})
    return value


def _at(examples: Sequence[Any], places: Tensor) -> list[Any]:
    return [examples[place] for place in places.tolist()]
