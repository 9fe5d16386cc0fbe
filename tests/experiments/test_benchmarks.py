import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from adahat_avalanche import permuted_digits
from adahat_avalanche.experiments.benchmarks import PERMUTED_MNIST, SPLIT_CIFAR100, hold_out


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


def test_the_mlp_has_the_papers_layers():
    shapes = [tuple(weight.shape) for weight in PERMUTED_MNIST.network().parameters() if weight.dim() == 2]
    assert shapes == [(256, 784), (100, 256), (64, 100), (10, 64)]
