"""The tables of docs/diagnostics.md, from the runs of benchmarks/diagnostics.py."""

from statistics import fmean

from adahat_avalanche import worst_case_accuracy

from .cells import runs

METHODS = {"finetuning": "Finetuning", "ewc": "EWC", "adahat": "AdaHAT"}


def diagnosed():
    for method, name in METHODS.items():
        (run,) = runs("mnist-diagnostics", method=method)
        yield name, run.diagnostics


def remembered():
    yield "", "Task 0", "Task 1", "Task 2", "Task 3"
    for name, found in diagnosed():
        shares = [(speed.fast_remembered, speed.slow_remembered) for speed in found.learning_speed[:-1]]
        yield name, *(f"{100 * fast:.0f} / {100 * slow:.0f}" for fast, slow in shares)


def probes():
    yield (
        "Accuracy (%)",
        "Final, all tasks",
        "Worst case",
        "Heads of tasks 0 to 3: learned, final",
        "Their probes: learned, final",
    )
    for name, found in diagnosed():
        curves, earlier = found.stability_gap, found.linear_probe[:-1]
        heads, probes = (
            ", ".join(f"{100 * fmean(getattr(task, field) for task in earlier):.1f}" for field in fields)
            for fields in [("head_when_learned", "head"), ("probe_when_learned", "probe")]
        )
        final = fmean(curve.accuracy[-1] for curve in curves)
        yield name, f"{100 * final:.1f}", f"{100 * worst_case_accuracy(curves):.1f}", heads, probes
