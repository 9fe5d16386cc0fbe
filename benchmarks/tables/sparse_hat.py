"""The tables of docs/sparse-hat.md, from the runs of benchmarks/weight_masks.py."""

import json
from itertools import pairwise
from statistics import fmean

from adahat_avalanche._internal.experiments.catalog import PROPER_NAMES
from adahat_avalanche._internal.experiments.running.recording import model_bytes

from ..cropped_resnet import narrow_resnet
from .cells import RESULTS, aa, percent, runs

COLUMNS = "Seeds", "Accuracy", "The model (MB)", "A task (kB)"


def mnist(folder="", **settings):
    return runs(f"weight-masks/permuted-mnist/{folder}", **settings)


def cifar(folder, **settings):
    return runs(f"weight-masks/split-cifar100/{folder}", **settings)


def cells(accuracies, sizes):
    """From each seed's final accuracies, and its model's bytes after each task."""
    total, each = fmean(s[-1] for s in sizes), fmean((s[-1] - s[0]) / (len(s) - 1) for s in sizes)
    return str(len(sizes)), percent(map(fmean, accuracies)), f"{total / 1e6:.2f}", f"{each / 1e3:,.1f}"


def of_runs(seeds):
    return cells([run.accuracy[-1] for run in seeds], [run.model_bytes for run in seeds])


def of_streams(tasks):
    streams = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("weight-masks/streamed-*.json"))]
    seeds = [run for run in streams if len(run["final"]) >= tasks]
    return cells([run["final"][:tasks] for run in seeds], [run["model_bytes"][:tasks] for run in seeds])


def of_separate(folder, *hidden):
    size = sum(4 * (inputs + 1) * outputs for inputs, outputs in pairwise([28 * 28, *hidden, 10]))
    return cells([run.accuracy[-1] for run in mnist(folder)], [range(size, 21 * size, size)])


def on_mnist():
    yield "Permuted MNIST, 20 tasks", *COLUMNS
    yield "SparseHAT", *of_streams(20)
    for method in "pnn", "supsup", "wsn", "packnet", "rationed-hat", "der++":
        yield PROPER_NAMES[method], *of_runs(mnist(method=method, tasks=20, validation=0))
    yield "A small network for each task (17-80)", *of_separate("small", 17, 80)
    yield "A full network for each task", *of_separate("full", 256, 100, 64)
    for tasks in 50, 250:
        yield f"SparseHAT, {tasks} tasks", *of_streams(tasks)


def of_separate_resnets(channels):
    (run,) = cifar(f"separate-{channels}", tasks=10)
    size = model_bytes(narrow_resnet(channels))
    return cells([run.accuracy[-1]], [range(size, 11 * size, size)])


def on_cifar():
    yield "Split CIFAR-100", *COLUMNS
    yield "*The paper's size: 20 tasks of 20 epochs*", "", "", "", ""
    yield "SparseHAT", *of_runs(cifar("sparse-hat"))
    yield "WSN", *of_runs(cifar("wsn,density=0.5"))
    yield "*Half the width, 10 tasks of 8 epochs*", "", "", "", ""
    for method in "sparse-hat", "der++", "packnet", "wsn", "supsup", "rationed-hat":
        yield PROPER_NAMES[method], *of_runs(cifar("narrow", method=method, validation=0))
    yield "A small network for each task (12 channels)", *of_separate_resnets(12)
    yield "A full network for each task", *of_separate_resnets(32)


def tuning():
    def tried(seeds, *names):
        """Best first. The taper is named only where it is not as in the best."""
        seeds = sorted(seeds, key=lambda run: -fmean(run.accuracy[-1]))
        taper = seeds[0].settings["taper"]

        def point(settings):
            values = ", ".join(str(settings[name]) for name in names) or "as it is"
            return values if settings["taper"] == taper else "untapered" if taper else "tapered"

        scores = "; ".join(f"{point(run.settings)}: {aa([run])}" for run in seeds)
        return str(seeds[0].settings["tasks"]), ", ".join(f"`{name}`" for name in names), scores

    yield "Method", "Tasks", "Setting", "Held-out accuracy, best first"
    for method, names in {
        "wsn": ["density", "score_size"],
        "supsup": ["density"],
        "packnet": ["keep"],
        "der++": ["alpha"],
        "pnn": ["column_width"],
        "rationed-hat": [],
    }.items():
        yield PROPER_NAMES[method], *tried(mnist(method=method, validation=0.1), *names)


def ablation():
    def row(folder, **settings):
        return aa(mnist(folder, **settings)), aa(cifar(folder, precision="bf16", **settings))

    yield "", "Permuted MNIST", "CIFAR-100"
    yield "All parts", *row("ablation", taper=True)
    yield "Without the taper", *row("ablation", taper=False)
    for part in "weights of one size", "the last task's mask", "sparsity", "soft gates", "the warm-up":
        yield f"Without {part}", *row("without-" + part.replace("'", "").replace(" ", "-"))
