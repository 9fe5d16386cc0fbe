"""Takes a data set apart, into runs of examples that share one source array and one chain of transforms."""

from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.datasets.external_datasets.mnist import TensorMNIST
from avalanche.benchmarks.utils.classification_dataset import _TensorClassificationDataset
from avalanche.benchmarks.utils.data import AvalancheDataset, _FlatDataWithTransform
from avalanche.benchmarks.utils.transform_groups import (
    DefaultTransformGroups,
    EmptyTransformGroups,
    TransformGroups,
)
from avalanche.benchmarks.utils.transforms import MultiParamCompose, TupleTransform
from torch import Tensor
from torch.utils.data import TensorDataset
from torchvision.datasets import CIFAR10, MNIST

from adahat_avalanche.data.labels import labels_at
from adahat_avalanche.data.nesting import Unrecognised, reads_like, shares
from adahat_avalanche.data.transforms import RandomStep, Step, batch_steps, then, to_unit_range


@dataclass
class Part:
    """Examples whose inputs are `rows` of `source`, after `steps`. Inputs are made only when asked for."""

    source: Tensor
    rows: np.ndarray
    labels: list[Tensor]
    """All that follows the input in an example: its class, its task."""
    steps: list[Step] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.slots = np.arange(len(self.rows))

    @property
    def is_random(self) -> bool:
        return any(isinstance(step, RandomStep) for step in self.steps)

    def inputs(self, rows: np.ndarray) -> Tensor:
        batch = self.source.index_select(0, torch.from_numpy(rows))
        for step in self.steps:
            batch = step(batch)
        return batch.contiguous()

    def add_transform(self, transform: Any) -> None:
        """Follow the transforms so far with one of Avalanche's, which act on a whole example."""
        if type(transform) is MultiParamCompose:
            for inner in transform.transforms:
                self.add_transform(inner)
        elif type(transform) is TupleTransform:
            self.add_transforms(*transform.transforms)
        else:
            self.add_transforms(transform)

    def add_transforms(self, of_input: Any = None, *of_labels: Any) -> None:
        self.steps = reduce(then, batch_steps(of_input), self.steps)
        for column, transform in enumerate(of_labels):
            for step in batch_steps(transform):
                self.labels[column] = step(self.labels[column])


def parts_of(node: Any, positions: np.ndarray, group: str | None = None) -> list[Part]:
    """The parts that hold `node[position]` for each position. Their `slots` say which."""
    if reads_like(node, AvalancheDataset):
        parts = parts_of(node._flat_data, positions)
        for attribute in node._data_attributes.values():
            if attribute.use_in_getitem:
                labels = labels_at(attribute, positions)
                for part in parts:
                    part.labels.append(labels.index_select(0, torch.from_numpy(part.slots)))
        return parts

    pieces = shares(node, positions)
    if not pieces:
        return [_source_part(node, positions)]

    # Avalanche hands the outermost transform group inwards, until another kind of wrapper intervenes.
    transforms_examples = type(node) is _FlatDataWithTransform
    group = (group or node._transform_groups.current_group) if transforms_examples else None
    parts = []
    for piece in pieces:
        for part in parts_of(piece.member, piece.positions, group):
            if len(pieces) > 1:
                part.slots = piece.slots[part.slots]
            if transforms_examples:
                part.add_transform(_transform_in(node._frozen_transform_groups, group))
                part.add_transform(_transform_in(node._transform_groups, group))
            parts.append(part)
    return parts


def _transform_in(groups: TransformGroups, group: str | None) -> Any:
    if type(groups) not in (TransformGroups, DefaultTransformGroups, EmptyTransformGroups):
        raise Unrecognised(f"{type(groups).__name__} may choose its transforms in any way.")
    return groups[group]


def _source_part(source: Any, rows: np.ndarray) -> Part:
    if hasattr(source, "ffcv_info"):
        raise Unrecognised("The user asked for FFCV's loader.")
    if reads_like(source, TensorDataset, _TensorClassificationDataset):
        return _tensor_part(source, rows)
    steps: list[Step]
    if reads_like(source, TensorMNIST):
        images, steps = source.data.unsqueeze(1), [partial(to_unit_range, dtype=torch.float32)]
    elif reads_like(source, MNIST):
        images, steps = source.data.unsqueeze(1), []
    elif reads_like(source, CIFAR10):
        images, steps = torch.from_numpy(source.data), [_channels_first]
    else:
        raise Unrecognised(f"{type(source).__name__} has its own way to fetch an example.")
    part = Part(images, rows, [labels_at(source.targets, rows).long()], steps)
    part.add_transforms(source.transform, source.target_transform)
    return part


def _tensor_part(source: TensorDataset, rows: np.ndarray) -> Part:
    if any(tensor.device.type != "cpu" or tensor.requires_grad for tensor in source.tensors):
        raise Unrecognised("Only plain tensors in main memory are read in batches.")
    inputs, *others = source.tensors
    labels = [labels_at(tensor, rows) for tensor in others]
    if reads_like(source, _TensorClassificationDataset):  # Its classes pass through Python numbers.
        labels[0] = labels[0].double() if labels[0].is_floating_point() else labels[0].long()
    return Part(inputs, rows, labels)


def _channels_first(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2).contiguous()
