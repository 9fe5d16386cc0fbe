"""SparseHAT beside its rivals, and without each of its parts.

    python benchmarks/weight_masks.py mnist-tuning mnist long published mnist-ablation
    python benchmarks/weight_masks.py mnist narrow-cifar --draw
    python benchmarks/weight_masks.py cifar-ablation
    python benchmarks/weight_masks.py cifar --only sparse-hat wsn
    python benchmarks/weight_masks.py cifar --device cuda --seeds 3 --jobs 16

Runs are stored in benchmarks/results/weight-masks and reused.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple
from unittest.mock import patch

import loky
from cropped_resnet import CROPPED_CIFAR100, narrow_resnet
from filelock import FileLock
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from rationing import small_mlp

from adahat_avalanche import Benchmark, Result, backward_transfer
from adahat_avalanche._internal.experiments.baselines import Baseline
from adahat_avalanche._internal.experiments.baselines.taper import Taper
from adahat_avalanche._internal.experiments.benchmarks import PERMUTED_MNIST, first_tasks
from adahat_avalanche._internal.experiments.networks import paper_mlp
from adahat_avalanche._internal.experiments.running import references
from adahat_avalanche._internal.experiments.running.jobs import Job, find_method
from adahat_avalanche._internal.experiments.running.recording import model_bytes
from adahat_avalanche._internal.experiments.running.runs import execute, remove_checkpoints
from adahat_avalanche._internal.experiments.running.training import Learner, cpu_threads, repeatable
from adahat_avalanche._internal.methods import sparse_attention

RESULTS = Path(__file__).parent / "results" / "weight-masks"
FIGURE = Path(__file__).parent.parent / "docs" / "figures" / "weight-masks.png"
# Each method's grid, and the number of tasks on which it is searched.
Grids = dict[str, tuple[dict[str, list[Any]], int]]
MNIST_GRIDS: Grids = {
    "wsn": ({"density": [0.3, 0.5], "score_size": [0.003, 0.01]}, 5),
    "supsup": ({"density": [0.05, 0.1, 0.3, 0.5]}, 3),
    "packnet": ({"keep": [0.05, 0.1, 0.2]}, 20),
    "der++": ({"alpha": [0.1, 0.5]}, 3),
    "pnn": ({"column_width": [32, 100]}, 3),
    "rationed-hat": ({}, 5),
}
CIFAR_GRIDS: Grids = {
    "sparse-hat": ({}, 0),
    "supsup": ({"density": [0.1, 0.3]}, 2),
    "wsn": ({"density": [0.3, 0.5]}, 3),
    "packnet": ({"keep": [0.1, 0.25]}, 5),
    "rationed-hat": ({}, 0),
    "der++": ({"alpha": [0.1, 0.5]}, 2),
}
# For a processor alone: a ResNet of half the width, for fewer epochs.
NARROW_CIFAR100 = replace(CROPPED_CIFAR100, network=partial(narrow_resnet, 32))
NARROW = {"folder": "narrow", "epochs": 8}
WITHOUT = {
    "soft gates": {"_SOFTNESS": 0.0},
    "the last task's mask": {"_INHERITED": 0.0, "_hands_on_scores": lambda *_: False},
    "the last task's scores": {"_hands_on_scores": lambda *_: False},
    "denser convolutions": {"_LEAST_IN_KERNELS": 0},
    "the warm-up": {"_WARM_UP": 1e-9},
    "weights of one size": {"make_signed_constant": lambda *_: None},
    "sparsity": {"_DENSITIES": (0.45, 0.45)},
}


class Score(NamedTuple):
    accuracy: float
    transfer: float
    total_bytes: float
    task_bytes: float

    @classmethod
    def of(cls, final: list[float], transfer: float, sizes: list[int]) -> Score:
        return cls(100 * fmean(final), 100 * transfer, sizes[-1], (sizes[-1] - sizes[0]) / (len(sizes) - 1))


Run = Callable[[], Score]
Rows = dict[str, list[Run]]


def result(benchmark: Benchmark, method: str, folder: str = "", **settings: Any) -> Result:
    job = Job.of(benchmark, method, None if method == "independent" else find_method(method)[1]).changed(
        settings
    )
    out = RESULTS / benchmark.name / folder / job.folder
    finished = execute(job, out)
    remove_checkpoints(out)
    return finished


def score(benchmark: Benchmark, method: str, **settings: Any) -> Score:
    run = result(benchmark, method, **settings)
    return Score.of(run.accuracy[-1], backward_transfer(run.accuracy), run.model_bytes)


def runs(benchmark: Benchmark, method: str, seeds: int = 1, **settings: Any) -> list[Run]:
    return [partial(score, benchmark, method, seed=seed, **settings) for seed in range(seeds)]


def separate(benchmark: Benchmark, network: Any, folder: str, count: int = 0, **settings: Any) -> Score:
    """A tapered network for each task. They do not affect each other, so a few may stand for `count`."""
    with patch.object(references, "Baseline", partial(Baseline, plugins=[Taper()])):
        run = result(replace(benchmark, network=network), "independent", folder, **settings)
    size = model_bytes(network())
    return Score.of(
        run.accuracy[-1], 0, [size * tasks for tasks in range(1, (count or run.settings["tasks"]) + 1)]
    )


def streamed(tasks: int, seed: int) -> dict[str, Any]:
    """SparseHAT on Permuted MNIST, with each task tested as it ends and again after the last.

    Testing all tasks after each would take longer than the training.
    """
    path = RESULTS / f"streamed-{tasks}-tasks-seed-{seed}.json"
    if not path.exists():
        job = Job.of(PERMUTED_MNIST, *find_method("sparse-hat")).changed({"tasks": tasks, "seed": seed})
        run: dict[str, Any] = {"settings": job.settings, "learned": [], "model_bytes": []}
        with repeatable():
            scenario, network = job.tasks_and_network()
            train, test = first_tasks(scenario, tasks)
            learner = Learner(job.build_strategy, network, job.settings)
            for task in range(tasks):
                learner.train(task, train[task])
                run["learned"] += learner.test([test[task]])
                run["model_bytes"].append(model_bytes(learner.strategy.model))
            run["final"] = learner.test(test)
        path.write_text(json.dumps(run) + "\n")
    return json.loads(path.read_text())


def first_of_streams(tasks: int) -> list[Run]:
    """SparseHAT does not know how many tasks will come, so a long run's first tasks are a short run."""

    def first(length: int, seed: int) -> Score:
        run = streamed(length, seed)
        final, learned = run["final"][:tasks], run["learned"][:tasks]
        return Score.of(final, fmean(final) - fmean(learned), run["model_bytes"][:tasks])

    return [partial(first, length, seed) for seed, length in enumerate([250, 50, 50]) if tasks <= length]


