"""Takes a data set apart, into runs of examples that share their sources and their chains of transforms."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.datasets.external_datasets.mnist import TensorMNIST
from avalanche.benchmarks.utils.classification_dataset import _TensorClassificationDataset, lookup
from avalanche.benchmarks.utils.data import AvalancheDataset, _FlatDataWithTransform
from avalanche.benchmarks.utils.datasets_from_filelists import PathsDataset, default_image_loader
from avalanche.benchmarks.utils.transform_groups import (
    DefaultTransformGroups,
    EmptyTransformGroups,
    TransformGroups,
)
from avalanche.benchmarks.utils.transforms import MultiParamCompose, TupleTransform
from torch import Tensor
from torch.utils.data import StackDataset, Subset, TensorDataset
from torchvision.datasets import CIFAR10, MNIST, DatasetFolder
from torchvision.datasets.folder import default_loader, pil_loader

from adahat_avalanche._internal.data.examples import Path, by_field
from adahat_avalanche._internal.data.labels import labels_at
from adahat_avalanche._internal.data.nesting import Unrecognised, reads_like, shares
from adahat_avalanche._internal.data.sources import Array, Files, Items, Pictures, Source
from adahat_avalanche._internal.data.transforms import UnitRange, flattened

_IMAGE_LOADERS = default_loader, pil_loader, default_image_loader
_STOCK_BATCH_FETCHES = None, Subset.__getitems__, StackDataset.__getitems__


@dataclass
class Input:
    """A field that is made only when asked for."""

    source: Source
    transforms: list[Any] = field(default_factory=list)


@dataclass
class Part:
    """Examples at `rows` of their sources. A field with one number each, such as the class, is a tensor."""

    rows: np.ndarray
    fields: dict[Path, Input | Tensor]

    def __post_init__(self) -> None:
        self.slots = np.arange(len(self.rows))

    def add_labels(self, name: str, labels: Tensor) -> None:
        """As Avalanche does: by name to a dictionary, and at the end of anything else."""
        last = list(self.fields)[-1][0]
        self.fields[(name if isinstance(last, str) else last + 1,)] = labels

    def add_transform(self, transform: Any) -> None:
        """Follow the transforms so far with one of Avalanche's, which act on a whole example."""
        if type(transform) is MultiParamCompose:
            for inner in transform.transforms:
                self.add_transform(inner)
        elif type(transform) is TupleTransform:
            self.add_transforms(*transform.transforms)
        else:
            self.add_transforms(transform)

    def add_transforms(self, *of_each_field: Any) -> None:
        for place, transforms in enumerate(map(flattened, of_each_field)):
            for transform in transforms:
                values = self.fields.get((place,))
                if isinstance(values, Input):
                    values.transforms.append(transform)
                elif values is not None and type(transform) is partial and transform.func is lookup:
                    (mapping,) = transform.args
                    table = labels_at(mapping, np.arange(len(mapping)))
                    self.fields[place,] = table.index_select(0, values.long())
                else:
                    raise Unrecognised(f"{type(transform).__name__} acts on a label or on several inputs.")


def parts_of(node: Any, positions: np.ndarray, group: str | None = None) -> list[Part]:
    """The parts that hold `node[position]` for each position. Their `slots` say which."""
    fetch = getattr(node, "__getitems__", None)  # A loader calls it in place of `__getitem__`.
    if getattr(fetch, "__func__", fetch) not in _STOCK_BATCH_FETCHES:
        raise Unrecognised(f"{type(node).__name__} has its own __getitems__.")
    if reads_like(node, AvalancheDataset):
        parts = parts_of(node._flat_data, positions)
        for attribute in node._data_attributes.values():
            if attribute.use_in_getitem:
                labels = labels_at(attribute, positions)
                for part in parts:
                    part.add_labels(attribute.name, labels.index_select(0, torch.from_numpy(part.slots)))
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


def _source_part(dataset: Any, rows: np.ndarray) -> Part:
    if hasattr(dataset, "ffcv_info"):
        raise Unrecognised("The user asked for FFCV's loader.")
    if reads_like(dataset, _TensorClassificationDataset):  # Its classes pass through Python numbers.
        fields, classes = _stacked_fields(dataset.tensors, rows), labels_at(dataset.tensors[1], rows)
        return Part(
            rows, fields | {(1,): classes.double() if classes.is_floating_point() else classes.long()}
        )
    if reads_like(dataset, TensorDataset):
        return Part(rows, _stacked_fields(dataset.tensors, rows))
    if reads_like(dataset, StackDataset):
        return Part(rows, _stacked_fields(dataset.datasets, rows))
    if reads_like(dataset, list, tuple):
        return Part(rows, _fields_of(dataset, rows))
    images, classes = _images_and_classes(dataset, rows)
    part = Part(rows, {(0,): images, (1,): classes})
    part.add_transforms(dataset.transform, dataset.target_transform)
    return part


def _images_and_classes(dataset: Any, rows: np.ndarray) -> tuple[Input, Tensor]:
    if reads_like(dataset, DatasetFolder, PathsDataset):
        samples, root = (
            (dataset.imgs, dataset.root) if reads_like(dataset, PathsDataset) else (dataset.samples, "")
        )
        chosen = [samples[row] for row in rows.tolist()]
        if dataset.loader not in _IMAGE_LOADERS or set(map(len, chosen)) != {2}:
            raise Unrecognised(f"This {type(dataset).__name__} has its own way to read a file.")
        classes = labels_at([label for _, label in chosen], np.arange(len(rows)))
        return Input(Files(samples, dataset.loader, root)), classes
    if reads_like(dataset, TensorMNIST):
        images = Input(Array(dataset.data.unsqueeze(1)), [UnitRange()])
    elif reads_like(dataset, MNIST):
        images = Input(Pictures(dataset.data.unsqueeze(3)))
    elif reads_like(dataset, CIFAR10):
        images = Input(Pictures(torch.from_numpy(dataset.data)))
    else:
        raise Unrecognised(f"{type(dataset).__name__} has its own way to fetch an example.")
    return images, labels_at(dataset.targets, rows).long()


def _stacked_fields(members: Any, rows: np.ndarray) -> dict[Path, Input | Tensor]:
    return {
        (key, *path): values
        for key, member in (members.items() if isinstance(members, dict) else enumerate(members))
        for path, values in _fields_of(member, rows).items()
    }


def _fields_of(examples: Any, rows: np.ndarray) -> dict[Path, Input | Tensor]:
    if isinstance(examples, Tensor):
        source = Array(examples)
        return {(): Input(source) if examples.ndim > 1 else source.batch(rows)}
    if not reads_like(examples, list, tuple, np.ndarray):
        raise Unrecognised(f"{type(examples).__name__} has its own way to fetch an example.")
    return {
        path: labels_at(values, np.arange(len(rows)))
        if np.isscalar(values[0]) or getattr(values[0], "ndim", None) == 0
        else Input(Items(dict(zip(rows.tolist(), values, strict=True)), (id(examples), path)))
        for path, values in by_field([examples[row] for row in rows.tolist()]).items()
    }
