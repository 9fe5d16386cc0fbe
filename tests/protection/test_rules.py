"""Every rule, trained for a few steps, against the paper's equations written out one by one."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import benchmark_of, blobs, build, mlp, on
from torch.nn.functional import cross_entropy

import adahat_avalanche as ada

ALPHA, EPSILON, S_MAX, C, LR = 0.05, 0.1, 8.0, 0.3, 0.05
BATCHES, EPOCHS = 3, 2


class HalvingRule(ada.AdjustmentRule):
    def rate(self, importance, sparsity, task_number):
        return 0.5**importance


def eq9(importance, sparsity):
    r = ALPHA / (sparsity + EPSILON)
    return r / (importance + r)


RATES = {
    "HAT": lambda n, R, t: 1 - n.clamp(max=1),
    "AdaHAT": lambda n, R, t: eq9(n, R),
    "HATConstAlpha": lambda n, R, t: torch.where(n > 0, ALPHA, 1.0),
    "HATConst1": lambda n, R, t: torch.ones_like(n),
    "HATRandom": lambda n, R, t: torch.where(n > 0, torch.rand_like(n), 1.0),
    "AdaHATNoSum": lambda n, R, t: eq9(torch.where(n > 0, float(t), 0.0), R),
    "AdaHATNoReg": lambda n, R, t: eq9(n, 0.0),
    "GatedStrategy": lambda n, R, t: 0.5**n,
}


def literal_task(layers, head, embeddings, summed, data, rate, t, make_optimizer):
    """Algorithm 1 for one task, with the gates on the units' outputs as in the paper."""
    optimizer = make_optimizer([*(p for layer in [*layers, head] for p in layer.parameters()), *embeddings])
    for _ in range(EPOCHS):
        for b, (x, y) in enumerate(zip(*(part.chunk(BATCHES) for part in data), strict=True), start=1):
            s = 1 / S_MAX + (S_MAX - 1 / S_MAX) * (b - 1) / (BATCHES - 1)
            masks = [torch.sigmoid(s * e) for e in embeddings]
            for layer, mask in zip(layers, masks, strict=True):
                x = layer(x).relu() * mask
            free = [1 - n.clamp(max=1) for n in summed]
            n_free = sum(f.sum() for f in free)
            R = sum((m * f).sum() for m, f in zip(masks, free, strict=True)) / n_free
            optimizer.zero_grad()
            (cross_entropy(head(x), y) + C * R).backward()
            torch.manual_seed(b)
            with torch.no_grad():
                for depth, layer in enumerate(layers):
                    n = summed[depth][:, None].repeat(1, layer.in_features)
                    if depth > 0:
                        n = torch.minimum(n, summed[depth - 1][None, :])
                    layer.weight.grad *= rate(n, R, t)
                    layer.bias.grad *= rate(summed[depth], R, t)
                for e in embeddings:
                    e.grad *= S_MAX * (torch.cosh((s * e).clamp(-50, 50)) + 1) / (s * (torch.cosh(e) + 1))
                optimizer.step()
                for e in embeddings:
                    e.clamp_(-6, 6)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("name", RATES)
def test_training_follows_the_papers_equations(name, optimizer):
    def make_optimizer(parameters):
        if optimizer == "SGD":
            return torch.optim.SGD(parameters, LR, momentum=0.5)
        return torch.optim.Adam(parameters, LR / 5, eps=1e-3)

    net, starts = mlp(), []
    layers = copy.deepcopy([net[0], net[2]])

    def note_random_start(strategy):
        head = strategy.model.for_task(strategy.model.active_task)[4]
        head.weight.data = net[4].weight.detach().clone()  # With its closed columns.
        starts.append((head, strategy.model.method_state.embedding.detach().clone()))

    plugins = [
        on("before_training_exp", note_random_start),
        on("before_update", lambda strategy: torch.manual_seed(strategy.clock.train_epoch_iterations + 1)),
    ]
    extra = {"rule": HalvingRule()} if name == "GatedStrategy" else {}
    extra |= {"alpha": ALPHA} if "Ada" in name or "Alpha" in name else {}
    hyperparameters = {"s_max": S_MAX, "sparsity": C, "train_epochs": EPOCHS, **extra}
    strategy = build(
        getattr(ada, name), net, make_optimizer(net.parameters()), plugins=plugins, **hyperparameters
    )
    tasks = [blobs(seed, size=8 * BATCHES) for seed in range(3)]
    summed = [torch.zeros(32), torch.zeros(24)]

    for t, experience in enumerate(benchmark_of(tasks).train_stream):
        strategy.train(experience, shuffle=False)
        head, start = starts[t]
        embeddings = [part.clone().requires_grad_() for part in start.split([32, 24])]
        literal_task(layers, head, embeddings, summed, tasks[t], RATES[name], t + 1, make_optimizer)
        summed = [n + (e > 0) for n, e in zip(summed, embeddings, strict=True)]

        ours = [*net[0].parameters(), *net[2].parameters(), strategy.model.method_state.embedding]
        theirs = [*layers[0].parameters(), *layers[1].parameters(), torch.cat(embeddings)]
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        x = tasks[t][0]
        for layer, e in zip(layers, embeddings, strict=True):
            x = layer(x).relu() * (e > 0)
        torch.testing.assert_close(strategy.model(tasks[t][0], t), head(x), rtol=1e-4, atol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.floats(1e-12, 1), st.floats(0, 1), st.integers(1, 500))
def test_built_in_rules_spare_free_weights_and_keep_their_claim_to_be_monotone(alpha, sparsity, task):
    for kind in (ada.AdaptiveRule, ada.NoSumRule, ada.NoRegRule, ada.ConstantRule):
        rates = kind(alpha).rate(torch.arange(float(task)), sparsity, task)
        assert rates[0] == 1
        assert (rates.diff() <= 0).all()
        assert (rates > 0).all()


def test_the_defaults_are_the_papers():
    strategy = build(ada.AdaHAT)
    by_type = {type(plugin): plugin for plugin in strategy.plugins}
    assert strategy.scaling.rule == ada.AdaptiveRule(alpha=1e-6, epsilon=0.1)
    assert by_type[ada.TaskGatesPlugin].method.s_max == 400
    assert by_type[ada.MaskRegularizationPlugin].sparsity == 0.1


def test_a_rule_with_rates_above_one_is_refused():
    class Doubling(ada.AdjustmentRule):
        def rate(self, importance, sparsity, task_number):
            return 2**importance

    with pytest.raises(ValueError, match=r"Doubling\.rate must return .* from 0 to 1"):
        build(ada.GatedStrategy, rule=Doubling()).train(benchmark_of().train_stream[0])
