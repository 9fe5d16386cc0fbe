"""The paper's experiments, as named sweeps.

    python benchmarks/reproduce.py mnist-table mnist-alpha
    python benchmarks/reproduce.py cifar-paper --device cuda --precision bf16

Each is stored in benchmarks/results/NAME, which `adahat report` reads. An interrupted sweep goes on where it
stopped, and a run that two sweeps share is trained once.
"""

import argparse
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cropped_resnet import CROPPED_CIFAR100
from rich.console import Console

from adahat_avalanche._internal.experiments.benchmarks import PERMUTED_MNIST, Benchmark
from adahat_avalanche._internal.experiments.reporting.tables import terminal_table
from adahat_avalanche._internal.experiments.results import FILE_NAME, Result
from adahat_avalanche._internal.experiments.running.jobs import Job
from adahat_avalanche._internal.experiments.running.sweeps import RunsFailedError, plan, sweep
from adahat_avalanche._internal.experiments.settings import PRECISIONS

RESULTS = Path(__file__).parent / "results"

BASELINES = ["finetuning", "freezing", "lwf", "ewc"]
FAMILY = ["adahat", "hat", "hat-random", "hat-const-alpha", "hat-const-1"]
ABLATIONS = ["adahat-no-sum", "adahat-no-reg"]


@dataclass
class Part:
    benchmark: Benchmark
    methods: list[str]
    seeds: int
    settings: dict[str, Any] = field(default_factory=dict)
    references: bool = False


MNIST, CIFAR = PERMUTED_MNIST, CROPPED_CIFAR100
EXPERIMENTS = {
    "mnist-table": [Part(MNIST, FAMILY + BASELINES, 5, references=True)],
    "mnist-long": [
        Part(MNIST, FAMILY + ABLATIONS, 3, {"tasks": 50}),
        Part(MNIST, BASELINES, 1, {"tasks": 50}),
    ],
    "mnist-alpha": [Part(MNIST, ["adahat"], 2, {"alpha": [1e-7, 2e-7, 5e-7, 1e-6, 2e-6, 5e-6, 1e-5]})],
    "mnist-untuned": [Part(MNIST, ["ewc", "lwf"], 1, {"ewc_lambda": 5000, "lwf_lambda": 0.1})],
    "mnist-coupled": [
        Part(MNIST, ["finetuning", "ewc"], 1, {"decoupled": False, "clip_norm": 0, "ewc_lambda": 5000})
    ],
    "cifar-table": [Part(CIFAR, FAMILY + BASELINES, 1, {"epochs": 5}, references=True)],
    "cifar-alpha": [Part(CIFAR, ["adahat"], 1, {"epochs": 5, "alpha": [1e-9, 1e-8, 1e-7, 1e-6]})],
    "cifar-20-epochs": [Part(CIFAR, ["adahat", "hat"], 1)],
    "cifar-paper": [Part(CIFAR, FAMILY + BASELINES, 5, references=True)],
}


def reproduce(name: str, hardware: dict[str, str], **where: Any) -> None:
    jobs = [
        job
        for part in EXPERIMENTS[name]
        for job in plan(part.benchmark, part.methods, part.seeds, part.references, part.settings | hardware)
    ]
    jobs.sort(key=lambda job: job.settings["seed"])
    for job in jobs:
        _copy_if_stored_elsewhere(job, RESULTS / name / job.folder)
    results = sweep(
        jobs,
        RESULTS / name,
        progress=lambda done, total: print(f"{name}: {done} of {total}", flush=True),
        **where,
    )
    Console().print(terminal_table(results))


def _copy_if_stored_elsewhere(job: Job, folder: Path) -> None:
    for path in RESULTS.glob(f"*/{job.folder}/{FILE_NAME}"):
        result = Result.load(path.parent)
        if result.finished and result.settings == job.settings and not (folder / FILE_NAME).exists():
            result.save(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "experiments", nargs="+", choices=EXPERIMENTS, metavar="NAME", help=", ".join(EXPERIMENTS)
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--jobs", type=int, help="runs at a time (default: as the cores allow; 1 on a GPU)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="send the runs to this Dask scheduler")
    arguments = parser.parse_args()
    hardware = {"device": arguments.device, "precision": arguments.precision}
    failed = False
    for name in arguments.experiments:
        try:
            reproduce(name, hardware, jobs=arguments.jobs, scheduler=arguments.scheduler)
        except RunsFailedError as error:
            print(error, file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
