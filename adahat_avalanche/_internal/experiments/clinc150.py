"""CLINC150 (Larson et al., 2019): requests to an assistant, in ten domains of fifteen intents."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.datasets import default_dataset_location
from avalanche.benchmarks.scenarios.deprecated.generators import dataset_benchmark
from avalanche.benchmarks.utils import _make_taskaware_classification_dataset

from adahat_avalanche._internal.files import atomic_write

_SOURCE = "https://raw.githubusercontent.com/clinc/oos-eval/master/data"
_FILES = ("data_full.json", "domains.json")

Folder = str | os.PathLike[str] | None


def download_clinc150(dataset_root: Folder = None) -> None:
    """Fetch the files that the folder lacks."""
    for path in _paths(dataset_root):
        if not path.exists():
            with urlopen(f"{_SOURCE}/{path.name}", timeout=30) as response:
                content = response.read()
            with atomic_write(path) as file:
                file.write(content)


def clinc150(n_tasks: int, seed: int, dataset_root: Folder = None) -> CLScenario:
    """A task for each domain, whatever the seed. Inputs are strings. Out-of-scope ones are left out."""
    paths = _paths(dataset_root)
    try:
        requests, domains = (json.loads(path.read_bytes()) for path in paths)
        train, test = (
            [_task(requests[part], intents, task) for task, intents in enumerate(domains.values())]
            for part in ("train", "test")
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{' or '.join(map(str, paths))} is damaged or is not CLINC150's ({type(error).__name__}: "
            f"{error}). Delete both, and they are downloaded again."
        ) from error
    return dataset_benchmark(train, test)


def _paths(dataset_root: Folder) -> list[Path]:
    return [Path(dataset_root or default_dataset_location("clinc150"), name) for name in _FILES]


def _task(requests: list[list[str]], intents: list[str], task: int) -> Any:
    examples = [(text, intents.index(intent)) for text, intent in requests if intent in intents]
    targets = [label for _, label in examples]
    return _make_taskaware_classification_dataset(examples, targets=targets, task_labels=task)
