"""Each plugin that Avalanche ships works with the guarantee kept, or is refused by name."""

import random
import warnings
from functools import partial

import pytest
import torch
from avalanche.core import BasePlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import plugins as stock
from avalanche.training.storage_policy import HerdingSelectionStrategy, ParametricBuffer
from scenes import PROBE, benchmark_of, bits, blobs, build, logits, mlp, on
from stock_plugins import (
    LABELLED,
    REFUSED,
    RUNNING,
    TASKS,
    UNLABELLED,
    Network,
    name_of,
    outputs_in_eval,
    shipped,
    with_plugin,
    without_task_column,
)

from adahat_avalanche import HAT, AdaHAT, HATConst1, RationedHAT, SparseHAT

pytestmark = pytest.mark.filterwarnings("ignore:.*has nothing to guard", "ignore:To copy construct")
PENALTIES = [stock.EWCPlugin, stock.MASPlugin, stock.SynapticIntelligencePlugin, stock.RWalkPlugin]
DISTILLING = [stock.LwFPlugin, stock.LFLPlugin, stock.FeatureDistillationPlugin]
REPLAYING = [
    stock.ReplayPlugin,
    stock.RARPlugin,
    stock.MIRPlugin,
    stock.GSS_greedyPlugin,
    stock.GenerativeReplayPlugin,
    stock.TrainGeneratorAfterExpPlugin,
]
CLASS_MEANS = [plugin for plugin in RUNNING if "NCM" in plugin.__name__ or "FeCAM" in plugin.__name__]


def test_no_plugin_is_left_out():
    assert shipped(stock, BasePlugin | stock.EvaluationPlugin) == {*RUNNING, *REFUSED}


@pytest.mark.parametrize("benchmark", [LABELLED, UNLABELLED], ids=["labels", "no labels"])
@pytest.mark.parametrize("kind", [HAT, RationedHAT, SparseHAT], ids=name_of)
@pytest.mark.parametrize("plugin", RUNNING, ids=name_of)
def test_each_task_is_learned_and_then_keeps_its_bits(plugin, kind, benchmark):
    losses, kept = [], {}
    watch = on("after_backward", lambda strategy: losses.append(strategy.loss.item()))
    strategy = with_plugin(kind, plugin, [watch], train_epochs=4)
    for experience in benchmark.train_stream[:2]:
        strategy.train(experience)
        kept[strategy.model.tasks[-1]] = bits(logits(strategy, strategy.model.tasks[-1]))
        assert {task: bits(logits(strategy, task)) for task in strategy.model.tasks} == kept
    output, y = outputs_in_eval(strategy, benchmark.test_stream[1])
    assert len(kept) == 2
    assert (output.argmax(1) == y).float().mean() > 0.9
    assert max(losses) < 20  # An example that is sent through another task's head costs 1000.


@pytest.mark.parametrize("kind", [HAT, RationedHAT, AdaHAT], ids=name_of)
@pytest.mark.parametrize("plugin", REFUSED, ids=name_of)
def test_a_plugin_without_meaning_is_refused_before_the_first_step(plugin, kind):
    net = Network()
    with pytest.raises(ValueError, match=f"{plugin.__name__} .* own"):
        build(kind, net, plugins=[REFUSED[plugin](net)])
    strategy = build(kind, net)
    strategy.plugins.append(REFUSED[plugin](net))
    with pytest.raises(ValueError, match=plugin.__name__):
        strategy.train(LABELLED.train_stream)
    assert strategy.clock.train_iterations == 0


@pytest.mark.parametrize(
    ("plugin", "remedy"),
    [
        (partial(stock.LFLPlugin, 1), "get_features"),
        (stock.GenerativeReplayPlugin, "generator_strategy"),
        (stock.NCMOracle, "NCMClassifier"),
        (stock.FeCAMOracle, "FeCAMClassifier"),
    ],
)
def test_a_plugin_that_lacks_something_says_what(plugin, remedy):
    with pytest.raises(ValueError, match=remedy):
        build(plugins=[plugin()])


def test_a_subclass_whose_code_would_be_skipped_is_refused():
    class Logging(stock.FromScratchTrainingPlugin):
        def before_training_exp(self, strategy, **kwargs):
            print("starting")

    with pytest.raises(ValueError, match="Logging overrides `before_training_exp`"):
        build(plugins=[Logging()])


@pytest.mark.parametrize("plugin", [stock.GSS_greedyPlugin, stock.GDumbPlugin], ids=name_of)
def test_a_task_that_was_rolled_back_is_not_replayed(plugin):
    def spoil(strategy):
        strategy.loss = strategy.loss * (torch.nan if strategy.model.active_task == 2 else 1)

    strategy = with_plugin(HAT, plugin, [on("before_backward", spoil)])
    with pytest.raises(FloatingPointError):
        strategy.train(LABELLED.train_stream)
    strategy.train(LABELLED.train_stream[2])
    assert strategy.model.tasks == [7, 4]


