"""RationedHAT: the ration, the guarantee, and what `plasticity` gives up."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import (
    PROBE,
    accuracy,
    benchmark_of,
    bits,
    blobs,
    build,
    copied_state,
    logits,
    mlp,
    on,
    same_state,
    train_and_check_others_stay,
)
from torch import nn

from adahat_avalanche import HAT, AdaHAT, ConstantRule, GatedModel, RationedHAT, permuted_digits
from adahat_avalanche._internal.experiments.networks import paper_mlp

rationed = partial(build, RationedHAT)


def widening():
    return nn.Sequential(nn.Linear(12, 40), nn.ReLU(), nn.Linear(40, 80), nn.ReLU(), nn.Linear(80, 3))


def open_counts(strategy):
    return [
        [int(mask.sum()) for mask in strategy.model.masks(task).values()] for task in strategy.model.tasks
    ]


def gentle(net, **arguments):
    """At this rate no gate moves far enough to shut, so a task's masks are its ration."""
    return rationed(net, torch.optim.Adam(net.parameters()), train_epochs=1, **arguments)


def test_the_first_task_freezes_its_share_of_the_weights_and_the_others_split_the_rest():
    strategy = gentle(widening(), expected_tasks=4)
    strategy.train(benchmark_of(labels=range(4)).train_stream)
    assert open_counts(strategy) == [[20, 40], [27, 53], [33, 67], [40, 80]]


def test_units_on_a_large_raw_input_are_rationed_strictly_and_narrower_layers_shared_whole():
    tasks = [(torch.randn(8, 784), torch.arange(8) % 2) for _ in range(2)]
    strategy = gentle(paper_mlp(784), expected_tasks=20)
    strategy.train(benchmark_of(tasks).train_stream)
    assert open_counts(strategy) == [[15, 100, 64], [28, 100, 64]]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 30), min_size=1, max_size=3), st.none() | st.integers(1, 6))
def test_each_task_opens_all_that_the_last_did_in_any_network(widths, expected):
    net = nn.Sequential()
    for inputs, outputs in zip([12, *widths], widths, strict=False):
        net.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    strategy = gentle(net.append(nn.Linear(widths[-1], 3)), expected_tasks=expected, train_mb_size=24)
    train_and_check_others_stay(strategy, benchmark_of(labels=range(4)).train_stream)
    units = torch.stack([torch.cat([*strategy.model.masks(task).values()]) for task in range(4)])
    assert min(open_counts(strategy)[0]) >= 1
    assert (units[1:] >= units[:-1]).all()
    assert units[-1].all() or expected is None or expected > 4


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
        partial(torch.optim.Adam, lr=0.01, weight_decay=0.01),
        partial(torch.optim.RMSprop, lr=0.003),
    ],
    ids=lambda optimizer: optimizer.func.__name__,
)
def test_tasks_past_the_hint_are_learned_and_none_changes(optimizer):
    net, stream = mlp(), benchmark_of(labels=range(5)).train_stream
    strategy = rationed(net, optimizer(net.parameters()), expected_tasks=2, train_epochs=6)
    train_and_check_others_stay(strategy, stream)
    assert min(accuracy(strategy, experience) for experience in stream) > 0.9


def test_it_beats_hat_and_adahat_with_three_times_the_expected_tasks():
    benchmark, scores = permuted_digits(9), {}
    for kind, arguments in [(RationedHAT, {"expected_tasks": 3}), (HAT, {}), (AdaHAT, {})]:
        torch.manual_seed(0)
        net = paper_mlp(64)
        strategy = build(kind, net, torch.optim.Adam(net.parameters()), train_mb_size=64, **arguments)
        strategy.train(benchmark.train_stream)
        scores[kind] = sum(accuracy(strategy, experience) for experience in benchmark.test_stream)
    assert max(scores, key=scores.get) is RationedHAT


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_plasticity_passes_on_the_same_share_of_any_optimizers_update(optimizer):
    def second_tasks_first_step(plasticity):
        torch.manual_seed(0)
        net = mlp()
        strategy = rationed(net, optimizer(net.parameters(), 0.1), expected_tasks=1, plasticity=plasticity)
        strategy.train_epochs, strategy.train_mb_size = 1, 48
        first, second, _ = benchmark_of().train_stream
        strategy.train(first)
        before = net[2].weight.detach().clone()
        strategy.train(second)
        return net[2].weight.detach() - before

    whole = second_tasks_first_step(1) * 2  # 1 / (1 + 1) of the update
    assert whole.abs().max() > 1e-3
    torch.testing.assert_close(second_tasks_first_step(0.25), whole * 0.2, atol=1e-6, rtol=1e-3)
    assert not second_tasks_first_step(0).any()


