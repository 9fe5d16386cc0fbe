"""What all figures do with their axes."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

LEGEND: dict[str, Any] = {"fontsize": "small", "frameon": False, "columnspacing": 1}


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # It picks a window system, which axes from elsewhere do not need.

    return pyplot.subplots(layout="constrained")[1]


def tick_whole_numbers(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
