"""Everything about a folder of stored results: the table in three formats, and one page with the figures."""

import base64
import io
import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from adahat_avalanche._internal.diagnostics import presentation
from adahat_avalanche._internal.experiments.reporting import figures, latex, tables
from adahat_avalanche._internal.experiments.reporting.own_files import replace_own_files
from adahat_avalanche._internal.experiments.reporting.summary import summarise
from adahat_avalanche._internal.experiments.results import Result, group_by_variant, load_results
from adahat_avalanche._internal.experiments.settings import describe

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Results on {{ sections | map(attribute="benchmark") | join(", ") }}</title>
<style>
body { max-width: 76rem; margin: 2rem auto; padding: 0 1rem; font: 16px/1.5 system-ui, sans-serif;
       color: #222; background: white; overflow-wrap: break-word }
h2, h3, h4 { margin: 2rem 0 .25rem }
p, figcaption { color: #555; font-size: .875rem }
p { margin: .5rem 0 }
.scroll { overflow-x: auto }
.figures + .scroll { margin-top: 1.5rem }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .9rem; text-align: right; white-space: nowrap }
tr > :first-child { text-align: left }
thead { border-bottom: 1px solid }
tbody tr:nth-child(even) { background: #f4f4f4 }
.figures { display: grid; gap: 1.5rem;
           grid-template-columns: repeat(auto-fill, minmax(min(100%, 23rem), 1fr)) }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(100%, 34rem), 1fr)) }
