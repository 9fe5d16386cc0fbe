"""The tables of docs/rationed-hat.md, from the runs of benchmarks/rationing.py."""

from statistics import fmean

from .cells import aa, bold, bwt, percent, runs


def mnist(folder="", **settings):
    return runs(f"rationing/permuted-mnist/{folder}", **settings)


def cifar(method):
    return aa(runs("rationing/split-cifar100", method=method))


def results():
    def rationed(hint):
        return mnist(method="rationed-hat", expected_tasks=hint, validation=0)

    def rival(method):
        seeds = mnist(method=method, validation=0)
        return aa(seeds, 20), aa(seeds, 30), aa(mnist(method=method, tasks=50)) + " (seed 0)", ""

    def separate(shape):
        return aa(mnist(f"separate-{shape}", validation=0))

    yield "Method", "MNIST, 20 tasks", "MNIST, 30 tasks", "MNIST, 50 tasks", "CIFAR-100, 20 tasks"
    yield "RationedHAT, no hint", aa(rationed(None), 20), "", aa(rationed(None)), ""
    hinted = aa(rationed(20)), aa(rationed(50)), cifar("rationed-hat")
    yield "RationedHAT, the right hint", bold(hinted[0]), "", *map(bold, hinted[1:])
    yield "RationedHAT, `expected_tasks=10`", "", bold(aa(rationed(10))), "", ""
    yield "Separate small networks", separate("13-100"), "", separate("5-120"), cifar("independent")
    yield "HAT, `sparsity=30`", *rival("hat")
    yield "AdaHAT, `alpha=5e-7`", *rival("adahat")


def ablation():
    yield "", "Tasks 1 to 20", "Tasks 21 to 25"
    for label, folder in {
        "All parts": "rationed-hat,tasks=25,validation=0.1,expected_tasks=20",
        "Without gains and shifts": "without-gains-and-shifts",
        "Without longer steps, for gains and shifts too": "without-longer-steps",
        "Without fresh weights": "without-fresh-weights",
        "Without sharing narrower gates whole": "without-whole-layers",
    }.items():
        seeds = mnist(folder)
        yield label, aa(seeds, 20), percent(fmean(run.accuracy[-1][20:]) for run in seeds)


def plasticity():
    tried = {value: mnist(tasks=30, validation=0.1, plasticity=value) for value in (0, 0.01, 0.1)}
    yield "`plasticity`", *map(str, tried)
    yield "AA", *map(aa, tried.values())
    yield "BWT", *map(bwt, tried.values())