@pytest.mark.parametrize("plugin", PENALTIES + DISTILLING, ids=name_of)
def test_a_batch_of_nan_leaves_nothing_in_a_plugin(plugin):
    def spoil(strategy):
        strategy.mbatch[0] = strategy.mb_x * torch.nan

    strategy = with_plugin(AdaHAT, plugin)
    strategy.train(LABELLED.train_stream[0])
    strategy.plugins.insert(0, on("before_training_iteration", spoil))
    with pytest.raises(FloatingPointError):
        strategy.train(LABELLED.train_stream[1])
    del strategy.plugins[0]
    strategy.train(LABELLED.train_stream[1:])
    assert len(strategy.model.tasks) == 3


def drift(plugin, x):
    """How far the second task moves the first one's predictions, where no rule protects them."""
    torch.manual_seed(0)
    strategy = with_plugin(HATConst1, plugin, train_epochs=1)  # Longer, and EWC would find no gradient left.
    strategy.train(LABELLED.train_stream[0])
    before, strategy.train_epochs = logits(strategy, 7, x), 4
    strategy.train(LABELLED.train_stream[1])
    return (logits(strategy, 7, x) - before).norm().item()


@pytest.mark.parametrize("plugin", PENALTIES + DISTILLING, ids=name_of)
def test_a_penalty_holds_a_task_that_could_move(plugin):
    x, _ = TASKS[plugin in DISTILLING]  # A teacher is asked about the new data.
    assert drift(plugin, x) < drift(None, x) / 2


@pytest.mark.parametrize("kind", [HAT, RationedHAT, AdaHAT], ids=name_of)
@pytest.mark.parametrize("plugin", PENALTIES + DISTILLING, ids=name_of)
def test_a_penalty_is_paid_only_for_moving_a_finished_task(plugin, kind):
    paid, reached = [], []

    def measure(strategy):
        penalty = strategy.loss - strategy.criterion()
        own = [*strategy.model.net.head.parameters(), *strategy.model.method_state.parameters()]
        paid.append(penalty.item())
        reached.extend(torch.autograd.grad(penalty, own, retain_graph=True, materialize_grads=True))

    strategy = with_plugin(kind, plugin, [on("before_backward", measure)])
    strategy.train(LABELLED.train_stream[:2])
    assert (max(paid) > 1e-4) == (kind is AdaHAT)
    assert not any(gradient.any() for gradient in reached)


@pytest.mark.parametrize("benchmark", [LABELLED, UNLABELLED], ids=["labels", "no labels"])
@pytest.mark.parametrize("plugin", REPLAYING, ids=name_of)
def test_old_examples_are_replayed_through_their_own_task(plugin, benchmark):
    strategy, calls = with_plugin(AdaHAT, plugin), []
    strategy.train(benchmark.train_stream[:2])
    strategy.model.register_forward_hook(lambda _, args, __: calls.append(args))
    strategy.train(benchmark.train_stream[2])
    rows = [pair for args in calls if len(args) == 2 for pair in zip(*args, strict=True)]
    assert {int(task) for x, task in rows if (x == TASKS[0][0]).all(1).any()} == {strategy.model.tasks[0]}


@pytest.mark.parametrize(("plugin", "ridge"), [(stock.GEMPlugin, 1e-3), (stock.AGEMPlugin, 0)])
def test_a_step_does_not_go_against_the_stored_examples(plugin, ridge):
    def agreement(strategy):
        """With the memory's gradient, and the share of a conflict that GEM's ridge leaves."""
        weights = [p for name, p in strategy.model.net.named_parameters() if name.startswith("body")]
        reference = (
            strategy.subject.G[0] if plugin is stock.GEMPlugin else strategy.subject.reference_gradients
        )
        along = torch.cat([p.grad.flatten() for p in weights]) @ reference / reference.norm()
        return along.item(), ridge / (reference.square().sum().item() + ridge)

    random.seed(0)  # A-GEM draws its memory from Python's generator.
    strategy, before, after = with_plugin(AdaHAT, plugin, train_epochs=4), [], []
    x, y = TASKS[0]
    stream = benchmark_of([(x, y), (x, y.roll(1))]).train_stream
    strategy.train(stream[0])
    strategy.plugins.insert(1, on("after_backward", lambda s: before.append(agreement(s))))
    strategy.plugins.append(on("after_backward", lambda s: after.append(agreement(s))))
    strategy.train(stream[1])
    assert min(along * (1 - left) for along, left in before) < -1e-3
    expected = [max(along, along * left) for along, left in before]
    assert [along for along, _ in after] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("plugin", [stock.FromScratchTrainingPlugin, stock.GDumbPlugin], ids=name_of)
