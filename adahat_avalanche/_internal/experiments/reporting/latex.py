"""The table for a paper: in LaTeX, and compiled."""

import re
import shutil
import subprocess
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from adahat_avalanche._internal.experiments.catalog import PROPER_NAMES
from adahat_avalanche._internal.experiments.own_code import is_import_path
from adahat_avalanche._internal.experiments.reporting.summary import MISSING, Row, Summary, summarise
from adahat_avalanche._internal.experiments.results import Result
from adahat_avalanche._internal.experiments.settings import SETUP

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi "
    "chi psi omega"
)
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστυφχψω", _GREEK.split(), strict=True)},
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
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0303\u0308]")  # Those that every TeX font has.
_NOTE_CHARACTERS_A_COLUMN = 12

# A page of the table's own size, without a package for that.
_DOCUMENT = r"""\documentclass{article}
\usepackage{booktabs}
\pdfinfoomitdate=1 \pdftrailerid{}
\begin{document}
\setbox0=\hbox{\input{table.tex}\unskip}
\pdfhorigin=6pt \pdfvorigin=6pt
\pdfpagewidth=\dimexpr\wd0+12pt\relax \pdfpageheight=\dimexpr\ht0+\dp0+12pt\relax
\shipout\box0
\end{document}
"""
_COMPILE_SECONDS = 60


def latex_table(results: Sequence[Result]) -> str:
    """A `tabular` for the booktabs package, with the methods' proper names and the best values in bold."""
    summary = summarise(results)
    summary = summary.relabelled(_proper_labels(summary.rows))
    header, *rows = summary.cells()
    best, width = _best_cells(summary), len(header)
    body = [
        [_text(label), seeds, *(_number(cell, (row, place) in best) for place, cell in enumerate(cells))]
        for row, (label, seeds, *cells) in enumerate(rows)
    ]
    # Lines are broken here, since a paragraph would need to know the table's width.
    notes = [
        line for note in summary.notes() for line in textwrap.wrap(note, _NOTE_CHARACTERS_A_COLUMN * width)
    ]
    lines = [
        rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}",
        r"\toprule",
        " & ".join(map(_text, header)) + r" \\",
        r"\midrule",
        *(" & ".join(cells) + r" \\" for cells in body),
        r"\bottomrule",
        *(rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {_text(note)}}} \\" for note in notes),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def compiled(table: str) -> bytes | None:
    """The table as a PDF, or None without pdflatex. Raises ValueError if that fails."""
    if not (program := shutil.which("pdflatex")):
        return None
    with TemporaryDirectory() as folder:
        Path(folder, "table.tex").write_text(table, encoding="utf-8")
        Path(folder, "page.tex").write_text(_DOCUMENT, encoding="utf-8")
        command = [program, "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "page.tex"]
        try:
            subprocess.run(command, cwd=folder, capture_output=True, timeout=_COMPILE_SECONDS, check=True)
        except subprocess.SubprocessError as error:
            complaint = re.search(rb"^! (.*)", getattr(error, "stdout", None) or b"", re.MULTILINE)
            raise ValueError(complaint[1].decode(errors="replace") if complaint else str(error)) from error
        return Path(folder, "page.pdf").read_bytes()


def _proper_labels(rows: Sequence[Row]) -> list[str]:
    """A user's `module:name` loses its module, unless that tells it from another method."""
    methods = [row.runs[0].method for row in rows]
    short = {method: method.partition(":")[2] if is_import_path(method) else method for method in methods}
    names = {method: name if [*short.values()].count(name) == 1 else method for method, name in short.items()}
    names |= PROPER_NAMES
    return [row.label.replace(method, names[method], 1) for method, row in zip(methods, rows, strict=True)]


def _best_cells(summary: Summary) -> set[tuple[int, int]]:
    """Rows and columns. A row competes with those on the same tasks, and means that print alike tie."""
    contests = defaultdict(list)
    for number, row in enumerate(summary.rows):
        tasks = tuple(map(row.runs[0].settings.get, ("benchmark", "scenario", "tasks", *SETUP)))
        for place, (column, estimate) in enumerate(zip(summary.columns, row.estimates, strict=True)):
            if column.best and estimate:
                contests[tasks, place, column.best].append((number, float(column.written(estimate.mean))))
    return {
        (number, place)
        for (_, place, best), entries in contests.items()
        for number, value in entries
        if len(entries) > 1 and value == best(value for _, value in entries)
    }


def _text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(map(_character, text)))


def _character(character: str) -> str:
    is_plain = character.isascii() or _ACCENTED.fullmatch(unicodedata.normalize("NFD", character))
    return _ESCAPES.get(character) or (character if is_plain else f"(U+{ord(character):04X})")


def _number(cell: str, bold: bool) -> str:
    if cell == MISSING:
        return "--"
    mean, *spread = re.sub(r"e(-\d+)", r" \\times 10^{\1}", cell).split(" ± ")
    return "$" + r" \pm ".join([rf"\mathbf{{{mean}}}" if bold else mean, *spread]) + "$"
