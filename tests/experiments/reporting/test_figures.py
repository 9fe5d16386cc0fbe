import io

import numpy as np
import pytest
from experiments.reporting.made_up_results import AWKWARD_NAME, result
from matplotlib import pyplot
from matplotlib.figure import Figure

from adahat_avalanche._internal.experiments.catalog import METHODS
from adahat_avalanche._internal.experiments.reporting import figures


@pytest.fixture
def ax():
    return Figure().subplots()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def colours(plot, results):
    ax = plot(results, ax=Figure().subplots())
    return dict(zip(legend(ax), (line.get_color() for line in ax.lines), strict=True))


def test_the_accuracy_matrix_is_a_triangle_of_percentages(ax):
    assert figures.plot_accuracy_matrix([[0.9], [0.6, 0.8]], ax) is ax
    assert ax.images[0].get_array().tolist() == [[90, None], [60, 80]]
    assert {text.get_position(): text.get_text() for text in ax.texts}[0, 1] == "60"


def test_without_axes_a_figure_is_made():
    ax = figures.plot_accuracy_matrix([[0.9]])
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)


def test_masks_show_free_new_and_earlier_units(ax):
    figures.plot_cumulative_masks(result(gated=True), ax)
    assert [image.get_array().tolist() for image in ax.images] == [
        [[1, 0, 0, 0], [2, 1, 0, 0]],
        [[1, 1], [2, 2]],
    ]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["fc", "head"]


def test_a_long_layer_name_is_cut_to_its_end(ax):
    run = result(gated=True)
    run.rates = {"backbone.encoder.model.encoder.layer.0.attention.self.query.weight": [[1.0]]}
    figures.plot_adjustment_rates(run, ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["…layer.0.attention.self.query"]


def test_a_tiny_rate_differs_from_zero_and_from_one(ax):
    (image,) = figures.plot_adjustment_rates(result(gated=True), ax, weight="fc.weight").images
    assert len(np.unique(image.to_rgba(image.get_array()).reshape(-1, 4), axis=0)) == 3


def test_average_accuracy_is_the_mean_over_seeds_within_a_band(ax):
    figures.plot_average_accuracy([result(seed=0, last=0.6), result(seed=1, last=1.0)], ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1, 90], [2, 70]])
    assert ax.collections[0].get_paths()[0].vertices[:, 1].min() == pytest.approx(70 - 200**0.5)


def test_capacity_keeps_zero_and_tiny_values_apart(ax):
    hat = result("hat", gated=True)
    hat.capacity[-1][1] = 0.0
    figures.plot_capacity([result(gated=True), hat, result("ewc")], ax)
    assert legend(ax) == ["adahat", "hat"]
    zero, tiny, one = (ax.transScale + ax.transLimits).transform([[10, 0], [10, 1e-6], [10, 1]])[:, 1]
    assert 0 < zero < tiny - 0.05 < one < 1


def test_a_sweep_is_one_line_over_the_settings_values(ax):
    runs = [
        result(seed=s, last=last + s / 5, alpha=a) for a, last in [(1e-5, 0.4), (1e-7, 0.6)] for s in (0, 1)
    ]
    figures.plot_sweep([*runs, result("hat")], "alpha", ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1e-7, 65], [1e-5, 55]])
    assert (legend(ax), ax.get_xscale()) == (["adahat"], "log")


def test_each_method_has_its_own_colour_in_every_figure():
    runs = [result(method, gated=True) for method in [*METHODS, "mine", "yours", "theirs"]]
    together = colours(figures.plot_average_accuracy, runs)
    assert len(set(together.values())) == len(runs)
    assert colours(figures.plot_capacity, runs) == together
    for method in "lwf", "mine":
        assert colours(figures.plot_average_accuracy, [result(method)])[method] == together[method]


def test_a_methods_variants_can_be_told_apart():
    runs = [result(alpha=alpha) for alpha in (1e-7, 1e-6, 1e-5)]
    assert len(set(colours(figures.plot_average_accuracy, runs).values())) == 3


def test_a_name_is_neither_mathematics_nor_hidden(ax):
    figures.plot_average_accuracy([result(AWKWARD_NAME), result("_mine")], ax)
    ax.figure.savefig(io.BytesIO())  # Read as mathematics, the name would fail here.
    assert "_mine" in legend(ax)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: figures.plot_accuracy_matrix([[0.9, 0.8]]), "Row 0"),
        (lambda: figures.plot_cumulative_masks(result("ewc")), "Only methods with gates"),
        (lambda: figures.plot_cumulative_masks(result(gated=True), gate="conv"), "Choose from: fc, head"),
        (lambda: figures.plot_capacity([result("ewc")]), "Only methods with gates"),
        (lambda: figures.plot_average_accuracy([]), "no results"),
        (lambda: figures.plot_sweep([result(lr=1), result(lr=2)], "alpha"), "Swept here: lr"),
    ],
)
def test_what_cannot_be_drawn_is_explained(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
