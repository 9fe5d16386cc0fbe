"""What every table says: a row for each variant, a column for each measure, and notes on the settings."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from adahat_avalanche._internal import scores
from adahat_avalanche._internal.diagnostics.records import Diagnostics, worst_case_accuracy
from adahat_avalanche._internal.experiments.results import Result, group_by_variant
from adahat_avalanche._internal.experiments.settings import DEFAULTS, PROTOCOL, describe

MISSING = "–"

# How a method is trained, as opposed to what it is, at the values of a method that lacks the setting.
_TRAINING = {name: value for name, value in DEFAULTS.items() if name not in PROTOCOL} | {"taper": False}


class Estimate(NamedTuple):
    mean: float
    spread: float | None


class Column(NamedTuple):
    name: str
    measure: Callable[[Result], float]
    written: Callable[[float], str]
    best: Callable[..., Any] | None = max
    shows_spread: bool = True

    def estimate(self, runs: Sequence[Result]) -> Estimate | None:
        try:
            values = [self.measure(run) for run in runs]
        except ArithmeticError, LookupError, ValueError:  # A run lacks what it needs, or it is undefined.
            return None
        return Estimate(fmean(values), stdev(values) if len(values) > 1 else None)

    def cell(self, estimate: Estimate | None) -> str:
        if estimate is None:
            return MISSING
        parts = estimate if self.shows_spread else estimate[:1]
        return " ± ".join(self.written(part) for part in parts if part is not None)


class Row(NamedTuple):
    label: str
    runs: Sequence[Result]
    estimates: list[Estimate | None]
    settings: str
    """Its training settings that some other row does not share, unless its label has them."""


class Summary(NamedTuple):
    columns: list[Column]
    rows: list[Row]

    def cells(self) -> list[list[str]]:
        """The header, then the rows."""
        return [
            ["Method", "Seeds", *(column.name for column in self.columns)],
            *(
                [r.label, str(len(r.runs)), *map(Column.cell, self.columns, r.estimates, strict=True)]
                for r in self.rows
            ),
        ]

    def relabelled(self, labels: Sequence[str]) -> Summary:
        rows = [row._replace(label=label) for row, label in zip(self.rows, labels, strict=True)]
        return self._replace(rows=rows)

    def notes(self) -> list[str]:
        runs = [run for row in self.rows for run in row.runs]
        notes = ["Scored on validation data."] if all(run.settings.get("validation") for run in runs) else []
        for settings in dict.fromkeys(row.settings for row in self.rows if row.settings):
            labels = ", ".join(row.label for row in self.rows if row.settings == settings)
            notes.append(f"Trained with {settings}: {labels}.")
        if older := [row.label for row in self.rows if any(map(_timed_with_tests, row.runs))]:
            notes.append(f"The time includes testing: {', '.join(older)}.")
        return notes


def summarise(results: Sequence[Result]) -> Summary:
    """A measure that no variant has gets no column."""
    if not results:
        raise ValueError("There are no results to list. Pass what `compare` or `load_results` returns.")
    variants = group_by_variant(results)
    estimates = {
        column: {label: column.estimate(runs) for label, runs in variants.items()} for column in _COLUMNS
    }
    columns = [column for column in _COLUMNS if any(estimates[column].values())]
    differing = [name for name in _TRAINING if len({(_TRAINING | run.settings)[name] for run in results}) > 1]
    rows = []
    for label, runs in variants.items():
        own = _TRAINING | runs[0].settings
        unusual = describe({name: own[name] for name in differing if own[name] != _TRAINING[name]})
        settings = ", ".join(setting for setting in unusual if setting not in label.split())
        rows.append(Row(_one_line(label), runs, [estimates[column][label] for column in columns], settings))
    return Summary(columns, rows)


def _percentage(name: str, fraction: Callable[[Result], float]) -> Column:
    def written(value: float) -> str:
        return _tiny(value) if 0 < abs(value) < 0.005 else f"{value:z.2f}"

    # Rounding error is not a small score.
    return Column(f"{name} (%)", lambda run: round(100 * fraction(run), 10), written)


def _three_digits(value: float) -> str:
    if abs(value) >= 100:
        return f"{value:.0f}"
    return _tiny(value) if 0 < abs(value) < 0.01 else f"{value:.3g}"


def _tiny(value: float) -> str:
    """It must not pass for 0."""
    return f"{value:.1e}".replace("e-0", "e-")


def _diagnostics(run: Result) -> Diagnostics:
    if run.diagnostics is None:
        raise LookupError("This run was not diagnosed.")
    return run.diagnostics


def _kilobytes_a_task(run: Result) -> float:
    """After the first, whose size includes the shared network."""
    return (run.model_bytes[-1] - run.model_bytes[0]) / (len(run.model_bytes) - 1) / 1000


def _timed_with_tests(run: Result) -> bool:
    return len(run.training_seconds) < len(run.seconds)


def _training_seconds(run: Result) -> float:
    if not run.seconds:
        raise LookupError("This run was not timed.")
    return sum(run.seconds if _timed_with_tests(run) else run.training_seconds)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


_COLUMNS = [
    _percentage("AA", lambda run: scores.average_accuracy(run.accuracy)),
    _percentage(
        "FR",
        lambda run: scores.forgetting_ratio(run.accuracy, run.references["joint"], run.references["random"]),
    ),
    _percentage("BWT", lambda run: scores.backward_transfer(run.accuracy)),
    _percentage("FWT", lambda run: scores.forward_transfer(run.accuracy, run.references["independent"])),
    _percentage("WC", lambda run: worst_case_accuracy(_diagnostics(run).stability_gap)),
    _percentage("Probe", lambda run: fmean(record.probe for record in _diagnostics(run).linear_probe)),
    Column("NC", lambda run: run.capacity[-1][1], _three_digits, best=None),
    Column("kB a task", _kilobytes_a_task, _three_digits, best=min, shows_spread=False),
    Column("Training (s)", _training_seconds, _three_digits, best=min, shows_spread=False),
]
