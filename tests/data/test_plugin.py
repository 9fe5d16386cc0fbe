import copy

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream
from avalanche.benchmarks.classic import PermutedMNIST
from avalanche.benchmarks.datasets.external_datasets.mnist import TensorMNIST
from avalanche.benchmarks.utils.data_loader import ReplayDataLoader, TaskBalancedDataLoader
from avalanche.core import SupervisedPlugin
from avalanche.models import SimpleMLP
from avalanche.training import EWC, JointTraining, LwF, Naive
from avalanche.training.plugins import EWCPlugin, ReplayPlugin

from adahat_avalanche._internal.data import FastLoader
from adahat_avalanche._internal.plugins.fast_data import FastDataPlugin


class Watch(SupervisedPlugin):
    """Records the loader of each epoch."""

    def __init__(self):
        super().__init__()
        self.loaders = []

    def after_training_epoch(self, strategy, **kwargs):
        self.loaders.append(strategy.dataloader)

    def after_eval_exp(self, strategy, **kwargs):
        self.loaders.append(strategy.dataloader)


@pytest.fixture(scope="module")
def benchmark(mnist_root):
    return PermutedMNIST(2, return_task_id=True, seed=0, dataset_root=mnist_root)


def train(benchmark, plugins, kind=Naive, options=None, **train_options):
    torch.manual_seed(0)
    model, watch = SimpleMLP(hidden_size=8), Watch()
    strategy = kind(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        criterion=torch.nn.CrossEntropyLoss(),
        train_mb_size=32,
        eval_mb_size=16,
        plugins=[*plugins, watch],
        evaluator=None,
        **(options or {}),
    )
    strategy.train(list(benchmark.train_stream), **train_options)
    strategy.eval(benchmark.test_stream)
    return model.state_dict(), watch.loaders


@pytest.mark.parametrize(
    "run",
    [
        {},
        {"drop_last": True},
        {"shuffle": False},
        {"options": {"train_epochs": 2, "eval_every": 2, "peval_mode": "iteration"}},
        {"kind": EWC, "options": {"ewc_lambda": 1}},
        {"kind": LwF, "options": {"alpha": 1, "temperature": 2}},
        {"kind": JointTraining},
    ],
    ids=["naive", "drop_last", "in order", "periodic evaluation", "ewc", "lwf", "joint"],
)
def test_a_seeded_run_learns_the_same_weights(benchmark, run):
    weights, loaders = train(benchmark, [FastDataPlugin()], **run)
    assert {type(loader) for loader in loaders} == {FastLoader}
    torch.testing.assert_close(weights, train(benchmark, [], **run)[0], rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_ewc_measures_importance_on_whole_batches(benchmark, order, monkeypatch):
    fetched, fetch = [], TensorMNIST.__getitem__
    monkeypatch.setattr(TensorMNIST, "__getitem__", lambda self, row: fetched.append(row) or fetch(self, row))
    ewc = EWCPlugin(ewc_lambda=1)
    train(benchmark, [FastDataPlugin(), ewc][::order])
    assert len(ewc.importances) == 2
    assert len(fetched) < len(benchmark.train_stream[0].dataset)


def test_experiences_without_task_labels_are_served_too(benchmark):
    _, loaders = train(benchmark_with_validation_stream(benchmark, 0.2), [FastDataPlugin()])
    assert {type(loader) for loader in loaders} == {FastLoader}


@pytest.mark.parametrize("order", [1, -1])
def test_replay_is_served_in_whole_batches_and_learns_the_same_weights(benchmark, order):
    weights, loaders = train(benchmark, [FastDataPlugin(), ReplayPlugin(20)][::order])
    assert [type(loader.stock) for loader in loaders[:2]] == [TaskBalancedDataLoader, ReplayDataLoader]
    torch.testing.assert_close(weights, train(benchmark, [ReplayPlugin(20)])[0], rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_a_plugins_loader_of_the_stock_type_is_kept(benchmark, order):
    class Install(SupervisedPlugin):
        def before_training_exp(self, strategy, **kwargs):
            strategy.dataloader = TaskBalancedDataLoader(strategy.adapted_dataset, batch_size=32)

    _, loaders = train(benchmark, [FastDataPlugin(), Install()][::order])
    assert [type(loader) for loader in loaders[:2]] == [TaskBalancedDataLoader] * 2


def test_a_strategys_own_loader_is_kept(benchmark):
    class OwnLoader(Naive):
        def make_train_dataloader(self, **kwargs):
            self.dataloader = TaskBalancedDataLoader(self.adapted_dataset, batch_size=5)

    _, loaders = train(benchmark, [FastDataPlugin()], OwnLoader)
    assert [type(loader) for loader in loaders] == [TaskBalancedDataLoader] * 2 + [FastLoader] * 2


def test_adding_the_plugin_twice_is_harmless(benchmark):
    _, loaders = train(benchmark, [FastDataPlugin(), FastDataPlugin()])
    assert type(loaders[0].stock) is TaskBalancedDataLoader


def test_a_loader_can_be_inspected_and_copied(benchmark):
    loader = train(benchmark, [FastDataPlugin()])[1][0]
    assert loader.batch_sizes == [32]
    assert len(list(copy.copy(loader))) == 3
