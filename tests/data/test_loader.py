import copy
import logging
import random

import numpy as np
import pytest
import torch
from avalanche.benchmarks import (
    benchmark_from_datasets,
    benchmark_with_validation_stream,
    class_incremental_benchmark,
    nc_benchmark,
    task_incremental_benchmark,
)
from avalanche.benchmarks.scenarios.dataset_scenario import split_validation_class_balanced
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.classification_dataset import (
    ClassificationDataset,
    _make_taskaware_classification_dataset,
    _make_taskaware_tensor_classification_dataset,
    _taskaware_classification_subset,
)
from avalanche.benchmarks.utils.data_loader import TaskBalancedDataLoader
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset, default_collate
from torchvision.transforms import Compose, Normalize, RandomHorizontalFlip, RandomInvert, Resize, v2
from torchvision.tv_tensors import BoundingBoxes

from adahat_avalanche._internal.data import FastLoader, accelerate, batches, distinct


def tensors(size=12, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(size, 1, 2, 3, generator=generator), torch.arange(size) % 4


def dataset_of(source=None, task_labels=0, **options):
    source = TensorDataset(*tensors()) if source is None else source
    return _make_taskaware_classification_dataset(source, task_labels=task_labels, **options)


@st.composite
def nested_datasets(draw, depth=3):
    """Tensors under a random pile of Avalanche's wrappers."""
    if depth == 0:
        size = draw(st.integers(1, 6))
        tasks = draw(st.lists(st.integers(0, 2), min_size=size, max_size=size))
        x, y = tensors(size, seed=draw(st.integers(0, 99)))
        return _make_taskaware_tensor_classification_dataset(x, y, task_labels=tasks)
    inner = draw(nested_datasets(depth - 1))
    shift, other_shift = Normalize(depth, 2), Normalize(-depth, 3)
    wrappers = {
        "subset": lambda: inner.subset(
            draw(st.lists(st.integers(0, len(inner) - 1), min_size=1, max_size=8))
        ),
        "concat": lambda: inner.concat(draw(nested_datasets(depth - 1))),
        "twice": lambda: inner.concat(inner),
        "remap": lambda: _taskaware_classification_subset(
            inner, class_mapping=draw(st.permutations(range(4)))
        ),
        "groups": lambda: dataset_of(
            inner, None, transform_groups={"train": (shift, None), "eval": (other_shift, None)}
        ),
        "replace": lambda: inner.replace_current_transform_group(shift),
        "freeze": inner.freeze_transforms,
        "eval": inner.eval,
    }
    return wrappers[draw(st.sampled_from(sorted(wrappers)))]()


@pytest.mark.filterwarnings("ignore:Concatenated datasets have different")
@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(nested_datasets(), st.integers(3, 9), st.booleans(), st.booleans())
def test_any_nesting_gives_the_stock_batches(assert_fast_and_exact, dataset, size, shuffle, drop_last):
    assert_fast_and_exact(accelerate(DataLoader(dataset, size, shuffle, drop_last=drop_last)))
    size = max(size, len(dataset.targets_task_labels.uniques))
    balanced = TaskBalancedDataLoader(dataset, size, True, shuffle=shuffle, drop_last=drop_last)
    assert_fast_and_exact(accelerate(balanced))
    for attribute in dataset.targets, dataset.targets_task_labels:
        assert distinct(attribute) == sorted({int(label) for label in attribute})


def split_classes():
    return nc_benchmark(dataset_of(), dataset_of(), 2, True, seed=1, class_ids_from_zero_in_each_exp=True)


def from_datasets():
    return benchmark_from_datasets(train=[dataset_of(task_labels=7)], test=[dataset_of(task_labels=7)])


def with_validation():
    return benchmark_with_validation_stream(split_classes(), 0.4, shuffle=True, seed=0)


def with_balanced_validation():
    return benchmark_with_validation_stream(
        from_datasets(), split_strategy=lambda dataset: split_validation_class_balanced(0.4, dataset)
    )


def task_incremental():
    x, y = tensors()
    dataset = ClassificationDataset([TensorDataset(x, y)], data_attributes=[DataAttribute(y, "targets")])
    return task_incremental_benchmark(class_incremental_benchmark({"train": dataset}, num_experiences=2))


@pytest.mark.parametrize(
    "make", [split_classes, from_datasets, with_validation, with_balanced_validation, task_incremental]
)
def test_benchmark_builders_give_the_stock_batches(make, assert_fast_and_exact):
    for stream in make().streams.values():
        for experience in stream:
            assert_fast_and_exact(batches(experience.dataset, 4, shuffle=True))


def test_torchs_own_wrappers_give_the_stock_batches(assert_fast_and_exact):
    joined = ConcatDataset([TensorDataset(*tensors(seed=seed)) for seed in range(2)])
    assert_fast_and_exact(batches(dataset_of(Subset(joined, torch.tensor([20, 3, 11, 12]))), 3))
    inner = dataset_of(transform_groups={"train": (Normalize(1, 2), None), "eval": (None, None)})
    assert_fast_and_exact(batches(dataset_of(Subset(inner, range(2, 9))).eval(), 3))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (torch.arange(12, dtype=torch.int32).view(6, 2), torch.arange(6, dtype=torch.uint8)),
        (torch.rand(4, 6, dtype=torch.float64).T, torch.rand(6, 3)),
        (torch.rand(6, 2).bfloat16(), torch.rand(6)),
    ],
)
def test_dtypes_and_shapes_are_kept(x, y, assert_fast_and_exact):
    assert_fast_and_exact(batches(dataset_of(TensorDataset(x, y)), 4))


