"""The built-in benchmarks: tasks, a network and the settings that go with them."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.classic import SplitCIFAR100, SplitMNIST
from avalanche.benchmarks.datasets import default_dataset_location
from avalanche.benchmarks.datasets.external_datasets.cifar import get_cifar100_dataset
from avalanche.benchmarks.datasets.external_datasets.mnist import get_mnist_dataset
from avalanche.benchmarks.scenarios.deprecated.generators import dataset_benchmark, tensors_benchmark
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from adahat_avalanche._internal.experiments.clinc150 import clinc150, download_clinc150
from adahat_avalanche._internal.experiments.networks import paper_mlp, paper_resnet
from adahat_avalanche._internal.experiments.permuted_mnist import permuted_mnist
from adahat_avalanche._internal.experiments.settings import Settings
from adahat_avalanche._internal.validation import Requirement, whole_number

PRETRAINED_RESNET = "resnet18.a1_in1k"


@dataclass(frozen=True)
class Benchmark:
    """What methods are compared on.

    Attributes:
        name: Stored with each result. Runs are reused by name, so rename a benchmark that you change.
        scenario: Takes the number of tasks and a seed, and returns an Avalanche benchmark with task labels.
        network: Returns a fresh network: an Avalanche multi-task model, or any that ends in `nn.Linear`.
            Or the timm or Hugging Face name of a pretrained one.
        settings: Defaults for every method, such as `tasks`, `epochs` and `batch_size`.
        tuned: Defaults for single methods, by the method's name.
        download: Fetches the data. It is called before workers start, so that they do not all fetch it.
        normalisation: The means and deviations with which its images' channels were normalised, if they do
            not run from 0 to 1. A pretrained network undoes that, and applies its own.
    """

    name: str
    scenario: Callable[[int, int], CLScenario]
    network: Callable[[], nn.Module] | str
    settings: Settings = field(default_factory=dict)
    tuned: Mapping[str, Settings] = field(default_factory=dict)
    download: Callable[..., object] = lambda **_: None
    normalisation: tuple[Sequence[float], Sequence[float]] | None = None

    def reading(self, folder: str | os.PathLike[str]) -> Benchmark:
        """The same, with its files in `folder`, which `scenario` and `download` get as `dataset_root`."""
        if "dataset_root" not in inspect.signature(self.scenario).parameters:
            raise ValueError(f"{self.name} takes no folder for its data. Leave data out.")
        root = {"dataset_root": Path(folder).expanduser().absolute()}
        return replace(self, scenario=partial(self.scenario, **root), download=partial(self.download, **root))


def permuted_digits(n_tasks: int, seed: int = 0) -> CLScenario:
    """An Avalanche benchmark that needs no download: scikit-learn's digits, shuffled anew for each task.

    Images are 1 × 8 × 8 and task labels count from 0. Every task has the same 1,347 training and 450 test
    digits; `seed` draws the permutations of the pixels.
    """
    n_tasks = whole_number().check("n_tasks", n_tasks)
    pixels, labels = load_digits(return_X_y=True)
    pixels = ((pixels - pixels.mean()) / pixels.std()).astype(np.float32)
    x_train, x_test, y_train, y_test = train_test_split(pixels, labels, stratify=labels, random_state=0)
    generator = np.random.default_rng(seed)
    permutations = [generator.permutation(64) for _ in range(n_tasks)]

    def stream(x: np.ndarray, y: np.ndarray) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(torch.tensor(x.take(p, axis=1)).view(-1, 1, 8, 8), torch.tensor(y)) for p in permutations]

    return tensors_benchmark(stream(x_train, y_train), stream(x_test, y_test), task_labels=range(n_tasks))


def split_in_order(
    split: Callable[..., CLScenario],
    classes: int,
    parts: int,
    n_tasks: int,
    seed: int,
    dataset_root: Path | None = None,
) -> CLScenario:
    """One of Avalanche's splits, in the classes' order whatever the seed. A run takes its first parts."""
    return split(
        parts,
        fixed_class_order=list(range(classes)),
        return_task_id=True,
        class_ids_from_zero_in_each_exp=True,
        dataset_root=dataset_root,
    )


def downloader(name: str, fetch: Callable[[Any], object]) -> Callable[..., None]:
    """A benchmark's `download`. `fetch` takes the folder, or None for Avalanche's folder `name`."""
    return partial(_download, name, fetch)


def _download(name: str, fetch: Callable[[Any], object], dataset_root: Path | None = None) -> None:
    try:
        fetch(dataset_root)
    except (OSError, RuntimeError) as error:
        raise ConnectionError(
            f"Could not download {name} ({' '.join(str(error).split())}). Check the connection, copy its "
            f"files into {dataset_root or default_dataset_location(name)}, or use permuted-digits, which "
            "needs no download."
        ) from error


def first_tasks(scenario: CLScenario, tasks: int | None) -> tuple[list[Any], list[Any]]:
    """The training and the test experiences of the first `tasks` tasks, or of all."""
    train, test = list(scenario.train_stream), list(scenario.test_stream)
    if len(train) != len(test):
        raise ValueError(
            f"The benchmark has {len(train)} training and {len(test)} test experiences. Give it one test "
            "experience for each task."
        )
    available = Requirement(
        f"a whole number from 1 to {len(train)}, since the benchmark has {len(train)} tasks",
        whole_number(at_most=len(train)).or_none().accepts,
    )
    tasks = available.check("tasks", tasks)
    return train[:tasks], test[:tasks]


@lru_cache(maxsize=1)
def hold_out(scenario: CLScenario, share: float) -> CLScenario:
    """The same tasks, tested on a `share` of their training examples, which they no longer train on."""
    kept, held = [], []
    for experience in scenario.train_stream:
        dataset = experience.dataset
        # One fixed order, so that an image held out of one permuted task is held out of all.
        order = np.random.default_rng(0).permutation(len(dataset)).tolist()
        size = round(share * len(dataset))
        if not 0 < size < len(dataset):
            raise ValueError(
                f"validation={share} holds out {size} of a task's {len(dataset)} examples. Choose a share "
                "that leaves some on both sides."
            )
        held.append(dataset.subset(sorted(order[:size])))
        kept.append(dataset.subset(sorted(order[size:])))
    return dataset_benchmark(kept, held)


def with_fewer_examples(scenario: CLScenario, per_class: int) -> CLScenario:
    """The same tasks and tests, with at most `per_class` training examples of each class, always the same."""
    kept = []
    for experience in scenario.train_stream:
        targets, chosen = list(map(int, experience.dataset.targets)), []
        taken: Counter[int] = Counter()
        for place in np.random.default_rng(0).permutation(len(targets)).tolist():
            taken[targets[place]] += 1
            if taken[targets[place]] <= per_class:
                chosen.append(place)
        kept.append(experience.dataset.subset(sorted(chosen)))
    return dataset_benchmark(kept, [experience.dataset for experience in scenario.test_stream])


# The tuned values come from benchmarks/tune_baselines.py.
PERMUTED_DIGITS = Benchmark(
    "permuted-digits",
    permuted_digits,
    partial(paper_mlp, 8 * 8),
    settings={"tasks": 5, "epochs": 10, "batch_size": 32},
    tuned={
        "ewc": {"ewc_lambda": 10000},
        "lwf": {"lwf_lambda": 30},
        "si": {"si_lambda": 3000},
        "mas": {"mas_lambda": 1},
    },
    normalisation=((0.3053,), (0.376,)),
)

PERMUTED_MNIST = Benchmark(
    "permuted-mnist",
    permuted_mnist,
    partial(paper_mlp, 28 * 28),
    settings={"tasks": 20, "epochs": 2, "batch_size": 128},
    tuned={
        "ewc": {"ewc_lambda": 1000},
        "lwf": {"lwf_lambda": 30},
        "si": {"si_lambda": 30},
        "mas": {"mas_lambda": 0.01},
    },
    download=downloader("mnist", get_mnist_dataset),
    normalisation=((0.1307,), (0.3081,)),
)

SPLIT_MNIST = replace(
    PERMUTED_MNIST,
    name="split-mnist",
    scenario=partial(split_in_order, SplitMNIST, 10, 5),
    settings={**PERMUTED_MNIST.settings, "tasks": 5},
)

SPLIT_CIFAR100 = Benchmark(
    "split-cifar100",
    partial(split_in_order, SplitCIFAR100, 100, 20),
    paper_resnet,
    settings={"tasks": 20, "epochs": 20, "batch_size": 64},
    download=downloader("cifar100", get_cifar100_dataset),
    normalisation=((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
)

SPLIT_CIFAR100_10 = replace(
    SPLIT_CIFAR100,
    name="split-cifar100-10",
    scenario=partial(split_in_order, SplitCIFAR100, 100, 10),
    network=PRETRAINED_RESNET,
    settings={"tasks": 10, "epochs": 5, "batch_size": 64},
)

CLINC150 = Benchmark(
    "clinc150",
    clinc150,
    "sentence-transformers/all-MiniLM-L6-v2",
    settings={"tasks": 10, "epochs": 3, "batch_size": 32},
    download=downloader("clinc150", download_clinc150),
)
