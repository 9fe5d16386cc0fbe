"""More of Avalanche's classic benchmarks, each with task labels and a network. Nothing is tuned on them."""

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from avalanche.benchmarks import CLScenario, nc_benchmark
from avalanche.benchmarks.classic import CORe50, RotatedMNIST, SplitCIFAR10, SplitFMNIST, SplitTinyImageNet
from avalanche.benchmarks.datasets import CORe50Dataset, TinyImagenet
from avalanche.benchmarks.datasets.external_datasets.cifar import get_cifar10_dataset
from avalanche.benchmarks.datasets.external_datasets.fmnist import get_fmnist_dataset
from avalanche.benchmarks.utils.classification_dataset import _concat_taskaware_classification_datasets

from adahat_avalanche._internal.experiments.benchmarks import (
    PERMUTED_MNIST,
    PRETRAINED_RESNET,
    SPLIT_MNIST,
    Benchmark,
    downloader,
    split_in_order,
)
from adahat_avalanche._internal.experiments.networks import paper_resnet


@lru_cache(maxsize=1)  # Avalanche takes a second to build a task, and a worker's runs on one seed share them.
def _rotated_mnist(n_tasks: int, seed: int, dataset_root: Path | None = None) -> CLScenario:
    return RotatedMNIST(n_tasks, return_task_id=True, seed=seed, dataset_root=dataset_root)


def _core50(n_tasks: int, seed: int, dataset_root: Path | None = None) -> CLScenario:
    """The nine batches of new objects. Avalanche gives them no task labels, and one test set for all."""
    whole = CORe50(scenario="nc", dataset_root=dataset_root)
    return nc_benchmark(
        _concat_taskaware_classification_datasets([batch.dataset for batch in whole.train_stream]),
        whole.test_stream[0].dataset,
        len(whole.train_stream),
        task_labels=True,
        fixed_class_order=whole.classes_order,
        per_exp_classes=dict(enumerate(whole.n_classes_per_exp)),
        class_ids_from_zero_in_each_exp=True,
    )


ROTATED_MNIST = replace(
    PERMUTED_MNIST,
    name="rotated-mnist",
    scenario=_rotated_mnist,
    settings={**PERMUTED_MNIST.settings, "tasks": 10},
)

SPLIT_FASHION_MNIST = replace(
    SPLIT_MNIST,
    name="split-fashion-mnist",
    scenario=partial(split_in_order, SplitFMNIST, 10, 5),
    download=downloader("fashionmnist", get_fmnist_dataset),
    normalisation=((0.286,), (0.353,)),
)

SPLIT_CIFAR10 = Benchmark(
    "split-cifar10",
    partial(split_in_order, SplitCIFAR10, 10, 5),
    paper_resnet,
    settings={"tasks": 5, "epochs": 10, "batch_size": 64},
    download=downloader("cifar10", get_cifar10_dataset),
    normalisation=((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
)

# Avalanche normalises it as it does CIFAR-10.
SPLIT_TINY_IMAGENET = replace(
    SPLIT_CIFAR10,
    name="split-tiny-imagenet",
    scenario=partial(split_in_order, SplitTinyImageNet, 200, 10),
    settings={"tasks": 10, "epochs": 10, "batch_size": 64},
    download=downloader("tinyimagenet", TinyImagenet),
)

CORE50 = Benchmark(
    "core50",
    _core50,
    PRETRAINED_RESNET,
    settings={"tasks": 9, "epochs": 1, "batch_size": 64, "image_size": 128},
    download=downloader("core50", CORe50Dataset),
    normalisation=((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
)