def test_plasticity_changes_nothing_until_the_network_is_full():
    strategy = gentle(widening(), expected_tasks=3, plasticity=0.5)
    *within, beyond = benchmark_of(labels=range(4)).train_stream
    train_and_check_others_stay(strategy, within)
    before = bits(logits(strategy, 0))
    strategy.train(beyond)
    assert bits(logits(strategy, 0)) != before


def test_a_layer_outside_the_optimizer_and_a_padding_row_are_not_drawn_afresh():
    net = nn.Sequential(nn.EmbeddingBag(9, 16, padding_idx=0), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))
    left_out = bits(net[1].weight)
    strategy = rationed(net, torch.optim.Adam([net[0].weight, *net[3].parameters()]))
    strategy.train(benchmark_of([(torch.randint(9, (16, 5)), torch.arange(16) % 2)]).train_stream)
    assert bits(net[1].weight) == left_out
    assert not net[0].weight[0].any()


def test_pretrained_and_frozen_weights_are_never_drawn_afresh():
    pretrained, frozen = mlp(), mlp()
    frozen[0].requires_grad_(False)
    before = [bits(layer.weight) for layer in (pretrained[0], pretrained[2], frozen[0])]
    rationed(pretrained, pretrained=True).train(benchmark_of().train_stream)
    rationed(frozen).train(benchmark_of().train_stream)
    assert [bits(layer.weight) for layer in (pretrained[0], pretrained[2], frozen[0])] == before


def test_a_task_that_returns_takes_no_second_ration_and_changes_no_other():
    strategy = gentle(widening(), expected_tasks=4)
    tasks = [blobs(0), blobs(1), blobs(0, classes=(0, 1, 2, 3))]
    train_and_check_others_stay(strategy, benchmark_of(tasks, labels=[5, 2, 5]).train_stream)
    assert open_counts(strategy) == [[20, 40], [27, 53]]


@pytest.mark.parametrize("kinds", [(HAT, RationedHAT), (RationedHAT, HAT)])
def test_one_model_can_pass_between_hat_and_rationed_hat(kinds):
    first, *later = benchmark_of().train_stream
    strategy = build(kinds[0])
    strategy.train(first)
    before = bits(logits(strategy, 0))
    following = build(kinds[1], strategy.model)
    train_and_check_others_stay(following, later)
    assert bits(logits(following, 0)) == before


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    first, second, _ = benchmark_of().train_stream
    unbroken, resumed = rationed(), rationed()
    unbroken.train(first)
    unbroken.save(tmp_path / "a.pt")
    unbroken.train(second)
    resumed.load(tmp_path / "a.pt")
    resumed.train(second)
    assert same_state(resumed.model.state_dict(), unbroken.model.state_dict())


def test_a_state_from_the_middle_of_a_task_loads_with_its_gains():
    states = []

    def note(strategy):
        states.append((copied_state(strategy.model), logits(strategy, 0).clone()))

    strategy = rationed(mlp(), plugins=[on("after_training_epoch", note)])
    strategy.train(benchmark_of().train_stream[0])
    model = GatedModel(mlp())
    model.load_state_dict(states[0][0])
    assert torch.equal(model(PROBE, 0), states[0][1])


def test_a_task_that_diverges_leaves_the_model_as_it_was():
    x, y = blobs(1)
    first, broken = benchmark_of([blobs(0), (x * torch.nan, y)]).train_stream
    strategy = rationed()
    strategy.train(first)
    before = copied_state(strategy.model)
    with pytest.raises(FloatingPointError):
        strategy.train(broken)
    assert same_state(strategy.model.state_dict(), before)


def test_a_task_of_the_papers_mlp_costs_under_one_percent_beyond_its_head():
    strategy = gentle(paper_mlp(784), train_mb_size=100)
    strategy.train(benchmark_of([(torch.randn(200, 1, 28, 28), torch.arange(200) % 10)]).train_stream)
    summary = strategy.model.summary()
    places = "tasks.0.state", "tasks.0.profile"
    stored = [tensor for key, tensor in strategy.model.state_dict().items() if key.startswith(places)]
    assert sum(tensor.nbytes for tensor in stored) == summary.task_bytes - summary.head_bytes
    assert summary.task_bytes - summary.head_bytes < 0.01 * summary.shared_bytes


@pytest.mark.parametrize(
    "arguments",
    [
        {"expected_tasks": 0},
        {"expected_tasks": 2.5},
        {"expected_tasks": True},
        {"plasticity": -0.1},
        {"plasticity": 2},
        {"rule": ConstantRule(1)},
    ],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        rationed(**arguments)
