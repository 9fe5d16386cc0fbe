"""The diagnostics' figures. Each draws on matplotlib axes and returns them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import ScalarFormatter

from adahat_avalanche._internal.axes import LEGEND, axes_or_new, tick_whole_numbers
from adahat_avalanche._internal.diagnostics.records import TaskCurve, TaskProbe, TaskSpeed
from adahat_avalanche._internal.validation import Requirement

_TASK_COLOURS = ListedColormap(colormaps["viridis"](np.linspace(0, 0.85, 256)))  # Yellow is lost on white.
_MOST_TASKS_IN_A_LEGEND = 5
_ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "handlelength": 1.2, **LEGEND}
_HEAD, _PROBE = "#d55e00", "#0072b2"


def plot_learning_speed(speeds: Sequence[TaskSpeed], ax: Axes | None = None) -> Axes:
    """For each earlier task, the share of its learned examples that are still right, by learning speed.

    Speeds below 1 are pooled in thirds. A larger dot stands for more examples.
    """
    earlier = _earlier(speeds, TaskSpeed)
    ax = axes_or_new(ax)
    for record, colour in zip(earlier, _colours(earlier), strict=True):
        speed = np.arange(record.epochs + 1) / max(record.epochs, 1)
        pool = np.digitize(speed, [1 / 3, 2 / 3, 1])
        sums = [np.bincount(pool, w) for w in (record.learned, record.remembered, speed * record.learned)]
        learned, remembered, total_speed = np.array(sums)[:, (sums[0] > 0) & (record.epochs > 0)]
        x, y = total_speed / learned, 100 * remembered / learned
        ax.plot(x, y, color=colour, label=f"task {record.task}")
        ax.scatter(x, y, 6 * learned**0.4, color=colour, zorder=3)
    ax.set(xlabel="Learning speed (share of epochs right)", ylabel="Learned examples still right (%)")
    ax.set(xlim=(0, 1.05), ylim=(-4, 104))
    return _with_key(ax, earlier)


def plot_stability_gap(
    curves: Sequence[TaskCurve], ax: Axes | None = None, during: int | None = None
) -> Axes:
    """Each earlier task's accuracy, step by step. It is dotted where the task was not followed.

    A triangle marks its lowest point. With `during`, the figure shows that task's training alone, on a
    logarithmic scale of steps that opens up the first few.
    """
    earlier = _earlier(curves, TaskCurve)
    spans = {later.task: (one.steps[0], later.steps[0]) for one, later in pairwise(curves)}
    later_task = Requirement(f"a task that followed another, {list(spans)}", lambda task: task in spans)
    later_task.or_none().check("during", during)
    ax = axes_or_new(ax)
    for curve, colour in zip(earlier, _colours(earlier), strict=True):
        steps, percent = np.array(curve.steps), 100 * np.array(curve.accuracy)
        label = f"task {curve.task}"
        for task, (start, end) in spans.items():
            if during in (None, task) and ((start < steps) & (steps < end)).any():
                shown = (start <= steps) & (steps <= end)
                x = steps[shown] - (0 if during is None else start)
                ax.plot(x, percent[shown], "-" if during is None else ".-", color=colour, label=label)
                label = "_"
        if during is None:
            ax.plot(steps, percent, ":", color=colour, linewidth=1, label=label)
            later = int(len(steps) > 1)
            ax.plot(steps[later + percent[later:].argmin()], 100 * curve.lowest, "v", color=colour)
            ax.axvline(steps[0], color="grey", linewidth=0.5, zorder=1)
    if during is None:
        ax.set(xlabel="Training steps (grey: a new task begins)", ylabel="Accuracy (%)")
        ax.locator_params("x", nbins=5)
    else:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.xaxis.set_major_formatter(ScalarFormatter())
        ax.set(xlabel=f"Steps since task {during} began", ylabel="Accuracy (%)", xlim=(0, None))
    return _with_key(ax, earlier)


def plot_linear_probe(probes: Sequence[TaskProbe], ax: Axes | None = None) -> Axes:
    """Each task's accuracy under its head and under a fresh probe: now, and as a dash when just learned."""
    _require(probes, TaskProbe)
    ax = axes_or_new(ax)
    tasks = np.array([record.task for record in probes])

    def percent(name: str) -> list[float]:
        return [100 * getattr(record, name) for record in probes]

    keys: list[Any] = []
    for name, label, shift, colour in ("head", "its head", -0.2, _HEAD), ("probe", "a probe", 0.2, _PROBE):
        x = tasks + shift
        keys.append(ax.bar(x, percent(name), 0.4, color=colour, label=label))
        dashes = ax.hlines(percent(f"{name}_when_learned"), x - 0.2, x + 0.2, "black", label="when learned")
    keys.append(dashes)
    if percent("head_within_task") != percent("head"):
        look: dict[str, Any] = {"fill": False, "edgecolor": _HEAD, "label": "head, within the task"}
        keys.append(ax.bar(tasks - 0.2, percent("head_within_task"), 0.4, **look))
    ax.legend(handles=keys, ncols=3 if len(keys) == 3 else 2, **_ABOVE)
    ax.set(xlabel="Task", ylabel="Accuracy (%)", ylim=(0, 102), xlim=(tasks.min() - 0.6, tasks.max() + 0.6))
    tick_whole_numbers(ax.xaxis)
    return ax


def _require(records: Sequence[Any], kind: type) -> None:
    if not isinstance(records, Sequence) or not records or not all(isinstance(r, kind) for r in records):
        raise ValueError(
            f"This figure needs a list of {kind.__name__}. Pass what its plugin's `measure` returns, or that "
            "field of a finished run's `diagnostics`."
        )


def _earlier(records: Sequence[Any], kind: type) -> Sequence[Any]:
    _require(records, kind)
    if len(records) < 2:
        raise ValueError("One task has had nothing to be forgotten for. Train a second, and measure again.")
    return records[:-1]


def _scale(records: Sequence[Any]) -> ScalarMappable:
    tasks = [record.task for record in records]
    return ScalarMappable(Normalize(min(tasks), max(tasks)), _TASK_COLOURS)


def _colours(records: Sequence[Any]) -> Any:
    return _scale(records).to_rgba(np.array([record.task for record in records]))


def _with_key(ax: Axes, records: Sequence[Any]) -> Axes:
    if len(records) > _MOST_TASKS_IN_A_LEGEND:
        tick_whole_numbers(ax.figure.colorbar(_scale(records), ax=ax, label="Task").ax.yaxis)
    elif ax.get_legend_handles_labels()[0]:
        ax.legend(ncols=len(records), **_ABOVE)
    ax.grid(alpha=0.25, axis="y")
    return ax
