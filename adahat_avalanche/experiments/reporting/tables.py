"""The table of methods by scores, as mean ± standard deviation over seeds, in four formats."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from rich import box
from rich.table import Column, Table
from rich.text import Text

from adahat_avalanche import scores
from adahat_avalanche.diagnostics.records import Diagnostics, worst_case_accuracy
from adahat_avalanche.experiments.results import Result, group_by_variant

_SCORES: dict[str, Callable[[Result], float]] = {
    "AA (%)": lambda run: scores.average_accuracy(run.accuracy),
    "FR (%)": lambda run: scores.forgetting_ratio(
        run.accuracy, run.references["joint"], run.references["random"]
    ),
    "BWT (%)": lambda run: scores.backward_transfer(run.accuracy),
    "FWT (%)": lambda run: scores.forward_transfer(run.accuracy, run.references["independent"]),
    "WC (%)": lambda run: worst_case_accuracy(_diagnostics(run).stability_gap),
    "Probe (%)": lambda run: fmean(record.probe for record in _diagnostics(run).linear_probe),
    "NC": lambda run: run.capacity[-1][1],
}

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as arguments of the line break before it.
    "[": "{[}",
    "*": "{*}",
}


class _Estimate(NamedTuple):
    mean: float
    spread: float | None


class _Row(NamedTuple):
    label: str
    seeds: int
    estimates: list[_Estimate | None]


def text_cells(results: Sequence[Result]) -> list[list[str]]:
    """The header, then a row for each variant. A score that some seed lacks is a dash."""
    names, rows = _summary(results)
    return [
        ["Method", "Seeds", *names],
        *([row.label, str(row.seeds), *map(_cell, names, row.estimates)] for row in rows),
    ]


def terminal_table(results: Sequence[Result]) -> Table:
    """The table for `rich.print`."""
    (method, *numbers), *rows = text_cells(results)
    table = Table(
        Column(method, overflow="fold", width=min(24, max(len(method), *(len(row[0]) for row in rows)))),
        *(Column(name, justify="right", overflow="fold") for name in numbers),
        caption="Scored on validation data"
        if all(run.settings.get("validation") for run in results)
        else None,
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
        show_edge=False,
    )
    for label, *cells in rows:
        if numbers[-1] == "NC":  # Without its spread, the default table fits in 80 columns.
            cells[-1] = cells[-1].partition(" ±")[0]
        # In a narrower terminal, a cell breaks before its ±.
        table.add_row(Text(label), *(cell.replace("± ", "±") for cell in cells))
    return table


def markdown_table(results: Sequence[Result]) -> str:
    """The table in GitHub's Markdown."""
    header, *rows = text_cells(results)
    rule = [":--", *["--:"] * (len(header) - 1)]
    body = [[re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", label), *numbers] for label, *numbers in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *body])


def latex_table(results: Sequence[Result]) -> str:
    """A `tabular` for the booktabs package."""
    header, *rows = text_cells(results)
    lines = [
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        " & ".join(map(_latex_text, header)) + r" \\",
        r"\midrule",
        *(
            " & ".join([_latex_text(label), *map(_latex_number, numbers)]) + r" \\"
            for label, *numbers in rows
        ),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def csv_table(results: Sequence[Result]) -> str:
    """The table's numbers in full, with a column each for mean and standard deviation."""
    names, rows = _summary(results)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["Method", "Seeds", *(f"{name} {part}" for name in names for part in ("mean", "std"))])
    for label, seeds, estimates in rows:
        quote = "'" if label.lstrip().startswith(tuple("=+-@")) else ""  # Or a spreadsheet sees a formula.
        writer.writerow(
            [quote + label, seeds, *(part for pair in estimates for part in pair or (None, None))]
        )
    return text.getvalue()


def _summary(results: Sequence[Result]) -> tuple[list[str], list[_Row]]:
    """The scores that any variant has, and the rows."""
    if not results:
        raise ValueError("There are no results to list. Pass what `compare` or `load_results` returns.")
    variants = group_by_variant(results)
    columns = {name: {label: _estimate(name, runs) for label, runs in variants.items()} for name in _SCORES}
    names = [name for name, column in columns.items() if any(column.values())]
    return names, [
        _Row(_one_line(label), len(runs), [columns[name][label] for name in names])
        for label, runs in variants.items()
    ]


def _estimate(name: str, runs: Sequence[Result]) -> _Estimate | None:
    try:
        values = [_SCORES[name](run) for run in runs]
    except (LookupError, ValueError):  # A run lacks what the score needs, or the score is undefined.
        return None
    if "%" in name:
        values = [round(100 * value, 10) for value in values]  # Rounding error is not a small score.
    return _Estimate(fmean(values), stdev(values) if len(values) > 1 else None)


def _diagnostics(run: Result) -> Diagnostics:
    if run.diagnostics is None:
        raise LookupError("This run was not diagnosed.")
    return run.diagnostics


def _cell(name: str, estimate: _Estimate | None) -> str:
    def number(value: float) -> str:
        if 0 < abs(value) < (0.005 if "%" in name else 0.01):  # It must not pass for 0.
            return f"{value:.1e}".replace("e-0", "e-")
        return f"{value:z.2f}" if "%" in name else f"{value:.3g}"

    return "–" if estimate is None else " ± ".join(number(part) for part in estimate if part is not None)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))


def _latex_number(cell: str) -> str:
    if cell == "–":
        return "--"
    return "$" + re.sub(r"e(-\d+)", r" \\times 10^{\1}", cell).replace("±", r"\pm") + "$"