def points_of(grid: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def tuning(benchmark: Benchmark, grids: Grids, **settings: Any) -> Rows:
    """On held-out data. Each method is also tried at its defaults, with the taper switched the other way."""
    rows: Rows = {}
    for method, (grid, tasks) in grids.items():
        is_tapered = Job.of(benchmark, *find_method(method)).defaults["taper"]
        for point in [*points_of(grid), {"taper": not is_tapered}]:
            rows[f"{method} {point}"] = runs(benchmark, method, tasks=tasks, **settings, **point)
    return rows


def on_mnist() -> Rows:
    alone = partial(partial, separate, PERMUTED_MNIST, tasks=5, count=20)
    return {
        "sparse-hat": first_of_streams(20),
        **{name: runs(PERMUTED_MNIST, name, 3) for name in ("supsup", "wsn")},
        **{name: runs(PERMUTED_MNIST, name) for name in ("packnet", "rationed-hat", "der++", "pnn")},
        "small networks": [alone(partial(small_mlp, (17, 80)), "small")],
        "full networks": [alone(partial(paper_mlp, 28 * 28), "full")],
    }


def published() -> Rows:
    benchmark = replace(PERMUTED_MNIST, network=partial(small_mlp, (100, 100)))
    return {
        f"{name} taper={taper}": runs(benchmark, name, folder="100-100", tasks=10, epochs=5, taper=taper)
        for name, taper in product(["wsn", "supsup"], [False, True])
    }


def on_cifar(benchmark: Benchmark, width: int, seeds: int, device: str, **settings: Any) -> Rows:
    """`width` is that of the ResNet's first stage."""

    def tuned(method: str, seed: int) -> Score:
        return score(benchmark, method, seed=seed, device=device, **settings, **best_on_cifar(method, device))

    def alone(channels: int) -> list[Run]:
        within = {**settings, "folder": f"separate-{channels}", "device": device}
        return [partial(separate, benchmark, partial(narrow_resnet, channels), **within)]

    return {
        **{method: [partial(tuned, method, seed) for seed in range(seeds)] for method in CIFAR_GRIDS},
        "small networks": alone(width * 3 // 8),
        "full networks": alone(width),
    }


def best_on_cifar(method: str, device: str) -> dict[str, Any]:
    """The point of its grid that is best on held-out data, at half the width."""
    run = partial(score, NARROW_CIFAR100, method, validation=0.2, device=device, **NARROW)
    grid, tasks = CIFAR_GRIDS[method]
    with FileLock(Path("runs", "weight-masks", f"{method}.lock")):  # Every seed asks for the same runs.
        return max(points_of(grid), key=lambda point: run(tasks=tasks, **point)) if grid else {}


def ablation(benchmark: Benchmark, **settings: Any) -> Rows:
    run = partial(score, benchmark, "sparse-hat", **settings)

    def without(part: str) -> Score:
        with patch.multiple(sparse_attention, **WITHOUT[part]):
            return run(folder="without-" + part.replace("'", "").replace(" ", "-"))

    return {
        "all parts": [partial(run, folder="ablation")],
        "without the taper": [partial(run, folder="ablation", taper=False)],
        **{f"without {part}": [partial(without, part)] for part in WITHOUT},
    }


def studies(device: str = "cpu", seeds: int = 1) -> dict[str, Rows]:
    """The arguments are those of the CIFAR-100 runs."""
    return {
        "mnist-tuning": tuning(PERMUTED_MNIST, MNIST_GRIDS, validation=0.1),
        "mnist": on_mnist(),
        "long": {f"sparse-hat {tasks}": first_of_streams(tasks) for tasks in (50, 250)},
        "published": published(),
        "mnist-ablation": ablation(PERMUTED_MNIST, tasks=3, validation=0.1),
        "cifar": on_cifar(CROPPED_CIFAR100, 64, seeds, device),
        "narrow-cifar": on_cifar(NARROW_CIFAR100, 32, seeds, device, tasks=10, **NARROW),
        "cifar-ablation": ablation(NARROW_CIFAR100, tasks=6, epochs=8, validation=0.2, device=device),
    }


def draw(panels: dict[str, dict[str, list[Score]]]) -> None:
    figure = Figure(figsize=(2.5 + 5 * len(panels), 3.8), layout="constrained")
    names = list(dict.fromkeys(name for rows in panels.values() for name in rows))
    for ax, (title, rows) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for name, row in rows.items():
            accuracy, _, size, _ = map(fmean, zip(*row, strict=True))
            place = names.index(name)
            style = {"color": f"C{place}", "markersize": 7 if place else 14}
            ax.plot(size / 1e6, accuracy, "*osD^vPXh"[place], label=name, **style)
        ax.set(xscale="log", xlabel="The whole model (MB)", ylabel="Average accuracy (%)", title=title)
        ax.xaxis.set_minor_formatter("")
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.grid(alpha=0.25)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(FIGURE, dpi=110)


def print_row(name: str, row: list[Score]) -> None:
    accuracies, *others = zip(*row, strict=True)
    spread = f" ± {stdev(accuracies):.2f}" if len(row) > 1 else ""
    transfer, total, each = map(fmean, others)
    sizes = f"{total / 1e6:.2f} | {each / 1e3:.1f}"
    print(f"| {name} | {len(row)} | {fmean(accuracies):.2f}{spread} | {transfer:.2f} | {sizes} |", flush=True)


def on_one_thread(run: Run) -> Score:
    with cpu_threads(1):
        return run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=list(studies()))
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose names begin so")
    parser.add_argument("--device", default="cpu", help="for CIFAR-100")
    parser.add_argument("--seeds", type=int, default=1, help="for CIFAR-100")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--draw", action="store_true", help="plot those of mnist, cifar and narrow-cifar")
    arguments = parser.parse_args()
    workers = loky.get_reusable_executor(arguments.jobs)
    started = {
        study: {
            name: [workers.submit(on_one_thread, run) for run in row]
            for name, row in studies(arguments.device, arguments.seeds)[study].items()
            if name.startswith(tuple(arguments.only))
        }
        for study in arguments.studies
    }
    found: dict[str, dict[str, list[Score]]] = {}
    for study, rows in started.items():
        print(f"\n{study}\n\n| | Seeds | Accuracy (%) | BWT | Model (MB) | A task (kB) |")
        for name, row in rows.items():
            found.setdefault(study, {})[name] = [run.result() for run in row]
            print_row(name, found[study][name])
    if arguments.draw:
        titles = {
            "mnist": "Permuted MNIST, 20 tasks",
            "cifar": "Split CIFAR-100, 20 tasks",
            "narrow-cifar": "Split CIFAR-100, 10 tasks, half the width",
        }
        draw({title: found[study] for study, title in titles.items() if study in found})
