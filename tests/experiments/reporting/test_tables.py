import csv
import io

import pytest
from experiments.reporting.made_up_results import AWKWARD_NAME, result
from markdown_it import MarkdownIt
from rich.console import Console

from adahat_avalanche.experiments.reporting.tables import (
    csv_table,
    latex_table,
    markdown_table,
    terminal_table,
)


@pytest.fixture
def results():
    runs = [result("ewc"), result(seed=0, last=0.6, gated=True), result(seed=1, last=1.0, gated=True)]
    for run in runs:
        run.references = {"joint": [1.0, 1.0], "random": [0.2, 0.2], "independent": [0.9, 0.9]}
    return runs


def printed(results, width=120):
    console = Console(file=io.StringIO(), width=width)
    console.print(terminal_table(results))
    return console.file.getvalue()


def test_markdown_has_each_score_as_mean_and_sample_deviation(results):
    assert markdown_table(results).splitlines() == [
        "| Method | Seeds | AA (%) | FR (%) | BWT (%) | FWT (%) | NC |",
        "| :-- | --: | --: | --: | --: | --: | --: |",
        "| adahat | 2 | 70.00 ± 14.14 | -37.50 ± 17.68 | -30.00 ± 0.00 | -10.00 ± 28.28 | 1.0e-6 ± 0 |",
        "| ewc | 1 | 70.00 | -37.50 | -30.00 | -10.00 | – |",
    ]


def test_csv_has_plain_numbers(results):
    adahat, ewc = csv.DictReader(io.StringIO(csv_table(results)))
    assert float(adahat["AA (%) std"]) == pytest.approx(200**0.5)
    assert float(adahat["NC mean"]) == 1e-6
    assert (ewc["AA (%) mean"], ewc["AA (%) std"], ewc["NC mean"]) == ("70.0", "", "")


def test_latex_sets_numbers_as_mathematics(results):
    lines = latex_table(results).splitlines()
    assert lines[0] == r"\begin{tabular}{lrrrrrr}"
    assert lines[4].endswith(r"& $-10.00 \pm 28.28$ & $1.0 \times 10^{-6} \pm 0$ \\")
    assert lines[5].endswith(r"& -- \\")


def test_a_narrow_terminal_cuts_no_number(results):
    assert sorted(printed(results, 70).replace("─", "").split()) == sorted(
        printed(results).replace("─", "").split()
    )
    assert "1.0e-6" in printed(results, 70)


def test_a_score_that_some_seed_lacks_is_not_averaged_over_the_others(results):
    results[1].references = {}
    assert "| adahat | 2 | 70.00 ± 14.14 | – | -30.00 ± 0.00 | – |" in markdown_table(results)


def test_scores_that_no_run_has_get_no_column():
    run = result(tasks=1)
    run.accuracy = [[0.9]]
    assert markdown_table([run]).splitlines()[::2] == [
        "| Method | Seeds | AA (%) |",
        "| adahat | 1 | 90.00 |",
    ]


@pytest.mark.parametrize(("change", "cell"), [(-1e-5, "-1.0e-3"), (-1e-16, "0.00")])
def test_slight_forgetting_shows_but_rounding_error_does_not(change, cell):
    run = result()
    run.accuracy[1][0] = 0.9 + change
    assert markdown_table([run]).endswith(f"| {cell} |\n")


def test_a_methods_name_stays_text_in_each_format():
    runs = [result(AWKWARD_NAME)]
    assert AWKWARD_NAME in printed(runs)
    page = MarkdownIt().enable("table").render(markdown_table(runs))
    assert r">=[red]a_b|$\x$ &lt;i&gt;&amp;50%</td>" in page
    assert list(csv.reader(io.StringIO(csv_table(runs))))[1][0] == f"'{AWKWARD_NAME}"
    escaped = r"={[}red]a\_b\textbar{}\$\textbackslash{}x\$ \textless{}i\textgreater{}\&50\% & "
    assert escaped in latex_table(runs)


def test_a_line_break_in_a_name_does_not_break_the_row():
    assert "| two lines | 1 |" in markdown_table([result("two\nlines")])


def test_no_results_is_an_error():
    with pytest.raises(ValueError, match="no results"):
        markdown_table([])
