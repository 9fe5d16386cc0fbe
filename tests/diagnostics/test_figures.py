import pytest
from matplotlib.figure import Figure

from adahat_avalanche import (
    TaskCurve,
    TaskProbe,
    TaskSpeed,
    plot_learning_speed,
    plot_linear_probe,
    plot_stability_gap,
)

SPEEDS = [TaskSpeed(task, [5, 0, 2, 6, 10], [0, 0, 2, 6, 10], [0, 0, 1, 3, 9]) for task in range(8)]
CURVES = [
    TaskCurve(0, [10, 11, 20, 30], [1, 0.25, 0.75, 0.5]),
    TaskCurve(1, [20, 22, 30], [1, 0.5, 0.75]),
    TaskCurve(2, [30], [1]),
]


@pytest.fixture
def ax():
    return Figure().subplots()


def points(ax, style):
    return [line.get_xydata().tolist() for line in ax.lines if style in (line.get_ls(), line.get_marker())]


def test_speed_is_drawn_for_the_learned_examples_of_earlier_tasks(ax):
    assert plot_learning_speed(SPEEDS[:2], ax) is ax
    assert points(ax, "-") == [[[0.5, 50], [0.75, 50], [1, 90]]]


def test_many_tasks_get_a_colour_bar_for_a_legend(ax):
    plot_learning_speed(SPEEDS, ax)
    assert (ax.get_legend(), len(ax.figure.axes)) == (None, 2)


def test_a_curve_is_solid_only_where_it_was_followed(ax):
    assert plot_stability_gap(CURVES, ax) is ax
    solid = [line for line in points(ax, "-") if len(line) > 2]
    assert solid == [[[10, 100], [11, 25], [20, 75]], [[20, 100], [22, 50], [30, 75]]]
    assert points(ax, "v") == [[[11, 25]], [[22, 50]]]


def test_one_switch_is_drawn_from_its_own_first_step(ax):
    assert points(plot_stability_gap(CURVES, ax, during=2), "-") == [[[0, 100], [2, 50], [10, 75]]]


@pytest.mark.parametrize(("within_task", "heights"), [(0.25, [25, 75]), (0.5, [25, 75, 50])])
def test_the_head_within_its_task_is_drawn_only_if_it_differs(ax, within_task, heights):
    assert plot_linear_probe([TaskProbe(0, 0.25, within_task, 0.75, 1, 1)], ax) is ax
    assert [bar.get_height() for bar in ax.patches] == heights


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot_learning_speed(SPEEDS[:1]), "Train a second"),
        (lambda: plot_learning_speed(CURVES), "list of TaskSpeed"),
        (lambda: plot_linear_probe([]), "list of TaskProbe"),
        (lambda: plot_stability_gap(CURVES, during=0), r"followed another, \[1, 2\]"),
    ],
)
def test_what_cannot_be_drawn_is_explained(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