NESTS = {
    "pairs": lambda x, y: list(zip(x, y, strict=True)),
    "dictionaries": lambda x, y: [{"x": x[i], "mask": x[i] > 0.5, "y": int(y[i])} for i in range(12)],
    "a dictionary first": lambda x, y: [({"x": x[i].numpy(), "ids": [i, 0.5]}, i > 3) for i in range(12)],
    "named stack": lambda x, y: StackDataset(pixels=x, labels=y),
    "numbered stack": lambda x, y: StackDataset(x.numpy(), y.tolist(), x),
    "channels last": lambda x, y: TensorDataset(
        x.repeat(1, 3, 1, 1).to(memory_format=torch.channels_last), y
    ),
}


@pytest.mark.parametrize("name", NESTS)
def test_dictionaries_and_other_nests_give_the_stock_batches(name, assert_fast_and_exact):
    def task(number):
        labels = DataAttribute([number] * 12, "targets_task_labels", use_in_getitem=True)
        return AvalancheDataset([NESTS[name](*tensors(seed=number))], data_attributes=[labels])

    for dataset in task(0), task(1).subset([7, 2, 5]).concat(task(2)), NESTS[name](*tensors()):
        loader = batches(dataset, 5, shuffle=True)
        assert_fast_and_exact(loader)
        assert type(next(iter(loader))) is type(next(iter(loader.stock)))


def test_examples_of_several_sizes_are_served_or_refused_as_by_the_stock_loader(assert_fast_and_exact):
    examples = [(torch.rand(3 + (index == 5)), index) for index in range(12)]
    assert_fast_and_exact(batches(examples, 1, shuffle=True))
    with pytest.raises(RuntimeError, match="equal size"):
        list(batches(examples, 4))


@pytest.mark.parametrize("change", [lambda x: x[..., :2], torch.Tensor.double], ids=["size", "type"])
def test_joined_data_sets_may_differ_where_no_batch_mixes_them(change, assert_fast_and_exact):
    x, y = tensors()
    assert_fast_and_exact(batches(ConcatDataset([TensorDataset(x, y), TensorDataset(change(x), y)]), 4))


