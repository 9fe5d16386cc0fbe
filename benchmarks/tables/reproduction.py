"""The tables of docs/reproduction.md, from the runs of reproduce.py, causes.py and authors_package.py."""

import json
from statistics import fmean
from typing import NamedTuple

from adahat_avalanche._internal import scores
from adahat_avalanche._internal.experiments.catalog import PROPER_NAMES, REFERENCES
from adahat_avalanche._internal.experiments.results import with_references

from .cells import RESULTS, aa, bwt, percent, runs

TASKS = 20


class Published(NamedTuple):
    aa: float
    deviation: float
    fr: float
    bwt: float
    fwt: float

    def cells(self):
        return f"{self.aa:.2f} ± {self.deviation:.2f}", *(f"{score:.2f}" for score in self[2:])


# Table 1 of Wang et al. (2024).
PAPER = {
    "mnist": {
        "adahat": Published(79.90, 2.40, -19.43, -14.68, -2.49),
        "hat": Published(67.64, 1.27, -33.70, -0.11, -30.54),
        "hat-random": Published(66.43, 1.21, -35.10, -0.27, -1.47),
        "hat-const-alpha": Published(68.08, 1.18, -33.20, -0.001, -1.39),
        "hat-const-1": Published(48.83, 4.35, -55.14, -49.68, -3.14),
        "ewc": Published(52.25, 2.46, -51.38, -42.04, -8.86),
        "lwf": Published(26.95, 1.80, -80.35, -72.59, -0.04),
        "finetuning": Published(32.62, 1.60, -73.78, -68.10, 0.10),
        "freezing": Published(14.73, 0.48, -94.04, 0.00, -87.13),
    },
    "cifar": {
        "adahat": Published(38.74, 2.24, -62.37, -42.11, -5.49),
        "hat": Published(32.44, 1.58, -74.71, -45.59, -18.75),
        "hat-random": Published(31.41, 1.29, -76.98, -48.80, -7.18),
        "hat-const-alpha": Published(32.16, 2.48, -75.04, -44.49, -5.45),
        "hat-const-1": Published(32.40, 1.40, -75.58, -48.80, -7.14),
        "ewc": Published(30.23, 1.61, -79.84, -54.05, -9.80),
        "lwf": Published(34.56, 0.94, -70.91, -48.03, 4.23),
        "finetuning": Published(24.34, 0.73, -91.66, -54.00, 2.61),
        "freezing": Published(23.22, 0.96, -94.73, 0.00, -57.53),
    },
}


CAUSES = {
    "**EWC**, ours": "mnist-table/ewc",
    "With the authors' weight, 5000": "mnist-untuned/ewc,ewc_lambda=5000.0",
    "That, with coupled decay and no clipping": (
        "mnist-coupled/ewc,decoupled=False,clip_norm=0.0,ewc_lambda=5000.0"
    ),
    "Weight 5000, with batch normalisation": "mnist-causes/ewc-batch-norm",
    "The authors' penalty": "mnist-causes/ewc-theirs",
    "The authors' penalty, with batch normalisation": "mnist-causes/ewc-theirs-batch-norm",
    "**Finetuning**, ours": "mnist-table/finetuning",
    "With coupled decay and no clipping": "mnist-coupled/finetuning,decoupled=False,clip_norm=0.0",
    "**LwF**, ours": "mnist-table/lwf",
    "With the authors' weight, 0.1": "mnist-untuned/lwf,lwf_lambda=0.1",
}


def seeds_of(data, method):
    references = [run for name in REFERENCES for run in runs(f"{data}-table", method=name)]
    return with_references(runs(f"{data}-table", method=method) + references)


def fr(run):
    return scores.forgetting_ratio(run.accuracy, run.references["joint"], run.references["random"])


def fwt(run):
    return scores.forward_transfer(run.accuracy, run.references["independent"])


def beside(ours, published):
    return [
        f"{cell} ({theirs})" if cell else "" for cell, theirs in zip(ours, published.cells(), strict=True)
    ]


def main_table(data, tuned=()):
    yield "Method", "AA", "FR", "BWT", "FWT"
    for method, published in PAPER[data].items():
        seeds = seeds_of(data, method)
        ours = aa(seeds), percent(map(fr, seeds)), bwt(seeds), percent(map(fwt, seeds))
        yield PROPER_NAMES[method] + ", tuned" * (method in tuned), *beside(ours, published)


def mnist():
    yield from main_table("mnist", tuned=("ewc", "lwf"))


def cifar():
    yield from main_table("cifar")
    for method in ("adahat", "hat"):
        seeds = runs("cifar-20-epochs", method=method)
        ours = aa(seeds), "", bwt(seeds), ""
        yield f"{PROPER_NAMES[method]}, **20 epochs**", *beside(ours, PAPER["cifar"][method])


def authors_package():
    stored = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("mnist-authors/adahat-seed-*"))]
    theirs = [fmean(run["final"]) for run in stored]
    changes = [fmean(run["final"][:-1]) - fmean(run["learned"][:-1]) for run in stored]
    ours = runs("mnist-table", method="adahat")[: len(stored)]
    yield "AdaHAT", *(f"Seed {seed}" for seed in range(len(stored))), "AA", "BWT"
    yield "Their package", *(percent([score]) for score in theirs), percent(theirs), percent(changes)
    yield "Ours", *(aa([run]) for run in ours), aa(ours), bwt(ours)


def causes():
    yield "Seed 0", "Just learned", "AA", "BWT"
    for label, folder in CAUSES.items():
        (run,) = runs(folder, seed=0)
        yield label, percent([fmean(row[-1] for row in run.accuracy)]), aa([run]), bwt([run])


def implied_reference():
    def implied(accuracy, backward, forward):
        return accuracy - (TASKS - 1) / TASKS * (backward + forward)

    def ours(run):
        return implied(
            scores.average_accuracy(run.accuracy), scores.backward_transfer(run.accuracy), fwt(run)
        )

    yield "Method", "MNIST, ours", "MNIST, the paper", "CIFAR-100, ours", "CIFAR-100, the paper"
    for method in PAPER["mnist"]:
        cells = []
        for data, table in PAPER.items():
            row = table[method]
            cells += [100 * fmean(map(ours, seeds_of(data, method))), implied(row.aa, row.bwt, row.fwt)]
        yield PROPER_NAMES[method], *(f"{cell:.1f}" for cell in cells)


def long():
    yield "Method", "AA", "BWT"
    adahat, *others = PAPER["mnist"]
    for method in [adahat, "adahat-no-sum", "adahat-no-reg", *others]:
        seeds = runs("mnist-long", method=method)
        yield PROPER_NAMES[method] + ", tuned" * (method in ("ewc", "lwf")), aa(seeds), bwt(seeds)


def cifar_alpha():
    tried = {f"1e-{n}": runs("cifar-alpha", alpha=float(f"1e-{n}")) for n in (9, 8, 7, 6)}
    yield "`alpha`", *tried
    yield "AA", *map(aa, tried.values())
    yield "BWT", *map(bwt, tried.values())
