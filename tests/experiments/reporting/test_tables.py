import csv
import io
import re
import shutil

import pytest
from experiments.reporting.made_up_results import AWKWARD_NAME, result
from markdown_it import MarkdownIt
from rich.console import Console

from adahat_avalanche._internal.experiments.catalog import METHODS, PROPER_NAMES
from adahat_avalanche._internal.experiments.reporting.latex import compiled, latex_table
from adahat_avalanche._internal.experiments.reporting.tables import (
    csv_table,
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
    assert lines[4].endswith(r"& $\mathbf{-10.00} \pm 28.28$ & $1.0 \times 10^{-6} \pm 0$ \\")
    assert lines[5].endswith(r"& -- \\")


def test_latex_has_proper_names_and_the_best_of_each_benchmark_in_bold():
    runs = [result("der++", last=0.7), result("mine:Own", last=0.9), result("ewc", benchmark="b", last=1.0)]
    for run, size in zip(runs, [2000, 3000, 1000], strict=True):
        run.model_bytes = [0, size]
    rows = [re.sub(r" benchmark=\w+", "", line) for line in latex_table(runs).splitlines()[4:7]]
    assert rows == [
        r"DER++ & 1 & $65.00$ & $\mathbf{-30.00}$ & $\mathbf{2}$ \\",
        r"EWC & 1 & $80.00$ & $-30.00$ & $1$ \\",
        r"Own & 1 & $\mathbf{75.00}$ & $\mathbf{-30.00}$ & $3$ \\",
    ]
    assert PROPER_NAMES.keys() == METHODS.keys()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_latex_compiles_whatever_the_names(results):
    names = [AWKWARD_NAME, "[α]--é", "*方法 ą"]
    assert compiled(latex_table([*results, *(result(name, clip_norm=1) for name in names)])).startswith(
        b"%PDF"
    )
    with pytest.raises(ValueError, match="Undefined control sequence"):
        compiled(r"\nonsense")


def test_size_and_training_time_are_shown_and_older_times_are_marked():
    new, old = result("hat"), result("ewc")
    new.model_bytes, new.training_seconds = [9000, 10_500], [1.0, 2.0]
    new.seconds = old.seconds = [2.0, 3.0]
    lines = markdown_table([new, old]).splitlines()
    assert [line.split(" | ")[-2:] for line in lines[2:4]] == [["1.5", "3 |"], ["–", "5 |"]]
    assert lines[-1] == "The time includes testing: ewc."


@pytest.mark.parametrize("table", [markdown_table, csv_table, latex_table, printed])
def test_settings_that_differ_between_rows_are_noted(table):
    runs = [result("hat", clip_norm=0.0, weight_decay=0.5), result("ewc", clip_norm=0.001, weight_decay=0.5)]
    text = table(runs).replace("\\", "").lower()
    assert "trained with clip_norm=0.001: ewc." in text
    assert "weight_decay" not in text


@pytest.mark.parametrize("width", [50, 80])
def test_no_cell_wraps_or_is_cut_in_a_terminal(results, width):
    results.append(result(network="sentence-transformers/all-MiniLM-L6-v2"))
    for run in results:
        run.model_bytes, run.training_seconds, run.seconds = [0, 12_345], [100, 23], [100, 23]
    text = printed(results, width)
    assert max(map(len, text.splitlines())) <= width
    cells = [line.strip("| ").split(" | ")[1:] for line in markdown_table(results).splitlines()]
    assert all(f" {cell}" in text for row in [cells[0], *cells[2:]] for cell in row)
    assert "sentence-transformers/all-MiniLM-L6-v2" in text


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
