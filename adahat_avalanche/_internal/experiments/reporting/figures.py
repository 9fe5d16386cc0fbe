"""The paper's figures, drawn from stored results. Each draws on matplotlib axes and returns them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.image import AxesImage
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from adahat_avalanche._internal.axes import LEGEND, axes_or_new, tick_whole_numbers
from adahat_avalanche._internal.experiments.reporting.styles import line_styles
from adahat_avalanche._internal.experiments.results import Result, group_by_variant
from adahat_avalanche._internal.scores import AccuracyMatrix, average_accuracy

# A variant's x values, and a row of y values for each of its seeds.
_Curve = tuple[Sequence[float], Sequence[Any]]

_MOST_TASKS_WITH_NUMBERS = 12
_LONGEST_NAME = 28  # Of a layer. A transformer's would leave no room for the picture.
_UNIT_STATES = {"free": "#eeeeee", "taken by this task": "#e69f00", "taken earlier": "#0072b2"}


def plot_accuracy_matrix(accuracy: AccuracyMatrix, ax: Axes | None = None) -> Axes:
    """Each task's accuracy (columns) after each task's training (rows). Forgetting darkens a column."""
    average_accuracy(accuracy)  # Refuses what is no accuracy matrix.
    ax = axes_or_new(ax)
    percent = np.full((len(accuracy), len(accuracy)), np.nan)
    percent[np.tril_indices(len(accuracy))] = 100 * np.concatenate(accuracy)
    image = ax.imshow(percent, cmap="viridis", vmin=0, vmax=100, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="Accuracy (%)")
    if len(accuracy) <= _MOST_TASKS_WITH_NUMBERS:
        for row, column in np.argwhere(~np.isnan(percent)).tolist():
            value = percent[row, column]
            colour = "black" if value > 55 else "white"
            ax.text(column, row, f"{value:.0f}", color=colour, ha="center", va="center", fontsize="small")
    ax.set(xlabel="Tested on task", ylabel="After training task")
    tick_whole_numbers(ax.xaxis, ax.yaxis)
    return ax


def plot_cumulative_masks(result: Result, ax: Axes | None = None, gate: str | None = None) -> Axes:
    """The units in use after each task, for every gate or for one, in the order in which they were taken."""
    panels = {}
    for name, used in _chosen(result, "gate", result.cumulative_masks(), gate).items():
        tasks_in_use = used[:, np.argsort(-used.sum(0), kind="stable")].cumsum(0)
        panels[name] = tasks_in_use.clip(max=2)
    ax = axes_or_new(ax)
    _side_by_side(
        ax, panels, len(result.masks), cmap=ListedColormap([*_UNIT_STATES.values()]), vmin=0, vmax=2
    )
    keys = [Patch(facecolor=colour, edgecolor="grey", label=state) for state, colour in _UNIT_STATES.items()]
    ax.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, **LEGEND)
    ax.set(xlabel="Units of each gate", ylabel="After training task")
    tick_whole_numbers(ax.yaxis)
    return ax


def plot_adjustment_rates(result: Result, ax: Axes | None = None, weight: str | None = None) -> Axes:
    """The rates at the run's last step, for every weight or for one. Grey weights are frozen."""
    panels = {
        name: np.array(rates) for name, rates in _chosen(result, "weight", result.rates, weight).items()
    }
    drawn = np.concatenate([rates.ravel() for rates in panels.values()])
    least = _decade_below(drawn)
    # In a full network no rate is near 1, and a scale up to 1 would show one colour.
    scale = LogNorm(least, max(drawn.max(), 10 * least))
    ax = axes_or_new(ax)
    image = _side_by_side(ax, panels, 1, cmap=colormaps["viridis"].with_extremes(bad="#cccccc"), norm=scale)
    ax.figure.colorbar(image, ax=ax, label="Adjustment rate (grey: 0)")
    ax.set(xlabel="Inputs of each weight", ylabel="Outputs", yticks=[])
    return ax


def plot_average_accuracy(results: Sequence[Result], ax: Axes | None = None) -> Axes:
    """Eq. 10 against the number of tasks learned: each variant's mean over seeds, and standard deviation."""

    def curve(runs: Sequence[Result]) -> _Curve:
        learned = range(1, min(len(run.accuracy) for run in runs) + 1)
        return learned, [[100 * average_accuracy(run.accuracy[:n]) for n in learned] for run in runs]

    ax = _plot_curves(results, curve, ax)
    ax.set(xlabel="Tasks learned", ylabel="Average accuracy (%)")
    tick_whole_numbers(ax.xaxis)
    return ax


def plot_capacity(results: Sequence[Result], ax: Axes | None = None) -> Axes:
    """Eq. 14 against training steps, for the variants with gates, as a mean over seeds.

    The scale is logarithmic, but for a short stretch that takes it down to 0.
    """
    if not any(run.capacity for run in results):
        raise ValueError("None of these runs recorded its capacity. Only methods with gates have one.")

    def curve(runs: Sequence[Result]) -> _Curve | None:
        if not all(run.capacity for run in runs):
            return None
        steps = [step for step, _ in runs[0].capacity]
        return steps, [np.mean([np.interp(steps, *np.transpose(run.capacity)) for run in runs], axis=0)]

    ax = _plot_curves(results, curve, ax)
    drawn = np.concatenate([line.get_ydata() for line in ax.lines])
    least = _decade_below(drawn)
    ax.locator_params("x", nbins=5)
    ax.set_yscale("symlog", linthresh=least, linscale=0.5)
    ax.set(
        xlabel="Training steps", ylabel="Network capacity", ylim=(least if drawn.all() else -least / 5, 1.3)
    )
    return ax


