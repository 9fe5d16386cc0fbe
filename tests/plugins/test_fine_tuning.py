"""On a pretrained network, a task is no worse than a linear probe, whatever the learning rate."""

import pytest
import torch
from scenes import benchmark_of, build, on
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn

from adahat_avalanche import HAT, RationedHAT, SparseHAT
from adahat_avalanche._internal.tasks.probe import fit_probe

X, Y = map(torch.tensor, load_digits(return_X_y=True))
X = X.float() / 16


def backbone():
    """As in a transformer, a normalisation follows activations that are smaller than Adam's steps."""
    torch.manual_seed(0)
    first = nn.Linear(64, 64)
    first.weight.data *= 0.02
    first.bias.data *= 0.02
    return nn.Sequential(first, nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU())


@pytest.mark.parametrize("kind", [HAT, RationedHAT, SparseHAT])
@pytest.mark.parametrize("rate", [1e-4, 1e-2])
def test_twenty_steps_reach_the_probe(kind, rate):
    with torch.no_grad():
        features = backbone()(X)
    probe = LogisticRegression(max_iter=500).fit(features[:640], Y[:640]).score(features[640:], Y[640:])
    net = backbone().append(nn.Linear(64, 2))
    optimizer = torch.optim.Adam(net.parameters(), rate)
    strategy = build(kind, net, optimizer, pretrained=True, train_mb_size=32, train_epochs=1)
    strategy.train(benchmark_of([(X[:640], Y[:640])]).train_stream)
    assert (strategy.model(X[640:], 0).argmax(1) == Y[640:]).float().mean() > probe - 0.02


def test_new_layers_after_a_pretrained_backbone_take_the_optimizers_own_steps():
    net = nn.Sequential(backbone(), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    strategy = build(HAT, net, optimizer, pretrained=["0"], train_mb_size=64, train_epochs=1)
    strategy.train(benchmark_of([(X[:64], Y[:64])]).train_stream)
    task = strategy.model.for_task(0)
    assert 0 < (task[0][1].weight - 1).abs().max() < 0.006
    assert (task[2].weight - 1).abs().max() > 0.09


def test_a_returning_task_drops_no_large_pretrained_weight_in_a_few_steps():
    strategy = build(SparseHAT, backbone().append(nn.Linear(64, 2)), pretrained=True, train_mb_size=32)
    strategy.train(benchmark_of([(X[:96], Y[:96]), (X[96:192], Y[96:192])], labels=[0, 0]).train_stream)
    sizes = backbone()[2].weight.abs()
    assert strategy.model.for_task(0)[2].weight[sizes > sizes.median()].all()


@pytest.mark.parametrize("kind", [HAT, RationedHAT, SparseHAT])
def test_a_head_after_new_layers_starts_as_a_probe(kind):
    """At this rate a random head learns nothing. A ration leaves the probe a quarter of the new units."""
    net = nn.Sequential(backbone(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 2))
    optimizer = torch.optim.Adam(net.parameters(), 1e-4)
    strategy = build(kind, net, optimizer, pretrained=["0"], train_mb_size=32, train_epochs=1)
    strategy.train(benchmark_of([(X[:640], Y[:640])]).train_stream)
    assert (strategy.model(X[640:], 0).argmax(1) == Y[640:]).float().mean() > (
        0.6 if kind is RationedHAT else 0.8
    )


def test_a_probe_does_not_learn_a_hard_task_by_heart():
    torch.manual_seed(0)
    y = torch.arange(5300) % 10
    x = 0.15 * torch.randn(10, 40)[y] + torch.randn(5300, 40)
    reference = max(
        LogisticRegression(alpha=alpha).fit(x[:300], y[:300]).score(x[300:], y[300:]) for alpha in (0.3, 0.03)
    )
    weight, bias = fit_probe(x[:300], y[:300], 10)
    assert ((x[300:] @ weight.T + bias).argmax(1) == y[300:]).float().mean() > reference - 0.01


def test_a_probe_finds_small_features_beside_a_huge_useless_one():
    torch.manual_seed(0)
    x = torch.cat([X, 100 * torch.randn(len(X), 1)], 1)
    weight, bias = fit_probe(x[:640], Y[:640], 10)
    assert ((x[640:] @ weight.T + bias).argmax(1) == Y[640:]).float().mean() > 0.8


def test_an_error_while_the_probe_reads_its_examples_is_raised():
    def fail_on_last_example(_, args):
        if (args[0] == X[63]).all(1).any() and not torch.is_grad_enabled():
            raise MemoryError

    strategy = build(HAT, backbone().append(nn.Linear(64, 2)), pretrained=True)
    strategy.model.place_gates(X[:8])
    strategy.model.net.register_forward_pre_hook(fail_on_last_example)
    with pytest.raises(MemoryError):
        strategy.train(benchmark_of([(X[:64], Y[:64])]).train_stream)
    assert strategy.clock.train_iterations == 0


def test_the_rows_of_other_classes_do_not_shorten_a_heads_steps():
    def first_step(offset):
        net, heads = nn.Sequential(backbone(), nn.Linear(64, 2)), []
        note = [
            on(event, lambda _: heads.append(net[1].weight[offset:].clone()))
            for event in ("before_update", "after_update")
        ]
        optimizer = torch.optim.Adam(net.parameters(), 1.0)
        strategy = build(HAT, net, optimizer, pretrained=True, plugins=note, train_mb_size=50, train_epochs=1)
        strategy.train(benchmark_of([(X[:200], Y[:200] + offset)]).train_stream)
        return (heads[1] - heads[0]).abs().max().item()

    assert first_step(90) == pytest.approx(first_step(0), rel=0.05)