figure { margin: 0 }
img { width: 100% }
</style>
{% macro show(pictures, kind="") %}
<div class="figures {{ kind }}">
{% for picture in pictures %}
<figure><img src="{{ picture.source }}" alt="{{ picture.caption }}">
<figcaption>{{ picture.caption }}</figcaption></figure>
{% endfor %}
</div>
{% endmacro %}
{% macro table(cells) %}
<div class="scroll"><table>
<thead><tr>{% for name in cells[0] %}<th scope="col">{{ name }}</th>{% endfor %}</tr></thead>
<tbody>
{% for row in cells[1:] %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table></div>
{% endmacro %}
{% for section in sections %}
<h1>Results on {{ section.benchmark }}</h1>
<p>{{ section.shared_settings }}</p>
{{ table(section.summary.cells()) }}
{% for note in section.summary.notes() %}
<p>{{ note }}</p>
{% endfor %}
<p>Mean ± standard deviation over seeds, after the last task. AA is average accuracy. FR is
the forgetting ratio: 0 for joint training, -100 for a random guess. BWT is backward transfer, negative where
tasks are forgotten. FWT is forward transfer, the gain over learning a task alone. NC is network capacity, the
mean adjustment rate. FR and FWT need reference runs, and NC a method with gates. The kilobytes are what
the model grows by with each task after the first.</p>
{% if section.variants | selectattr("diagnosis") | list %}
<p>WC is worst-case accuracy, the mean of each task's lowest accuracy since it was learned. Probe is the mean
accuracy of new linear heads on the final features. Both are of diagnosed runs, on samples of the tasks.</p>
{% endif %}
<h2>Comparison</h2>
{{ show(section.comparison, "wide") }}
<h2>Each method</h2>
{% for variant in section.variants %}
<h3>{{ variant.label }}</h3>
<p>{{ variant.settings }}</p>
{{ show(variant.pictures) }}
{% if variant.diagnosis %}
<h4>How it forgets, seed {{ variant.diagnosis.seed }}</h4>
{{ show(variant.diagnosis.pictures) }}
{{ table(variant.diagnosis.table) }}
<p>{{ variant.diagnosis.explanation }}</p>
{% endif %}
{% endfor %}
<p>Run with {{ section.versions }}.</p>
{% endfor %}
</html>
"""


_SMALL = 4.6, 3.6


class _Picture(NamedTuple):
    source: str
    caption: str


def report(directory: str | os.PathLike[str]) -> Path:
    """Write `table.md`, `table.csv`, `table.tex` and `report.html` for the finished runs in `directory`.

    With pdflatex installed, it also writes `table.pdf`. A file that you wrote or edited is left as it is.
    Returns the path of the page, which needs no other file and no network.
    """
    write_report(directory)
    return Path(directory, "report.html").expanduser()


def write_report(directory: str | os.PathLike[str]) -> list[Path]:
    """Returns the files that it wrote."""
    results = load_results(directory)
    texts = {
        "table.md": tables.markdown_table(results),
        "table.csv": tables.csv_table(results),
        "table.tex": latex.latex_table(results),
        "report.html": _page(results),
    }
    try:
        pdf = latex.compiled(texts["table.tex"])
    except ValueError as error:
        pdf = None
        logging.getLogger(__name__).warning(f"There is no table.pdf, since pdflatex failed: {error}")
    contents = {name: text.encode() for name, text in texts.items()}
    return replace_own_files(Path(directory).expanduser(), {**contents, "table.pdf": pdf})


def _page(results: Sequence[Result]) -> str:
    by_benchmark: dict[str, list[Result]] = {}
    for run in results:
        by_benchmark.setdefault(run.settings["benchmark"], []).append(run)
    template = jinja2.Template(_PAGE, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return template.render(sections=[_section(name, runs) for name, runs in sorted(by_benchmark.items())])


def _section(benchmark: str, results: Sequence[Result]) -> dict[str, Any]:
    shared = _common_settings(results)
    variants = group_by_variant(results)
    versions = {f"{name} {version}" for run in results for name, version in run.versions.items()}
    return {
        "benchmark": benchmark,
        "shared_settings": ", ".join(describe(shared)),
        "summary": summarise(results),
        "comparison": _comparison(results, legend=list(variants)),
        "variants": [
            {
                "label": label,
                "settings": ", ".join(describe(_common_settings(runs, but=list(shared)))),
                "pictures": _portrait(runs),
                "diagnosis": _diagnosis(runs),
            }
            for label, runs in variants.items()
        ],
        "versions": ", ".join(sorted(versions)),
    }


def _common_settings(runs: Sequence[Result], but: Sequence[str] = ()) -> dict[str, Any]:
    return {
        name: value
        for name, value in runs[0].settings.items()
        if name not in ("benchmark", "method", *but)
        and all((name, value) in run.settings.items() for run in runs)
    }


def _comparison(results: Sequence[Result], legend: Sequence[str]) -> list[_Picture]:
    plots: dict[str, Callable[..., object]] = {
        "Average accuracy as tasks are added, ± one standard deviation.": figures.plot_average_accuracy
    }
    if any(run.capacity for run in results):
        plots["Network capacity: 1 when every weight is free, 0 when all are frozen."] = figures.plot_capacity
    for setting in figures.swept_settings(results):
        plots[f"Average accuracy after the last task, by {setting}."] = partial(
            figures.plot_sweep, setting=setting
        )
    size = 5.3 + 0.07 * max(map(len, legend)), max(4, 0.18 * len(legend) + 0.8)
    return [_picture(partial(plot, results), caption, size) for caption, plot in plots.items()]


def _portrait(runs: Sequence[Result]) -> list[_Picture]:
    first, seed = runs[0], runs[0].settings["seed"]
    mean = [np.mean(rows, axis=0).tolist() for rows in zip(*(run.accuracy for run in runs), strict=True)]
    seeds = f"mean of {len(runs)} seeds" if len(runs) > 1 else f"seed {seed}"
    plots = {f"Accuracy matrix, {seeds}.": partial(figures.plot_accuracy_matrix, mean)}
    if any(first.masks):
        plots[f"Cumulative masks, seed {seed}."] = partial(figures.plot_cumulative_masks, first)
    if first.rates:
        plots[f"Adjustment rates at the last step, seed {seed}."] = partial(
            figures.plot_adjustment_rates, first
        )
    return [_picture(plot, caption, _SMALL) for caption, plot in plots.items()]


def _diagnosis(runs: Sequence[Result]) -> dict[str, Any] | None:
    """Of the first seed that has diagnostics."""
    for run in runs:
        if run.diagnostics:
            plots = presentation.captioned_plots(run.diagnostics)
            return {
                "seed": run.settings["seed"],
                "pictures": [_picture(plot, f"{caption}.", _SMALL) for caption, plot in plots.items()],
                "table": presentation.task_cells(run.diagnostics),
                "explanation": presentation.EXPLANATION,
            }
    return None


def _picture(plot: Callable[..., object], caption: str, size: tuple[float, float]) -> _Picture:
    figure, svg = Figure(size, layout="constrained"), io.BytesIO()
    plot(ax=figure.subplots())
    # With no date and no random ids, the same results give the same page.
    with matplotlib.rc_context({"svg.hashsalt": "adahat", "svg.image_inline": True}):
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    return _Picture(f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}", caption)