def test_free_weights_start_from_scratch(plugin):
    starts = []
    watch = on("before_training_exp", lambda s: starts.append(s.model.net.body[2].weight.detach().clone()))
    strategy = with_plugin(HAT, plugin, [watch])
    strategy.train(LABELLED.train_stream[:2])
    free = ~strategy.model.masks(7)["head"]
    assert free.any()
    assert torch.equal(starts[0][free], starts[1][free])
    assert not torch.equal(starts[0][~free], starts[1][~free])


def test_gdumb_trains_on_its_buffer_alone():
    strategy = with_plugin(HAT, stock.GDumbPlugin, make=lambda _: [stock.GDumbPlugin(8)], train_epochs=1)
    strategy.train(LABELLED.train_stream)
    assert strategy.clock.train_iterations <= 4  # The tasks' own data makes nine batches.


@pytest.mark.parametrize("plugin", CLASS_MEANS, ids=name_of)
def test_evaluation_goes_by_class_means_that_later_tasks_leave_alone(plugin):
    strategy = with_plugin(HAT, plugin)
    strategy.train(LABELLED.train_stream[0])
    before, y = outputs_in_eval(strategy, LABELLED.test_stream[0])
    strategy.train(LABELLED.train_stream[1:])
    after, _ = outputs_in_eval(strategy, LABELLED.test_stream[0])
    features = strategy.model.for_task(7).feature_extractor(TASKS[0][0]).detach()
    assert bits(after[:, 2:5]) == bits(before[:, 2:5])
    torch.testing.assert_close(after[:, 2:5], strategy.subject.classifiers[7](features)[:, 2:5])
    assert torch.equal(after.argmax(1), y)


def test_early_stopping_stops():
    evaluator = stock.EvaluationPlugin(accuracy_metrics(stream=True))
    settings = {"evaluator": evaluator, "eval_every": 1, "train_epochs": 30}
    strategy = with_plugin(HAT, stock.EarlyStoppingPlugin, **settings)
    with pytest.warns(UserWarning, match="not computed yet"):
        strategy.train(LABELLED.train_stream[0])
    before = bits(logits(strategy, 7))
    strategy.train(LABELLED.train_stream[1])
    assert strategy.clock.train_iterations < 30
    assert bits(logits(strategy, 7)) == before


@pytest.mark.parametrize(
    "plugin",
    [
        *PENALTIES,
        stock.ReplayPlugin,
        stock.GSS_greedyPlugin,
        stock.GEMPlugin,
        stock.AGEMPlugin,
        stock.NCMOracle,
    ],
    ids=name_of,
)
def test_batches_need_no_column_of_task_labels(plugin):
    benchmark, strategy = without_task_column(), with_plugin(AdaHAT, plugin, train_epochs=4)
    strategy.train(list(benchmark.train_stream)[:2])
    output, y = outputs_in_eval(strategy, benchmark.test_stream[1])
    assert (output.argmax(1) == y).float().mean() > 0.9
    strategy.model.forget(0)
    strategy.train(benchmark.train_stream[2])


def test_herding_sees_gated_features():
    net = mlp()
    policy = ParametricBuffer(9, "class", HerdingSelectionStrategy(net, "2"))
    build(net=net, plugins=[stock.ReplayPlugin(9, storage_policy=policy)]).train(LABELLED.train_stream[:2])
    assert set(policy.buffer.targets) == {0, 1, 2, 3, 4}


def test_rwalk_takes_a_network_in_which_no_weight_can_move():
    strategy = with_plugin(HAT, stock.RWalkPlugin, pretrained=True)
    strategy.train(LABELLED.train_stream)
    assert strategy.model.tasks == [7, 2, 4]


def test_mas_takes_a_task_of_one_class():
    strategy = with_plugin(HAT, stock.MASPlugin)
    strategy.train(benchmark_of([blobs(0), blobs(1, (3,))]).train_stream)
    assert (logits(strategy, 1, PROBE).argmax(1) == 3).all()


@pytest.mark.parametrize(("kind", "count"), [(HAT, 1), (RationedHAT, 1), (AdaHAT, 0)], ids=name_of)
def test_a_plugin_with_nothing_to_guard_says_so_once(kind, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with_plugin(kind, stock.EWCPlugin).train(LABELLED.train_stream)
    assert sum("EWCPlugin runs, but has nothing to guard" in str(w.message) for w in caught) == count
