"""Draw the paper's figures into docs/figures from benchmarks/results.

python benchmarks/draw.py
"""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import adahat_avalanche as ada

RESULTS = Path(__file__).parent / "results"
FIGURES = Path(__file__).parent.parent / "docs" / "figures"
ABLATIONS = ("adahat-no-sum", "adahat-no-reg")


def save(name: str, title: str, draw: Callable[[Axes], Axes]) -> None:
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    draw(figure.subplots())
    figure.suptitle(title)
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=110)


def main() -> None:
    table, long, alpha = (ada.load_results(RESULTS / f"mnist-{name}") for name in ("table", "long", "alpha"))
    first = {run.method: run for run in table if run.settings["seed"] == 0}
    compared = [run for run in long if run.method not in ABLATIONS]
    ablated = [run for run in long if run.method in ("adahat", "hat", *ABLATIONS)]
    save("masks", "HAT fills the network", lambda ax: ada.plot_cumulative_masks(first["hat"], ax))
    save("rates", "AdaHAT's rates at task 20", lambda ax: ada.plot_adjustment_rates(first["adahat"], ax))
    save("long", "Permuted MNIST, 50 tasks", lambda ax: ada.plot_average_accuracy(compared, ax))
    save("capacity", "Capacity over 50 tasks", lambda ax: ada.plot_capacity(compared, ax))
    save("ablation", "AdaHAT without each of its parts", lambda ax: ada.plot_average_accuracy(ablated, ax))
    save("alpha", "AdaHAT's alpha, 20 tasks", lambda ax: ada.plot_sweep(alpha, "alpha", ax))
    cifar = ada.load_results(RESULTS / "cifar-alpha")
    save("cifar-alpha", "AdaHAT's alpha on Split CIFAR-100", lambda ax: ada.plot_sweep(cifar, "alpha", ax))
    rationed = ada.load_results(RESULTS / "rationing" / "permuted-mnist" / "rationed-hat,tasks=50")
    rationed += [run for run in long if run.method in ("adahat", "hat", "lwf", "ewc", "finetuning")]
    save("rationed", "Permuted MNIST, 50 tasks", lambda ax: ada.plot_average_accuracy(rationed, ax))


if __name__ == "__main__":
    main()
