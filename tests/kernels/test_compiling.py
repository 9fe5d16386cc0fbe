"""A network that the user compiled trains compiled, without a graph break, and no step is compiled anew."""

import pytest
import torch
from scenes import PROBE, benchmark_of, blobs, build, logits, normed_mlp, train_and_check_others_stay
from torch import nn

from adahat_avalanche import HAT, RationedHAT, SparseHAT


class Counting:
    """A backend that runs graphs as they are."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, example_inputs):
        def run(*args):
            self.calls += 1
            return graph(*args)

        self.graphs += 1
        return run


@pytest.fixture
def backend():
    yield Counting()
    torch.compiler.reset()


def convolutional():
    """Wide enough for narrowing, with a centre tap, and with gates on inputs and on weights."""
    first = [nn.Linear(12, 512), nn.Unflatten(1, (512, 1, 1)), nn.Conv2d(512, 96, 3, padding=1)]
    return nn.Sequential(*first, nn.BatchNorm2d(96), nn.ReLU(), nn.Flatten(), nn.Linear(96, 3))


@pytest.mark.parametrize(
    ("kind", "network"), [(HAT, normed_mlp), (RationedHAT, convolutional), (SparseHAT, normed_mlp)]
)
def test_training_is_compiled_whole_and_learns_the_same(kind, network, backend):
    tasks = [blobs(task, classes, size=16) for task, classes in enumerate([(0, 3), (1, 3), (4, 5)])]
    found = []
    for compiled in lambda net: net, lambda net: torch.compile(net, backend=backend, fullgraph=True):
        torch.manual_seed(0)
        strategy = build(kind, compiled(network()), train_epochs=1)
        train_and_check_others_stay(strategy, benchmark_of(tasks).train_stream)
        found.append(logits(strategy, 2))
    torch.testing.assert_close(*found, atol=2e-2, rtol=2e-2)
    assert (backend.graphs, backend.calls) == (2, 6)  # A graph for each width of the head.


@pytest.mark.parametrize("way", ["in place", "a part", "the model", "the model in place"])
def test_every_way_to_compile_counts(way, backend):
    net, options = nn.Sequential(nn.Linear(12, 8), nn.Linear(8, 3)), {"backend": backend, "fullgraph": True}
    if way == "in place":
        net.compile(**options)
    if way == "a part":
        net[0] = torch.compile(net[0], **options)
    strategy = build(net=net, train_epochs=1)
    if way == "the model":
        strategy.model = torch.compile(strategy.model, **options)
    if way == "the model in place":
        strategy.model.compile(**options)
    strategy.train(benchmark_of([blobs(0, size=16)]).train_stream)
    assert strategy.model.for_task(0)(PROBE).isfinite().all()
    assert (backend.graphs, backend.calls) == (1, 2)
