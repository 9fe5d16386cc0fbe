"""Choose each baseline's main hyperparameter on data held out of the training set.

    python benchmarks/tune_baselines.py

It prints, as Markdown, every value's average accuracy. The best go into `tuned`, in
adahat_avalanche/experiments/benchmarks.py. An interrupted search goes on where it stopped.
"""

import argparse
from pathlib import Path

from adahat_avalanche.experiments.running.sweeps import compare
from adahat_avalanche.scores import average_accuracy

GRIDS = {
    "ewc": ("ewc_lambda", [30, 100, 300, 1000, 3000, 10000, 30000]),
    "lwf": ("lwf_lambda", [0.1, 1, 3, 10, 30, 100]),
    "si": ("si_lambda", [10, 30, 100, 300, 1000, 3000, 10000, 30000]),
    "mas": ("mas_lambda", [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3]),
}

SEARCHES = {
    "permuted-digits": {"validation": 0.2},
    "permuted-mnist": {"validation": 0.1, "tasks": 6},
}

# Apart from the seeds of the reported runs, so the values are not fitted to their permutations.
SEED = 100


def tune(benchmark: str, out: Path, jobs: int | None) -> None:
    print(f"\n{benchmark}\n\n| Setting | Validation AA (%) at each value | Best |\n| --- | --- | --- |")
    for method, (setting, values) in GRIDS.items():
        settings = {**SEARCHES[benchmark], setting: values}
        runs = compare(benchmark, [method], out=out, seeds=[SEED], references=False, jobs=jobs, **settings)
        scores = {run.settings[setting]: average_accuracy(run.accuracy) for run in runs}
        best = max(scores, key=scores.__getitem__)
        cells = ", ".join(f"{value:g}: {100 * score:.1f}" for value, score in scores.items())
        remark = " (at the grid's edge: widen it)" if best in (values[0], values[-1]) else ""
        print(f"| `{setting}` | {cells} | {best:g}{remark} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--benchmarks", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--out", type=Path, default=Path("runs/tuning"), help="default: %(default)s")
    parser.add_argument("--jobs", type=int, help="runs at a time (default: as the cores allow)")
    arguments = parser.parse_args()
    for benchmark in arguments.benchmarks:
        tune(benchmark, arguments.out / benchmark, arguments.jobs)


if __name__ == "__main__":
    main()
