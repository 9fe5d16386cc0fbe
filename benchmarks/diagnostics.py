"""What the diagnostics show on Permuted MNIST, and what they cost.

python benchmarks/diagnostics.py findings    # trains what is not stored, prints the tables, draws the figures
python benchmarks/diagnostics.py overheads   # --benchmark NAME ... --method NAME --tasks N --epochs N
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import fisher_exact

import adahat_avalanche as ada
from adahat_avalanche._internal.diagnostics.presentation import task_cells
from adahat_avalanche._internal.experiments.benchmarks import first_tasks
from adahat_avalanche._internal.experiments.running.jobs import Job, find_benchmark, find_method
from adahat_avalanche._internal.experiments.running.recording import diagnostic_plugins
from adahat_avalanche._internal.experiments.running.training import Learner, cpu_threads, repeatable

RESULTS = Path(__file__).parent / "results" / "mnist-diagnostics"
FIGURES = Path(__file__).parent.parent / "docs" / "figures"
METHODS = {"finetuning": "Finetuning", "ewc": "EWC", "adahat": "AdaHAT"}
# It trains on the first task alone, so its other probes show what features give that never saw a task.
CONTROL = "freezing"


def findings() -> None:
    *results, control = ada.compare(
        "permuted-mnist",
        [*METHODS, CONTROL],
        out=RESULTS,
        seeds=1,
        references=False,
        jobs=1,
        diagnose=True,
        tasks=5,
        epochs=10,
    )
    for result in results:
        describe(result)
    unseen = fmean(record.probe for record in control.diagnostics.linear_probe[1:])
    print(f"\nProbes of tasks that the network never trained on: {unseen:.1%}")

    draw("learning-speed", results, lambda found, ax: ada.plot_learning_speed(found.learning_speed, ax))
    draw(
        "stability-gap",
        results,
        lambda found, ax: ada.plot_stability_gap(found.stability_gap, ax),
        lambda found, ax: ada.plot_stability_gap(found.stability_gap, ax, during=4),
    )
    draw("linear-probe", results, lambda found, ax: ada.plot_linear_probe(found.linear_probe, ax))


def describe(result: ada.Result) -> None:
    found = result.diagnostics
    print(f"\n{METHODS[result.method]}")
    for row in task_cells(found):
        print("".join(f"{cell:>14}" for cell in row))
    for speed in found.learning_speed[:-1]:
        kept = speed.remembered[-1], sum(speed.remembered[:-1])
        lost = speed.learned[-1] - kept[0], sum(speed.learned[:-1]) - kept[1]
        print(f"Task {speed.task}, fast against slow: p = {fisher_exact([kept, lost]).pvalue:.1g} (Fisher)")
    curves, probes = found.stability_gap, found.linear_probe[:-1]
    print(f"Worst-case accuracy: {ada.worst_case_accuracy(curves):.1%}")
    print(f"Final accuracy on the same samples: {fmean(curve.accuracy[-1] for curve in curves):.1%}")
    for name in "head_when_learned", "head", "probe_when_learned", "probe":
        print(f"{name}, mean of the earlier tasks: {fmean(getattr(record, name) for record in probes):.1%}")


def draw(name: str, results: Sequence[ada.Result], *rows: Callable[[ada.Diagnostics, Axes], Axes]) -> None:
    figure = Figure((11.5, 0.5 + 3 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(results), sharey="row", squeeze=False)
    for result, column in zip(results, grid.T, strict=True):
        column[0].set_title(METHODS[result.method], pad=24)
        for plot, ax in zip(rows, column, strict=True):
            plot(result.diagnostics, ax)
    figure.savefig(FIGURES / f"{name}.png", dpi=90)


def overheads(benchmark: str, method: str, changes: dict[str, int]) -> None:
    """One run without a plugin and one with each. They take turns by task, so a busy spell slows them alike.

    Loading the data and writing checkpoints are left out, which can only make the shares look larger.
    """
    job = Job.of(find_benchmark(benchmark), *find_method(method)).changed(changes)
    job.benchmark.download()
    tasks, seed = job.settings["tasks"], job.settings["seed"]
    train, test = first_tasks(job.benchmark.scenario(tasks, seed), tasks)
    plugins = diagnostic_plugins(train, test, seed)
    learners = {
        name: Learner(job.build_strategy, job.benchmark.network, job.settings)
        for name in ["warm-up", "none", *plugins]
    }
    for name, plugin in plugins.items():
        learners[name].strategy.plugins.insert(0, plugin)
    learners.pop("warm-up").train(0, train[0])

    seconds = dict.fromkeys(learners, 0.0)
    for task in range(tasks):
        for name, learner in learners.items():
            started = time.process_time()
            learner.train(task, train[task])
            learner.test(test[: task + 1])
            if name in plugins and task == tasks - 1:
                plugins[name].measure(learner.strategy)
            seconds[name] += time.process_time() - started
    print(
        f"\n{method} on {benchmark}, {tasks} tasks of {job.settings['epochs']} epochs: CPU time on one thread"
    )
    for name, spent in seconds.items():
        print(f"{name:16}{spent:8.2f} s{spent / seconds['none'] - 1:+8.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("findings")
    timing = commands.add_parser("overheads")
    timing.add_argument("--benchmark", nargs="+", default=["permuted-digits", "permuted-mnist"])
    timing.add_argument("--method", default="adahat")
    timing.add_argument("--tasks", type=int)
    timing.add_argument("--epochs", type=int)
    arguments = parser.parse_args()
    if arguments.command == "findings":
        return findings()
    changes = {name: value for name in ("tasks", "epochs") if (value := getattr(arguments, name)) is not None}
    with repeatable(), cpu_threads(1):
        for benchmark in arguments.benchmark:
            overheads(benchmark, arguments.method, changes)


if __name__ == "__main__":
    main()
