import io
import json

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from adahat_avalanche import permuted_digits
from adahat_avalanche._internal.experiments.benchmarks import (
    CLINC150,
    PERMUTED_MNIST,
    SPLIT_CIFAR100,
    SPLIT_CIFAR100_10,
    hold_out,
    with_fewer_examples,
)


def images(experience):
    return torch.stack([x for x, _, _ in experience.dataset])


def test_digit_tasks_are_the_same_images_with_their_pixels_shuffled():
    first, second = permuted_digits(2).test_stream
    assert (first.task_labels, second.task_labels) == ([0], [1])
    assert images(first).shape == (450, 1, 8, 8)
    assert not torch.equal(images(first), images(second))
    assert torch.equal(images(first).flatten(1).sort().values, images(second).flatten(1).sort().values)


def test_the_seed_alone_decides_a_digit_task():
    def first_task(n_tasks, seed):
        return images(permuted_digits(n_tasks, seed).test_stream[0])

    assert torch.equal(first_task(1, seed=3), first_task(4, seed=3))
    assert not torch.equal(first_task(1, seed=3), first_task(1, seed=4))


def test_validation_splits_the_training_set_and_ignores_the_test_set():
    def distinct(experience):
        return {image.numpy().tobytes() for image in images(experience)}

    full = permuted_digits(2)
    split = hold_out(full, 0.2)
    kept, held = distinct(split.train_stream[1]), distinct(split.test_stream[1])
    assert len(held) == 269
    assert not kept & held
    assert kept | held == distinct(full.train_stream[1])
    assert split.test_stream[1].task_labels == [1]


def test_a_share_that_holds_out_nothing_is_refused():
    with pytest.raises(ValueError, match="holds out 0 of a task's 1347"):
        hold_out(permuted_digits(1), 1e-5)


def test_cifar_tasks_take_the_classes_in_order(monkeypatch):
    class Grey(TensorDataset):
        targets = tuple(range(100))

        def __getitem__(self, label):
            return np.full((32, 32, 3), label, np.uint8), label

    cifar = Grey(torch.arange(100))
    monkeypatch.setattr(
        "avalanche.benchmarks.classic.ccifar100.get_cifar100_dataset", lambda root: (cifar, cifar)
    )
    examples = list(SPLIT_CIFAR100.scenario(20, 7).test_stream[3].dataset)
    assert [round(255 * (x[0, 0, 0].item() * 0.2673 + 0.5071)) for x, _, _ in examples] == [
        15,
        16,
        17,
        18,
        19,
    ]
    assert [(y, task) for _, y, task in examples] == [(label, 3) for label in range(5)]
    assert [len(task.dataset) for task in SPLIT_CIFAR100_10.scenario(10, 7).test_stream] == [10] * 10


def test_fewer_examples_are_taken_of_each_class_and_of_the_training_set_alone():
    full = permuted_digits(2)
    few, more = (with_fewer_examples(full, count) for count in (2, 3))
    assert sorted(map(int, few.train_stream[1].dataset.targets)) == sorted([*range(10)] * 2)
    assert all(
        image.tolist() in images(more.train_stream[1]).tolist() for image in images(few.train_stream[1])
    )
    assert (len(few.test_stream[1].dataset), few.train_stream[1].task_labels) == (450, [1])


def test_clinc150_downloads_what_its_folder_lacks_and_has_a_task_for_each_domain(tmp_path, monkeypatch):
    requests = [["pay it", "bill"], ["fly there", "flight"], ["how much", "balance"], ["a room", "hotel"]]
    (tmp_path / "data_full.json").write_text(json.dumps({"train": requests, "test": requests[1:]}))
    domains, asked = {"banking": ["balance", "bill"], "travel": ["flight", "hotel"]}, []
    monkeypatch.setattr(
        "adahat_avalanche._internal.experiments.clinc150.urlopen",
        lambda address, timeout: asked.append(address) or io.BytesIO(json.dumps(domains).encode()),
    )
    benchmark = CLINC150.reading(tmp_path)
    benchmark.download()
    benchmark.download()
    assert [address.rpartition("/")[2] for address in asked] == ["domains.json"]
    tasks = benchmark.scenario(2, 0)
    assert [tuple(example) for example in tasks.train_stream[0].dataset] == [
        ("pay it", 1, 0),
        ("how much", 0, 0),
    ]
    assert [tuple(example) for example in tasks.test_stream[1].dataset] == [
        ("fly there", 0, 1),
        ("a room", 1, 1),
    ]
    (tmp_path / "domains.json").write_text("[]")
    with pytest.raises(ValueError, match="is damaged"):
        benchmark.scenario(2, 0)


def test_the_mlp_has_the_papers_layers():
    shapes = [tuple(weight.shape) for weight in PERMUTED_MNIST.network().parameters() if weight.dim() == 2]
    assert shapes == [(256, 784), (100, 256), (64, 100), (10, 64)]
