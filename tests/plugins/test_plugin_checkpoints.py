"""What checkpoints keep of Avalanche's plugins, and what `forget` takes from them."""

import warnings
from functools import partial

import pytest
import torch
from avalanche.benchmarks import tensors_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.training import plugins as stock
from avalanche.training.storage_policy import ClassBalancedBuffer, ParametricBuffer, ReservoirSamplingBuffer
from scenes import bits, build, logits, on, same_state
from stock_plugins import LABELLED, RUNNING, TASKS, UNLABELLED, name_of, outputs_in_eval, with_plugin

from adahat_avalanche import HAT, AdaHAT
from adahat_avalanche._internal.randomness import reseed
from adahat_avalanche._internal.structure.calls import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:.*has nothing to guard", "ignore:To copy construct")
GENERATIVE = stock.GenerativeReplayPlugin, stock.TrainGeneratorAfterExpPlugin
KEPT = [plugin for plugin in RUNNING if plugin not in GENERATIVE]
BUFFERS = [
    stock.ReplayPlugin,
    stock.RARPlugin,
    stock.MIRPlugin,
    stock.GSS_greedyPlugin,
    stock.GEMPlugin,
    stock.AGEMPlugin,
    stock.GDumbPlugin,
    stock.MemoryNCMUpdate,
    stock.MemoryFeCAMUpdate,
    stock.NCMOracle,
    stock.FeCAMOracle,
]
POLICIES = {
    "reservoir": ReservoirSamplingBuffer,
    "by class": ClassBalancedBuffer,
    "by task": partial(ParametricBuffer, groupby="task"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def replay_with(policy):
    return lambda _: [stock.ReplayPlugin(17, storage_policy=POLICIES[policy](17))]


def tasks_with_examples_in(path):
    """The places in the stream of the tasks that have an input in the file."""
    content = path.read_bytes()
    return [place for place, (x, _) in enumerate(TASKS) if any(bits(row) in content for row in x)]


def save_quietly(strategy, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        strategy.save(path, **options)


def check_resuming(fresh, benchmark, path, stop=2, **options):
    def trained_on(stream):
        reseed(0)
        strategy = fresh()
        strategy.train(stream)
        return strategy

    unbroken = trained_on(benchmark.train_stream)
    save_quietly(trained_on(benchmark.train_stream[:stop]), path, **options)
    resumed = fresh()
    resumed.load(path)
    resumed.train(benchmark.train_stream[stop:])
    assert same_state(resumed.model.state_dict(), unbroken.model.state_dict())
    first, second = (outputs_in_eval(each, benchmark.test_stream[0])[0] for each in (resumed, unbroken))
    assert bits(first) == bits(second)


@pytest.mark.parametrize("plugin", KEPT, ids=name_of)
def test_a_resumed_run_equals_an_unbroken_one(plugin, path):
    options = {"examples": True} if plugin in BUFFERS else {}
    check_resuming(partial(with_plugin, AdaHAT, plugin), LABELLED, path, **options)
    assert bool(tasks_with_examples_in(path)) == (plugin in BUFFERS)


@pytest.mark.parametrize("plugin", [stock.EWCPlugin, stock.LwFPlugin, stock.ReplayPlugin], ids=name_of)
def test_a_resumed_run_equals_an_unbroken_one_without_labels(plugin, path):
    check_resuming(partial(with_plugin, AdaHAT, plugin), UNLABELLED, path, examples=True)


def test_online_ewc_resumes(path):
    make = lambda _: [stock.EWCPlugin(1e4, "online", 0.9)]  # noqa: E731
    check_resuming(partial(with_plugin, AdaHAT, stock.EWCPlugin, make=make), LABELLED, path, stop=1)


@pytest.mark.parametrize("policy", POLICIES)
def test_each_storage_policy_resumes(policy, path):
    fresh = partial(with_plugin, AdaHAT, stock.ReplayPlugin, make=replay_with(policy))
    check_resuming(fresh, LABELLED, path, stop=1, examples=True)


@pytest.mark.parametrize("plugin", BUFFERS, ids=name_of)
def test_without_its_examples_a_buffer_stops_and_says_what_it_needs(plugin, path):
    strategy, resumed = with_plugin(HAT, plugin), with_plugin(HAT, plugin)
    strategy.train(LABELLED.train_stream[0])
    with pytest.warns(UserWarning, match=f"{plugin.__name__}.*examples=True"):
        strategy.save(path)
    assert tasks_with_examples_in(path) == []
    resumed.load(path)
    assert bits(logits(resumed, 7)) == bits(logits(strategy, 7))
    resumed.save(path, examples=True)  # They are still missing.
    resumed.load(path)
    with pytest.raises(ValueError, match=f"{plugin.__name__} needs.*examples=True.*examples=False"):
        resumed.train(LABELLED.train_stream[1])
    resumed.load(path, examples=False)
    resumed.train(LABELLED.train_stream[1])
    save_quietly(resumed, path, examples=False)
    assert resumed.model.tasks == [7, 2]


def test_examples_that_are_augmented_at_random_are_saved_with_a_warning(path):
    noisy = tensors_benchmark(
        TASKS, TASKS, task_labels=range(3), train_transform=lambda x: x + torch.rand(12)
    )
    strategy = with_plugin(HAT, stock.ReplayPlugin)
    strategy.train(noisy.train_stream[0])
    with pytest.warns(UserWarning, match="one draw of each"):
        strategy.save(path, examples=True)


@pytest.mark.parametrize(
    "plugin", [stock.EWCPlugin, stock.MASPlugin, stock.RWalkPlugin, stock.GEMPlugin], ids=name_of
)
def test_a_checkpoint_without_the_plugin_loads_with_a_warning(plugin, path):
    strategy, resumed = with_plugin(AdaHAT, None), with_plugin(AdaHAT, plugin)
    strategy.train(LABELLED.train_stream[0])
    strategy.save(path)
    torch.save({key: value for key, value in torch.load(path).items() if key != "plugins"}, path)
    with pytest.warns(UserWarning, match=f"nothing of {plugin.__name__}"):
        resumed.load(path)
    resumed.train(LABELLED.train_stream[1:])
    assert resumed.model.tasks == [7, 2, 4]


class Scaling(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.factor, self.weights = 2, torch.ones(3)

    def before_backward(self, strategy, **kwargs):
        strategy.loss = strategy.loss * self.factor


class Counting(Scaling):
    def after_training_exp(self, strategy, **kwargs):
        self.factor += 1


class Averaging(Scaling):
    def after_training_exp(self, strategy, **kwargs):
        self.weights.mul_(0.5)


class CountingEWC(stock.EWCPlugin):
    def after_training_epoch(self, strategy, **kwargs):
        self.epochs = getattr(self, "epochs", 0) + 1


class PlainEWC(stock.EWCPlugin):
    pass


def test_save_names_the_plugins_whose_state_it_cannot_keep_and_no_others(path):
    own = [Scaling(), Counting(), Averaging(), CountingEWC(1), PlainEWC(1)]
    strategy = with_plugin(HAT, stock.GenerativeReplayPlugin, own)
    strategy.train(LABELLED.train_stream[0])
    with pytest.warns(
        UserWarning, match="state of GenerativeReplayPlugin, Counting, Averaging, CountingEWC, so"
    ):
        strategy.save(path)


@pytest.mark.parametrize("plugin", RUNNING, ids=name_of)
@pytest.mark.filterwarnings("ignore:.*cannot unlearn", "ignore:The checkpoint lacks the state")
def test_after_forget_a_plugin_goes_on_without_the_task(plugin, path):
    losses = []
    watch = on("after_backward", lambda strategy: losses.append(strategy.loss.item()))
    strategy = with_plugin(HAT, plugin, [watch])
    strategy.train(LABELLED.train_stream[:2])
    before = bits(logits(strategy, 2))
    strategy.model.forget(7)
    strategy.save(path, examples=True)
    assert tasks_with_examples_in(path) == ([1] if plugin in BUFFERS else [])
    strategy.train(LABELLED.train_stream[2])
    assert bits(logits(strategy, 2)) == before
    for task in (2, 4):
        strategy.model.forget(task)
    strategy.train(LABELLED.train_stream[0])
    assert strategy.model.tasks == [7]
    assert max(losses) < 20


@pytest.mark.parametrize("policy", POLICIES)
def test_a_forgotten_task_leaves_each_storage_policy_at_once(policy):
    strategy = with_plugin(HAT, stock.ReplayPlugin, make=replay_with(policy))
    strategy.train(LABELLED.train_stream[:2])
    strategy.model.forget(7)
    assert {task for *_, task in strategy.subject.storage_policy.buffer} == {2}
    strategy.train(LABELLED.train_stream[2])
    assert {task for *_, task in strategy.subject.storage_policy.buffer} == {2, 4}


@pytest.mark.parametrize(
    "plugin",
    [stock.EWCPlugin, stock.MASPlugin, stock.SynapticIntelligencePlugin, stock.RWalkPlugin],
    ids=name_of,
)
def test_a_penalty_keeps_nothing_of_a_forgotten_task(plugin, path):
    def holds_anything():
        strategy.save(path)
        return any(tensor.any() for tensor in tensors_in(torch.load(path)["plugins"]))

    strategy = with_plugin(AdaHAT, plugin)
    strategy.train(LABELLED.train_stream[0])
    assert holds_anything()
    strategy.model.forget(7)
    assert not holds_anything()


def test_a_generator_says_that_it_cannot_forget():
    strategy = with_plugin(HAT, stock.GenerativeReplayPlugin)
    strategy.train(LABELLED.train_stream[0])
    with pytest.warns(UserWarning, match="generator cannot unlearn task 7"):
        strategy.model.forget(7)


def test_a_plugin_that_moves_to_a_new_strategy_still_hears_of_forgetting():
    plugin = stock.GSS_greedyPlugin(64, 1, [12])
    strategy = build(plugins=[plugin])
    strategy.train(LABELLED.train_stream[0])
    strategy = build(net=strategy.model, plugins=[plugin], train_epochs=1)
    strategy.train(LABELLED.train_stream[1])
    strategy.model.forget(7)
    assert set(plugin.ext_mem_list_y[: plugin.ext_mem_list_current_index].tolist()) == {0, 1}
