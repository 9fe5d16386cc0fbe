"""The generated tables of docs/comparing.md, from the runs of benchmarks/tune_baselines.py."""

from .cells import aa, runs


def narrow_cifar():
    yield "Setting", "Validation AA (%) at each value"
    for method in ("ewc", "lwf"):
        setting = f"{method}_lambda"
        tried = sorted(runs("tuning/narrow-cifar100", method=method), key=lambda run: run.settings[setting])
        yield f"`{setting}`", ", ".join(f"{run.settings[setting]:g}: {aa([run], digits=1)}" for run in tried)