def plot_sweep(results: Sequence[Result], setting: str, ax: Axes | None = None) -> Axes:
    """The final average accuracy against a numeric `setting`, for the methods in which it varies."""
    if setting not in swept_settings(results):
        known = ", ".join(swept_settings(results)) or "none"
        raise ValueError(f"No method was run with several numbers for {setting!r}. Swept here: {known}.")
    # A variant gathers runs whatever their seed, so with the value in that place, a line is one variant.
    relabelled = [
        replace(run, settings=run.settings | {setting: None, "seed": run.settings.get(setting)})
        for run in results
    ]
    ax, variants = axes_or_new(ax), group_by_variant(relabelled)
    lines = {}
    for label, style in line_styles(variants).items():
        scores: dict[Any, list[float]] = {}
        for run in variants[label]:
            scores.setdefault(run.settings["seed"], []).append(100 * average_accuracy(run.accuracy))
        if _is_sweep(set(scores)):
            x = sorted(scores)
            means, spreads = np.transpose([_mean_and_spread(scores[value]) for value in x])
            lines[label] = ax.errorbar(x, means, spreads, capsize=3, **style)
            if 0 < 10 * x[0] <= x[-1]:
                ax.set_xscale("log")
    ax.set(xlabel=_plain(setting), ylabel="Final average accuracy (%)")
    return _finish(ax, lines)


def swept_settings(results: Sequence[Result]) -> list[str]:
    """The settings, other than the seed, for which some method was run with several numbers."""
    values: dict[tuple[str, str], set[Any]] = {}
    for run in results:
        for name, value in run.settings.items():
            values.setdefault((run.method, name), set()).add(value)
    return sorted({name for (_, name), seen in values.items() if name != "seed" and _is_sweep(seen)})


def _is_sweep(values: set[Any]) -> bool:
    return len(values) > 1 and all(type(value) in (int, float) for value in values)


def _plot_curves(
    results: Sequence[Result], curve: Callable[[Sequence[Result]], _Curve | None], ax: Axes | None
) -> Axes:
    if not results:
        raise ValueError("There are no results to draw. Pass what `compare` or `load_results` returns.")
    ax, variants = axes_or_new(ax), group_by_variant(results)
    lines = {}
    for place, (label, style) in enumerate(line_styles(variants).items()):
        if points := curve(variants[label]):
            x, (mean, spread) = points[0], _mean_and_spread(points[1])
            gap = max(1, len(x) // 8)  # Staggered markers show curves that lie on top of each other.
            marked = (place * (gap // 3 + 1) % gap, gap)
            (lines[label],) = ax.plot(x, mean, markevery=marked, zorder=2.4 - place / 1000, **style)
            ax.fill_between(x, mean - spread, mean + spread, color=style["color"], alpha=0.15, linewidth=0)
    return _finish(ax, lines)


def _finish(ax: Axes, lines: Mapping[str, Any]) -> Axes:
    labels = [_plain(label) for label in lines]
    ax.legend(lines.values(), labels, loc="upper left", bbox_to_anchor=(1, 1), **LEGEND)
    ax.grid(alpha=0.25)
    return ax


def _side_by_side(ax: Axes, panels: Mapping[str, Any], height: int, **colours: Any) -> AxesImage:
    """Draw each array at the same width, above its name."""
    for place, values in enumerate(panels.values()):
        extent = (place - 0.47, place + 0.47, height - 0.5, -0.5)
        image = ax.imshow(values, extent=extent, aspect="auto", interpolation="nearest", **colours)
    names = [name.removesuffix(".weight") for name in panels]
    labels = [_plain(name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}") for name in names]
    crowded = len(labels) * max(map(len, labels)) > 45
    ax.set_xticks(
        range(len(labels)), labels, rotation=90 if crowded else 0, fontsize=7 if crowded else "small"
    )
    ax.set_xlim(-0.5, len(labels) - 0.5)
    return image


def _chosen(result: Result, kind: str, arrays: Mapping[str, Any], name: str | None) -> Mapping[str, Any]:
    if not arrays:
        raise ValueError(f"This run of {result.method} has no masks or rates. Only methods with gates do.")
    if name is not None and name not in arrays:
        raise ValueError(f"There is no {kind} {name!r}. Choose from: {', '.join(arrays)}.")
    return arrays if name is None else {name: arrays[name]}


def _mean_and_spread(seeds: ArrayLike) -> tuple[Any, Any]:
    seeds = np.asarray(seeds)
    return seeds.mean(0), seeds.std(0, ddof=int(len(seeds) > 1))


def _decade_below(values: np.ndarray) -> float:
    return 10.0 ** math.floor(math.log10(values.min(where=values > 0, initial=0.1)))


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # Between two dollar signs, matplotlib would read mathematics.
