"""Choose each baseline's main hyperparameter on data held out of the training set.

    python benchmarks/tune_baselines.py --benchmarks permuted-digits permuted-mnist
    python benchmarks/tune_baselines.py --benchmarks split-cifar100 --device cuda --jobs 8

It prints every value's average accuracy. The best go into the benchmark's `tuned`. The runs are stored in
benchmarks/results/tuning, so an interrupted search goes on where it stopped.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cropped_resnet import narrow_resnet

from adahat_avalanche import average_accuracy
from adahat_avalanche._internal.experiments.benchmarks import SPLIT_CIFAR100
from adahat_avalanche._internal.experiments.running.sweeps import plan, sweep

RESULTS = Path(__file__).parent / "results" / "tuning"

GRIDS = {
    "ewc": [30, 100, 300, 1000, 3000, 10000, 30000],
    "lwf": [0.1, 1, 3, 10, 30, 100],
    "si": [10, 30, 100, 300, 1000, 3000, 10000, 30000],
    "mas": [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3],
}
CIFAR_GRIDS = {"ewc": [40, 500, 5000, 50000], "lwf": [0.1, 1, 10, 100]}

# Small enough for a CPU: a ResNet-18 of a quarter of the width.
NARROW = replace(SPLIT_CIFAR100, name="narrow-cifar100", network=partial(narrow_resnet, 16))

SEARCHES = {
    "permuted-digits": (GRIDS, {"validation": 0.2}),
    "permuted-mnist": (GRIDS, {"validation": 0.1, "tasks": 6}),
    "split-cifar100": (CIFAR_GRIDS, {"validation": 0.1, "epochs": 5}),
    NARROW.name: (CIFAR_GRIDS, {"validation": 0.2, "tasks": 4, "epochs": 2}),
}

# Apart from the seeds of the reported runs, so the values are not fitted to their permutations.
SEED = 100


def tune(benchmark: str, changes: dict[str, Any], out: Path, jobs: int | None) -> None:
    grids, settings = SEARCHES[benchmark]
    swept = {f"{method}_lambda": values for method, values in grids.items()}
    tasks = NARROW if benchmark == NARROW.name else benchmark
    runs = sweep(plan(tasks, list(grids), [SEED], False, settings | changes | swept), out, jobs)
    for method, values in grids.items():
        own = [run for run in runs if run.method == method]
        scores = {run.settings[f"{method}_lambda"]: average_accuracy(run.accuracy) for run in own}
        best = max(scores, key=scores.__getitem__)
        cells = ", ".join(f"{value:g}: {scores[value]:.1%}" for value in values)
        remark = ", at the grid's edge: widen it" if best in (values[0], values[-1]) else ""
        print(f"{benchmark}, {method}_lambda. {cells}. Best: {best:g}{remark}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--benchmarks", nargs="+", choices=SEARCHES, required=True)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, help="runs at a time (default: as the cores allow; 1 on a GPU)")
    parser.add_argument("--tasks", type=int, help="fewer, for a shorter search")
    parser.add_argument("--epochs", type=int, help="fewer, for a shorter search")
    arguments = parser.parse_args()
    changes = {name: value for name in ("device", "tasks", "epochs") if (value := getattr(arguments, name))}
    for benchmark in arguments.benchmarks:
        tune(benchmark, changes, arguments.out / benchmark, arguments.jobs)


if __name__ == "__main__":
    main()
