"""What the commands on benchmarks print. Each imports what it needs, since `report` can do without torch."""

import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from adahat_avalanche._internal.cli import launching
from adahat_avalanche._internal.cli.importing import lasting_objects
from adahat_avalanche._internal.cli.progress import progress_bars
from adahat_avalanche._internal.diagnostics import presentation
from adahat_avalanche._internal.diagnostics.records import Diagnostics, worst_case_accuracy
from adahat_avalanche._internal.experiments.reporting.figures import plot_accuracy_matrix
from adahat_avalanche._internal.experiments.reporting.report import write_report
from adahat_avalanche._internal.experiments.reporting.tables import terminal_table
from adahat_avalanche._internal.experiments.results import FILE_NAME, Result, load_results
from adahat_avalanche._internal.files import atomic_write
from adahat_avalanche._internal.scores import average_accuracy, backward_transfer


def run(arguments: Namespace) -> int:
    with progress_bars() as bars:
        tasks_bar = bars.add_task("Loading", total=None)
        with lasting_objects():
            from adahat_avalanche._internal.experiments.running.jobs import Job, find_benchmark, find_method
            from adahat_avalanche._internal.experiments.running.runs import execute

        changes = {name: values[0] for name, values in arguments.settings.items()}
        benchmark = find_benchmark(arguments.benchmark, arguments.data)
        job = Job.of(benchmark, *find_method(arguments.method)).changed(changes)
        job = job.diagnosed(arguments.diagnose).logged(arguments.log)
        out = arguments.out or Path("runs", _as_folder(benchmark.name), job.folder)
        steps_bar = bars.add_task("Steps", visible=False)

        def show(task: int, step: int, steps: int) -> None:
            bars.update(tasks_bar, description="Tasks", completed=task, total=job.settings["tasks"])
            bars.update(steps_bar, completed=step, total=steps, visible=True)
            if step == 1:
                bars.reset(steps_bar)
            if step == steps and not bars.console.is_terminal:
                bars.console.print(f"Trained task {task + 1} of {job.settings['tasks']}")

        with launching.with_the_others(job.settings["device"]):
            result = execute(job, out, show if launching.is_first() else None)

    if not launching.is_first():
        return 0
    Console().print(_task_table(result))
    print(f"Average accuracy (AA): {average_accuracy(result.accuracy):.2%}")
    if len(result.accuracy) > 1:
        print(f"Backward transfer (BWT): {backward_transfer(result.accuracy):+.2%}")
    if result.diagnostics:
        Console().print(_diagnostics_table(result.diagnostics))
        print(f"Worst-case accuracy (WC): {worst_case_accuracy(result.diagnostics.stability_gap):.2%}")
    figure = Figure(layout="constrained")
    plot_accuracy_matrix(result.accuracy, ax=figure.subplots()).set_title(_title(result))
    print(f"Results: {out / FILE_NAME}")
    _save_plot(figure, out / "accuracy.png")
    if result.diagnostics:
        _save_plot(_diagnostics_figure(result.diagnostics, _title(result)), out / "diagnostics.png")
    return 0


def compare(arguments: Namespace) -> int:
    with progress_bars() as bars:
        bar = bars.add_task("Loading", total=None)
        with lasting_objects():
            from adahat_avalanche._internal.experiments.running import sweeps
            from adahat_avalanche._internal.experiments.running.jobs import find_benchmark

        benchmark = find_benchmark(arguments.benchmark, arguments.data)
        out = arguments.out or Path("runs", f"compare-{_as_folder(benchmark.name)}")

        def show(done: int, total: int) -> None:
            bars.update(bar, description="Runs", completed=done, total=total)
            if not bars.console.is_terminal:
                bars.console.print(f"{done} of {total} runs done")

        settings, failure = dict(arguments.settings), None
        try:
            results = sweeps.sweep(
                sweeps.plan(
                    benchmark,
                    arguments.methods,
                    settings.pop("seed", arguments.seeds),
                    arguments.references,
                    settings,
                    arguments.diagnose,
                    arguments.log,
                ),
                out,
                arguments.jobs,
                arguments.threads,
                arguments.scheduler,
                show,
            )
        except sweeps.RunsFailedError as error:
            results, failure = error.results, error

    if results:
        _show_report(results, out)
    if failure:
        print(f"adahat: error: {failure}", file=sys.stderr)
    return 1 if failure else 0


def report(arguments: Namespace) -> int:
    _show_report(load_results(arguments.directory), arguments.directory)
    return 0


def _as_folder(name: str) -> str:
    return re.sub(r"[^\w+-]", "_", name)


def _show_report(results: Sequence[Result], directory: Path) -> None:
    Console().print(terminal_table(results))
    for path in write_report(directory):
        if title := {"report.html": "Report", "table.tex": "LaTeX", "table.pdf": "Compiled"}.get(path.name):
            print(f"{title}: {path}")


def _save_plot(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=150)
    print(f"Plot: {path}")


def _title(result: Result) -> str:
    return f"{result.method} on {result.settings['benchmark']}"


def _task_table(result: Result) -> Table:
    data = "Validation" if result.settings["validation"] else "Test"
    table = Table(title=_title(result), caption=f"{data} accuracy, in %", box=box.SIMPLE_HEAD)
    for heading in ("Task", "Just learned", "At the end", "Change"):
        table.add_column(heading, justify="right")
    for task, final in enumerate(result.accuracy[-1]):
        learned = result.accuracy[task][task]
        table.add_row(
            str(task), f"{100 * learned:.1f}", f"{100 * final:.1f}", f"{100 * (final - learned):+.1f}"
        )
    return table


def _diagnostics_table(diagnostics: Diagnostics) -> Table:
    header, *rows = presentation.task_cells(diagnostics)
    table = Table(
        title="\nHow it forgets",
        caption=presentation.EXPLANATION,
        caption_justify="left",
        box=box.SIMPLE_HEAD,
    )
    for heading in header:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    return table


def _diagnostics_figure(diagnostics: Diagnostics, title: str) -> Figure:
    plots = presentation.captioned_plots(diagnostics)
    figure = Figure((4.6 * len(plots), 4), layout="constrained")
    for place, (caption, plot) in enumerate(plots.items(), start=1):
        ax = figure.add_subplot(1, len(plots), place)
        plot(ax=ax)
        ax.set_title(caption, pad=36)  # Above the legend.
    figure.suptitle(title)
    return figure
