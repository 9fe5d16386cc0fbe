"""The tables of docs/networks.md, from the trials of benchmarks/fine_tuning.py."""

from collections import defaultdict

from adahat_avalanche._internal.experiments.catalog import PROPER_NAMES

from .cells import percent, trials

NETWORKS = {
    "resnet18.a1_in1k": "ResNet-18 at 64 pixels",
    "vit_small_patch14_dinov2.lvd142m": "DINOv2-small at 56 pixels",
}
METHODS = "hat", "rationed-hat", "sparse-hat"


def accuracies(function, rows, column, **keywords):
    """The cells, by the values of the keywords `rows` and then by that of `column`."""
    table = defaultdict(dict)
    for its, scores in trials("fine-tuning", function, **keywords):
        table[tuple(its[name] for name in rows)][its[column]] = percent([scores["accuracy"]], 1)
    return dict(sorted(table.items()))


def step_limit():
    table = accuracies("limited", ["network", "method"], "value", constant="_STEP_SHARE")
    yield "Accuracy (%)", *(f"{100 * float(share):g}%" for share in next(iter(table.values())))
    for (network, method), cells in table.items():
        yield f"{NETWORKS[network]}, {PROPER_NAMES[method]}", *cells.values()


def rates():
    (probes,) = accuracies("probe", [], "network").values()
    yield "Accuracy (%)", "Steps", "Rate", "Converged probe", *(PROPER_NAMES[method] for method in METHODS)
    for (network, steps, rate), cells in accuracies("tuned", ["network", "steps", "lr"], "method").items():
        yield NETWORKS[network], steps, rate, probes[network], *(cells.get(method, "") for method in METHODS)