class OneExampleDiffers(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + (index == 5), y


class OneAvalancheExampleDiffers(AvalancheDataset):
    def __getitem__(self, index):
        x, *labels = super().__getitem__(index)
        return [x + (index == 5), *labels]


class OneOfABatchDiffers(TensorDataset):
    def __getitems__(self, indices):
        return [(self[index][0] + (index == 5), self[index][1]) for index in indices]


class Reversed(AvalancheDataset):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class ClippedNormalize(Normalize):
    def forward(self, image):
        return super().forward(image).clamp(max=100)


def hooked(transform):
    transform.register_forward_hook(lambda module, inputs, output: -output)
    return transform


UNRECOGNISED = {
    "source subclass": lambda: dataset_of(OneExampleDiffers(*tensors())),
    "wrapper subclass": lambda: OneAvalancheExampleDiffers([dataset_of()]),
    "transform subclass": lambda: dataset_of(transform=Compose([ClippedNormalize(0, 1)])),
    "hooked transform": lambda: dataset_of(transform=hooked(Normalize(0, 1))),
    "function": lambda: dataset_of(transform=torch.sin),
    "label function": lambda: dataset_of(target_transform=lambda label: label + 1),
    "in place": lambda: dataset_of(transform=Normalize(1, 2, inplace=True)),
    "collate": lambda: dataset_of(collate_fn=lambda examples: default_collate(examples[::-1])),
    "negative index": lambda: dataset_of().subset([-1, 0]),
    "own __getitems__": lambda: OneOfABatchDiffers(*tensors()),
    "own __getitems__ in a subset": lambda: Subset(OneOfABatchDiffers(*tensors()), range(1, 12)),
    "own __getitems__ of a wrapper": lambda: Reversed([dataset_of()]),
    "random transform": lambda: dataset_of(transform=Compose([RandomInvert(1e-9), Normalize(0, 1)])),
    "resized after a random step": lambda: dataset_of(
        transform=Compose([RandomHorizontalFlip(1e-9), Resize(4)])
    ),
    "hooked resize": lambda: dataset_of(transform=hooked(Resize(4))),
    "boxes": lambda: dataset_of(
        [(BoundingBoxes([[1, 1, 3, 4]], format="XYXY", canvas_size=(9, 9)), 0)] * 3,
        transform=v2.RandomHorizontalFlip(1e-9),
        targets=[0] * 3,
    ),
    "text": lambda: [{"x": x, "name": "a"} for x in tensors()[0]],
    "tiny pieces": lambda: dataset_of(ConcatDataset([TensorDataset(*tensors(1)) for _ in range(20)])),
    "empty": lambda: dataset_of().subset([]),
}


@pytest.mark.parametrize("name", UNRECOGNISED)
def test_anything_else_goes_to_the_stock_loader(name):
    loader, twin = batches(UNRECOGNISED[name](), 5), UNRECOGNISED[name]()
    assert type(loader) is DataLoader
    assert repr(list(loader)) == repr(list(DataLoader(twin, 5, collate_fn=getattr(twin, "collate_fn", None))))


def test_the_log_says_why_the_stock_loader_is_used(caplog):
    with caplog.at_level(logging.INFO, "adahat_avalanche"):
        batches(UNRECOGNISED["transform subclass"](), 5)
    assert "ClippedNormalize" in caplog.text


def test_a_faulty_data_set_raises_the_stock_error():
    with pytest.raises(ValueError, match="std evaluated to zero"):
        list(batches(dataset_of(transform=Normalize(0, 0)), 5))


def test_each_epoch_shows_the_data_and_transforms_as_they_are_then(assert_fast_and_exact):
    (x, y), transform = tensors(), Compose([Normalize(0, 2)])
    loader = batches(dataset_of(TensorDataset(x, y), transform=transform), 5)
    assert_fast_and_exact(loader)
    x += 1
    y[0] = 3
    transform.transforms[0].mean = 5
    assert_fast_and_exact(loader)
    transform.transforms.append(torch.sin)
    assert_fast_and_exact(loader)


def test_changing_a_batch_leaves_the_data_alone():
    loader = batches(dataset_of(transform=Normalize(1, 2)), 12)
    before = copy.deepcopy(list(loader))
    for tensor in next(iter(loader)):
        tensor += 1
    torch.testing.assert_close(list(loader), before)


def test_checking_and_reading_in_order_draw_no_random_numbers():
    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = generators()
    assert isinstance(batches(dataset_of(transform=RandomHorizontalFlip()), 5, shuffle=True), FastLoader)
    list(batches(dataset_of(), 5))
    list(batches(UNRECOGNISED["function"](), 5))
    assert generators() == before


def test_each_epoch_has_a_new_order_that_the_seed_fixes():
    loader = batches(dataset_of(), 12, shuffle=True)
    torch.manual_seed(3)
    first, second = next(iter(loader))[0], next(iter(loader))[0]
    torch.manual_seed(3)
    assert torch.equal(next(iter(loader))[0], first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("labels", [[7, 2, 7], np.array([7, 2, 7]), list(torch.tensor([7, 2, 7]))])
def test_distinct_gives_sorted_python_ints(labels):
    values = distinct(DataAttribute(labels, "targets"))
    assert values == [2, 7]
    assert {type(value) for value in values} == {int}
    assert distinct(DataAttribute(labels, "targets").subset([])) == []


def test_batches_that_were_read_together_each_own_their_memory():
    source = torch.randn(12, 3)
    shift = torch.ones(3, requires_grad=True)
    losses = []
    for x, _ in batches(TensorDataset(source, torch.arange(12)), 4):
        assert x.untyped_storage().nbytes() == x.nbytes
        x += shift
        losses.append(x.square().sum())
    sum(losses).backward()
    torch.testing.assert_close(shift.grad, 2 * (source + 1).sum(0))
