"""Two tasks of five epochs on data with costly, deterministic transforms, tested after each task."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from avalanche.benchmarks import RotatedMNIST, nc_benchmark
from avalanche.training import Naive
from torchvision.datasets import ImageFolder
from torchvision.transforms import CenterCrop, Compose, Normalize, Resize, ToTensor

from adahat_avalanche import AdaHAT
from adahat_avalanche._internal.experiments.networks import paper_mlp
from timing.commands import _photos
from timing.turns import show, totals
from timing.whole_runs import _show_accuracies, run, with_fast_data

TASKS, EPOCHS, SIDE = 2, 5, 32


def rotated_mnist() -> None:
    benchmark, accuracies = RotatedMNIST(TASKS, return_task_id=True, seed=0), []
    kinds = Naive, with_fast_data(Naive), AdaHAT
    naive, with_plugin, adahat = totals(*(run(_longer(kind), benchmark, accuracies) for kind in kinds))
    show("`AdaHAT`, `RotatedMNIST`", adahat, "`Naive`", naive, faster=True)
    show("`Naive` with `FastDataPlugin`", with_plugin, "`Naive`", naive, faster=True)
    _show_accuracies(accuracies)


def photos() -> None:
    transform = Compose([Resize(36), CenterCrop(SIDE), ToTensor(), Normalize(0.5, 0.25)])
    with TemporaryDirectory() as root:
        train, test = (
            ImageFolder(_photos(Path(root, name), TASKS * count), transform)
            for name, count in {"train": 1000, "test": 250}.items()
        )
        benchmark = nc_benchmark(train, test, TASKS, True, seed=0, class_ids_from_zero_in_each_exp=True)
        kinds = _longer(Naive), _longer(Naive, num_workers=2), _longer(AdaHAT)
        naive, with_workers, adahat = totals(
            *(run(kind, benchmark, [], network=lambda _: paper_mlp(3 * SIDE**2)) for kind in kinds)
        )
    show("`AdaHAT`, a folder of photos", adahat, "`Naive`", naive, faster=True)
    show("`AdaHAT`, a folder of photos", adahat, "`Naive` with two workers", with_workers, faster=True)


def _longer(kind: Callable[..., Any], **loader_options: Any) -> Callable[..., Any]:
    def build(**settings: Any) -> Any:
        strategy = kind(**settings | {"train_epochs": EPOCHS})
        strategy.train = partial(strategy.train, **loader_options)
        strategy.eval = partial(strategy.eval, **loader_options)
        return strategy

    return build
