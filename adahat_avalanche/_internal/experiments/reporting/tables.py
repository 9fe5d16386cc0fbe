"""The table of methods by scores, for the terminal, in Markdown and as CSV."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Column, Table
from rich.text import Text

from adahat_avalanche._internal.experiments.reporting.summary import Summary, summarise
from adahat_avalanche._internal.experiments.results import Result

_GAP = 2


def terminal_table(results: Sequence[Result]) -> _TerminalTable:
    """The table for `rich.print`."""
    return _TerminalTable(summarise(results))


def markdown_table(results: Sequence[Result]) -> str:
    """The table in GitHub's Markdown."""
    summary = summarise(results)
    summary = summary.relabelled([re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", r.label) for r in summary.rows])
    header, *rows = summary.cells()
    rule = [":--", *["--:"] * (len(header) - 1)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])
    return table + "".join(f"\n{note}\n" for note in summary.notes())


def csv_table(results: Sequence[Result]) -> str:
    """The table's numbers in full, with a column each for mean and standard deviation, and a row's notes."""
    summary, text = summarise(results), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    names = [f"{column.name} {part}" for column in summary.columns for part in ("mean", "std")]
    writer.writerow(["Method", "Seeds", *names, "Notes"])
    for row in summary.rows:
        # Or a spreadsheet sees a formula.
        quote = "'" if row.label.lstrip().startswith(tuple("=+-@")) else ""
        numbers = [part for pair in row.estimates for part in pair or (None, None)]
        notes = " ".join(summary._replace(rows=[row]).notes())
        writer.writerow([quote + row.label, len(row.runs), *numbers, notes])
    return text.getvalue()


class _TerminalTable:
    """No cell wraps: the columns that do not fit go on in another block, and a long label in a footnote."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        labels: list[str] = []
        footnotes: list[str] = []
        room = options.max_width // 2
        for row in self.summary.rows:
            if is_long := cell_len(row.label) > room:
                footnotes.append(f"[{len(footnotes) + 1}] {row.label}")
            labels.append(f"{row.runs[0].method[: room - 5]} [{len(footnotes)}]" if is_long else row.label)
        summary = self.summary.relabelled(labels)
        for number, columns in enumerate(
            _blocks(list(zip(*summary.cells(), strict=True)), options.max_width)
        ):
            yield from [""] * bool(number)
            yield _block(columns)
        yield from map(Text, footnotes + summary.notes())


def _blocks(columns: list[tuple[str, ...]], width: int) -> Iterator[list[tuple[str, ...]]]:
    """Each begins with the labels."""
    labels, first, *others = columns
    block = [labels, first]
    for column in others:
        if sum(max(map(cell_len, cells)) + _GAP for cells in [*block, column]) - _GAP > width:
            yield block
            block = [labels]
        block.append(column)
    yield block


def _block(columns: list[tuple[str, ...]]) -> Table:
    (method, *numbers), *rows = zip(*columns, strict=True)
    table = Table(
        Column(method, no_wrap=True),
        *(Column(name, justify="right", no_wrap=True) for name in numbers),
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, _GAP - 1),  # The box has a space of its own between columns.
        pad_edge=False,
        show_edge=False,
    )
    for row in rows:
        table.add_row(*map(Text, row))
    return table
