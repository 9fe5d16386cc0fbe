"""A run's diagnostics as text and as captioned figures, for the terminal and the report."""

from collections.abc import Callable
from functools import partial

from adahat_avalanche._internal.diagnostics.figures import (
    plot_learning_speed,
    plot_linear_probe,
    plot_stability_gap,
)
from adahat_avalanche._internal.diagnostics.records import Diagnostics

EXPLANATION = (
    "In %, on a sample of each task. Fast and slow: the learned training examples that are still right, of "
    "those right after every epoch and of the others, with their number. Lowest and final: the accuracy "
    "since the task was learned. Head and probe, on a sample of their own: the final accuracy, and that of "
    "a new linear head on the same features."
)


def task_cells(diagnostics: Diagnostics) -> list[list[str]]:
    """The header, then a row for each task."""
    rows = [["Task", "Fast", "Slow", "Lowest", "Final", "Head", "Probe"]]
    records = diagnostics.learning_speed, diagnostics.stability_gap, diagnostics.linear_probe
    for speed, curve, probe in zip(*records, strict=True):
        fast = _kept(speed.fast_remembered, speed.learned[-1])
        slow = _kept(speed.slow_remembered, sum(speed.learned[:-1]))
        accuracies = curve.lowest, curve.accuracy[-1], probe.head, probe.probe
        rows.append([str(speed.task), fast, slow, *(f"{100 * value:.1f}" for value in accuracies)])
    return rows


def captioned_plots(diagnostics: Diagnostics) -> dict[str, Callable[..., object]]:
    """The figures that can be drawn, each waiting for its `ax`."""
    plots: dict[str, Callable[..., object]] = {}
    if len(diagnostics.linear_probe) > 1:
        plots["Remembering, by learning speed"] = partial(plot_learning_speed, diagnostics.learning_speed)
        plots["Earlier tasks, step by step"] = partial(plot_stability_gap, diagnostics.stability_gap)
    return plots | {"Heads and fresh linear probes": partial(plot_linear_probe, diagnostics.linear_probe)}


def _kept(share: float | None, examples: int) -> str:
    return "–" if share is None else f"{100 * share:.1f} ({examples})"
