"""Results with numbers that can be worked by hand."""

from adahat_avalanche._internal.experiments.results import Result

AWKWARD_NAME = "=[red]a_b|$\\x$ <i>&50%"


def result(method="adahat", seed=0, last=0.8, gated=False, **settings):
    """Two tasks. The first is learned to 90% and ends at 60%; the second ends at `last`."""
    run = Result({"benchmark": "toy", "method": method, "seed": seed, "tasks": 2, **settings})
    run.accuracy = [[0.9], [0.6, last]]
    if gated:
        run.masks = [{"fc": "0010", "head": "11"}, {"fc": "1010", "head": "00"}]
        run.rates = {"fc.weight": [[0.0, 1e-6], [1.0, 1.0]], "out.weight": [[1.0]]}
        run.capacity = [[10, 1.0], [20, 1e-6]]
    return run
