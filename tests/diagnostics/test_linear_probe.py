import pytest
import torch
from avalanche.models import MTSimpleMLP
from avalanche.training import Naive
from scenes import accuracy, benchmark_of, blobs, build
from torch import nn

from adahat_avalanche import HAT, LinearProbePlugin, TaskProbe
from tests.diagnostics.diagnosed import still


def corners(classes):
    """Each class is a corner of a cube, so that a network of identities is always right."""
    y = torch.tensor(classes).repeat(10)
    return torch.eye(4)[y], y


def identities():
    net = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    for layer in net:
        nn.init.eye_(layer.weight)
    return net


def probe_of(benchmark, **options):
    return LinearProbePlugin(benchmark.train_stream, benchmark.test_stream, **options)


@pytest.mark.parametrize(
    ("features", "head", "within_task", "probe"),
    [
        (torch.eye(4), 1, 1, 1),
        (torch.eye(4)[[1, 0, 2, 3]], 0, 0, 1),
        (1e-6 * torch.eye(4)[[1, 0, 2, 3]], 0, 0, 1),
        (torch.eye(4) + 2 * torch.eye(4)[:, [3]], 0, 1, 1),
        (torch.zeros(4, 4), 0.5, 0.5, 0.5),
        (torch.full((4, 4), torch.nan), 0.5, 0.5, 0.5),
    ],
    ids=["kept", "swapped", "swapped and shrunk", "a new class wins", "erased", "diverged"],
)
def test_the_probe_tells_lost_features_from_a_head_that_no_longer_fits(features, head, within_task, probe):
    benchmark = benchmark_of([corners([0, 1]), corners([2, 3])])
    plugin = probe_of(benchmark)
    strategy = still(identities(), plugin, train_mb_size=20)
    strategy.train(benchmark.train_stream)
    strategy.model[0].weight.data = features
    assert plugin.measure(strategy)[0] == TaskProbe(0, head, within_task, probe, 1, 1)


def test_the_probe_is_fitted_on_one_stream_and_tested_on_the_other():
    x, y = corners([0, 1])
    train, test = benchmark_of([(x, y)]).train_stream, benchmark_of([(x, 1 - y)]).test_stream
    plugin = LinearProbePlugin(train, test)
    strategy = still(identities(), plugin, train_mb_size=20)
    strategy.train(train)
    assert plugin.measure(strategy)[0].probe == 0


@pytest.mark.parametrize("head", [None, "net.4"])
def test_a_gated_tasks_probe_sees_nothing_of_the_units_that_its_head_cannot_read(head):
    benchmark = benchmark_of(labels=[5, 2])
    plugin = probe_of(benchmark, head=head)
    net = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 3))
    strategy = build(HAT, net, plugins=[plugin])
    strategy.train(benchmark.train_stream)
    assert [record.probe for record in plugin.measure(strategy)] == [1, 1]
    state = strategy.model.state_dict()
    state["tasks.5.state.embedding"][-24:] = -1  # The last layer still computes; its gate shuts.
    strategy.model.load_state_dict(state)
    assert [record.probe for record in plugin.measure(strategy)] == [1 / 3, 1]


def test_each_task_is_scored_by_its_own_head():
    x, y = blobs(0)
    benchmark = benchmark_of([(x, y), (x, (y + 1) % 3)], labels=[3, 1])
    plugin = probe_of(benchmark)
    strategy = build(Naive, MTSimpleMLP(input_size=12, hidden_size=32), plugins=[plugin], train_epochs=1)
    strategy.train(benchmark.train_stream)
    strategy.model.eval()
    expected = [accuracy(strategy, experience) for experience in benchmark.test_stream]
    assert [record.head for record in plugin.measure(strategy)] == pytest.approx(expected)
    assert sum(expected) > 1  # Which no single head can reach.


def test_a_task_of_one_class_is_always_probed_right():
    benchmark = benchmark_of([corners([2])])
    plugin = probe_of(benchmark)
    strategy = still(identities(), plugin, train_mb_size=20)
    strategy.train(benchmark.train_stream)
    assert plugin.measure(strategy)[0].probe == 1


def test_a_classifier_without_weights_must_be_named():
    benchmark = benchmark_of([corners([0, 1])])
    net = identities().append(nn.AdaptiveMaxPool1d(2))  # It cannot tell the two classes apart.
    unnamed, named = probe_of(benchmark), probe_of(benchmark, head="2")
    strategy = still(net, named, train_mb_size=20)
    strategy.plugins.append(unnamed)
    strategy.train(benchmark.train_stream)
    assert named.measure(strategy) == [TaskProbe(0, 0.5, 0.5, 1, 0.5, 1)]
    with pytest.raises(ValueError, match="Name the classifier with `head=`"):
        unnamed.measure(strategy)


def test_an_unknown_head_is_refused_before_the_first_step():
    benchmark = benchmark_of([corners([0, 1])])
    strategy = still(identities(), probe_of(benchmark, head="fc"))
    with pytest.raises(ValueError, match="head='fc' is no module of Sequential"):
        strategy.train(benchmark.train_stream)
    assert strategy.clock.train_iterations == 0
