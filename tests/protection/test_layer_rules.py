"""A rule that sees names, weights and gradients, and keeps its own importance from task to task."""

import sys

import pytest
import torch
from scenes import benchmark_of, bits, build, logits, mlp, on, train_and_check_others_stay

from adahat_avalanche import AdaHAT, GatedStrategy, LayerRule, adjustment_rate
from benchmarks.zoo import ZOO

STREAM = list(benchmark_of().train_stream)


class GradientSize(LayerRule):
    """A weight is as important as its gradients were large in earlier tasks."""

    def rate(self, layer):
        memory = layer.memory
        memory["recent"] = memory.get("recent", 0) + layer.gradient.abs()
        earlier = memory.get("earlier", torch.zeros_like(layer.weight))
        return adjustment_rate(earlier, layer.sparsity, alpha=0.01, epsilon=0.1)

    def end_task(self, name, memory):
        if "recent" in memory:
            recent = memory.pop("recent")
            memory["earlier"] = memory.get("earlier", 0) + recent / recent.max().clamp(min=1e-12)


def by_gradient_size(net=None, **settings):
    return build(GatedStrategy, net, rule=GradientSize(), **settings)


def fail(strategy):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    "name", ["grouped convolutions", "LSTM, two layers", "text transformer", "tied and called twice"]
)
def test_weights_that_had_large_gradients_move_least_on_any_network(name):
    net, inputs = ZOO[name].build(), ZOO[name].inputs
    stream = benchmark_of([(inputs(torch.randn(8, 1, 8, 8)), torch.arange(8) % 3)] * 2).train_stream
    strategy = by_gradient_size(net, optimizer=torch.optim.SGD(net.parameters(), 0.01), train_epochs=1)
    strategy.train(stream[0])
    assert strategy.scaling.capacity() == 1
    sizes = {key: parameter.grad.abs() for key, parameter in net.named_parameters()}
    strategy.train(stream[1])
    for key, rate in strategy.scaling.rates().items():
        assert rate.flatten()[sizes[key].argmax()] == rate.min()
        assert (rate[sizes[key] == 0] == 1).all()
    assert strategy.scaling.capacity() < 1


def test_a_step_is_the_gradient_times_the_rate_of_the_named_weight():
    class Halving(LayerRule):
        def rate(self, layer):
            seen[layer.name] = layer.weight.clone(), layer.gradient.clone()
            return torch.tensor(0.5 if layer.name == "2.weight" else 0.0)

    net, seen = mlp(), {}
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    build(GatedStrategy, net, optimizer, rule=Halving()).train(STREAM[0])
    assert set(seen) == {"0.weight", "0.bias", "2.weight", "2.bias"}
    torch.testing.assert_close(net[2].weight, seen["2.weight"][0] - 0.05 * seen["2.weight"][1])
    assert torch.equal(net[0].weight, seen["0.weight"][0])


def test_a_run_goes_on_from_a_checkpoint_with_the_rules_importance(tmp_path):
    strategy, resumed = by_gradient_size(), by_gradient_size()
    strategy.train(STREAM[:2])
    strategy.save(tmp_path / "saved.pt")
    strategy.train(STREAM[2])
    resumed.load(tmp_path / "saved.pt")
    resumed.train(STREAM[2])
    assert bits(logits(resumed, 0)) == bits(logits(strategy, 0))


def test_a_checkpoint_from_a_plugin_at_the_end_of_a_task_has_that_tasks_importance(tmp_path):
    strategy = by_gradient_size(plugins=[on("after_training_exp", lambda s: s.save(tmp_path / "saved.pt"))])
    strategy.train(STREAM[0])
    resumed = by_gradient_size()
    resumed.load(tmp_path / "saved.pt")
    resumed.train(STREAM[1])
    assert resumed.scaling.capacity() < 1


def test_a_task_that_was_rolled_back_leaves_no_importance():
    def poison(strategy):
        if strategy.clock.train_exp_epochs == 1:
            strategy.loss = strategy.loss * float("nan")

    def after_two_tasks(fails):
        torch.manual_seed(0)
        strategy = by_gradient_size()
        strategy.train(STREAM[0])
        if fails:
            strategy.plugins.append(on("before_backward", poison))
            with pytest.raises(FloatingPointError):
                strategy.train(STREAM[1])
            strategy.plugins.pop()
        torch.manual_seed(1)
        strategy.train(STREAM[1])
        return bits(logits(strategy, 0))

    assert after_two_tasks(fails=True) == after_two_tasks(fails=False)


@pytest.mark.parametrize("event", ["after_training_epoch", "after_training_exp"])
def test_a_task_that_a_failing_plugin_cut_short_keeps_its_importance(event):
    strategy = by_gradient_size()
    strategy.plugins.insert(1, on(event, fail))
    with pytest.raises(ZeroDivisionError):
        strategy.train(STREAM[0])
    del strategy.plugins[1]
    strategy.train(STREAM[1])
    assert strategy.model.tasks == [0, 1]
    assert strategy.scaling.capacity() < 1


def test_a_rule_that_says_it_freezes_gets_the_guarantee_whatever_its_rates():
    class Boastful(GradientSize):
        freezes = True

    train_and_check_others_stay(build(GatedStrategy, rule=Boastful()), STREAM)


@pytest.mark.parametrize("rate", [0.5, torch.tensor(2.0), torch.ones(5)])
def test_what_is_no_rate_is_refused_with_the_weights_name(rate):
    rule = type("Wrong", (LayerRule,), {"rate": lambda self, layer: rate})()
    with pytest.raises(ValueError, match=r"Wrong\.rate must return .* For 0\.weight"):
        build(GatedStrategy, rule=rule).train(STREAM[0])


def test_an_adahat_step_takes_its_rates_from_equation_9():
    def note(frame, event, value):
        if event == "return" and frame.f_code is adjustment_rate.__code__:
            returned.append(value.clone())

    strategy, returned = build(AdaHAT, alpha=0.01, train_epochs=1), []
    strategy.train(STREAM[0])
    sys.setprofile(note)
    try:
        strategy.train(STREAM[1])
    finally:
        sys.setprofile(None)
    applied = torch.cat([rate.flatten() for rate in strategy.scaling.rates().values()])
    assert len(returned) >= 6
    assert applied.unique().tolist() == returned[-1].unique().tolist() != [1]


def test_a_rule_that_edits_its_sparsity_does_not_change_the_next_layers():
    class Editing(LayerRule):
        def rate(self, layer):
            sparsity = layer.sparsity
            seen.append(float(sparsity))
            sparsity += 1
            return torch.ones_like(layer.weight)

    seen = []
    build(GatedStrategy, rule=Editing(), train_epochs=1).train(STREAM[:2])
    assert 0 < max(seen) <= 1
