"""What holds for all three plugins."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets, nc_benchmark, tensors_benchmark
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from avalanche.training import AGEM, EWC, ICaRL, JointTraining, LwF, Naive, Replay
from scenes import benchmark_of, blobs, build, copied_state, normed_mlp, on, same_state
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from adahat_avalanche import (
    HAT,
    AdaHAT,
    HATRandom,
    LearningSpeedPlugin,
    LinearProbePlugin,
    StabilityGapPlugin,
)
from tests.diagnostics.diagnosed import all_three

TASKS = [blobs(seed, size=24) for seed in range(3)]


class MultiHead(MultiTaskModule):
    def __init__(self):
        super().__init__()
        self.features, self.classifier = normed_mlp()[:-1], MultiHeadClassifier(24)

    def forward(self, x, task_labels):
        return self.classifier(self.features(x), task_labels)

    def forward_single_task(self, x, task_label):
        return self(x, task_label)


def jitter(x):
    return x + torch.randn_like(x) * np.random.rand() * random.random()


def augmented(labels=(0, 1, 2)):
    """Random even in evaluation, from all three global generators."""
    return tensors_benchmark(TASKS, TASKS, task_labels=labels, train_transform=jitter, eval_transform=jitter)


def seeded(kind, network=normed_mlp, **settings):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return build(kind, network(), **settings)


@pytest.mark.parametrize(
    ("kind", "network", "labels"),
    [
        (Naive, normed_mlp, (0, 0, 0)),
        (partial(Naive, eval_every=1), MultiHead, (7, 2, 4)),
        (partial(EWC, ewc_lambda=10), MultiHead, (0, 1, 2)),
        (partial(LwF, alpha=1, temperature=2), normed_mlp, (0, 0, 0)),
        (partial(Replay, mem_size=12), MultiHead, (0, 1, 2)),
        (partial(AGEM, patterns_per_exp=8, sample_size=8), normed_mlp, (0, 0, 0)),
        (partial(AdaHAT, precision="bf16"), normed_mlp, (7, 2, 7)),
        (HATRandom, MultiHead, (0, 1, 2)),
    ],
    ids=["Naive", "eval_every", "EWC", "LwF", "Replay", "AGEM", "AdaHAT", "HATRandom"],
)
def test_training_ends_with_the_same_weights_and_generators(kind, network, labels):
    def outcome(diagnose):
        benchmark = augmented(labels)
        plugins = all_three(benchmark, sample_size=9, batch_size=4) if diagnose else []
        strategy = seeded(kind, network, plugins=list(plugins), criterion=nn.CrossEntropyLoss())
        for seen, experience in enumerate(benchmark.train_stream, start=1):
            strategy.train(experience)
            assert all(len(plugin.measure(strategy)) == seen for plugin in plugins)
        return copied_state(strategy.model), (random.random(), np.random.rand(), torch.rand(()).item())

    (plain, plain_draws), (diagnosed, draws) = outcome(False), outcome(True)
    assert same_state(plain, diagnosed)
    assert plain_draws == draws


def test_a_layer_that_is_held_in_evaluation_mode_stays_there():
    benchmark, modes = benchmark_of(TASKS), set()
    hold = on("before_training_exp", lambda strategy: strategy.model[1].eval())
    look = on("before_forward", lambda s: modes.add((s.model[1].training, s.model[3].training)))
    build(Naive, plugins=[hold, look, *all_three(benchmark)]).train(benchmark.train_stream)
    assert modes == {(False, True)}


def test_hat_shows_no_forgetting_of_any_kind():
    benchmark = benchmark_of([(x + 4 * torch.randn_like(x), y) for x, y in map(blobs, range(3))])
    plugins = all_three(benchmark)
    strategy = build(HAT, plugins=plugins)
    strategy.train(benchmark.train_stream)
    speeds, curves, probes = (plugin.measure(strategy) for plugin in plugins)
    assert all(speed.remembered == speed.learned != speed.examples for speed in speeds)
    assert [set(curve.accuracy) for curve in curves] == [{probe.head} for probe in probes]
    assert all((p.head, p.probe) == (p.head_when_learned, p.probe_when_learned) for p in probes)


def test_a_resumed_run_and_one_that_was_measured_on_the_way_agree(tmp_path):
    benchmark = augmented()
    unbroken, resumed = (all_three(benchmark, sample_size=15) for _ in range(2))
    first, second = seeded(AdaHAT, plugins=unbroken), seeded(AdaHAT, plugins=resumed)
    first.train(benchmark.train_stream[:2])
    first.save(tmp_path / "saved.pt")
    for plugin in unbroken:
        plugin.measure(first)
    first.train(benchmark.train_stream[2])
    second.load(tmp_path / "saved.pt")
    second.train(benchmark.train_stream[2])
    assert [plugin.measure(second) for plugin in resumed] == [plugin.measure(first) for plugin in unbroken]
    with pytest.raises(ValueError, match="saved one had sample_size=15"):
        build(AdaHAT, plugins=all_three(benchmark)).load(tmp_path / "saved.pt")


def test_icarl_is_followed_although_its_classifier_comes_only_after_each_task():
    dataset = TensorDataset(*blobs(0, classes=(0, 1, 2, 3)))
    dataset.targets = dataset.tensors[1].tolist()
    benchmark = nc_benchmark(dataset, dataset, 2, task_labels=False, shuffle=False)
    net, plugins = normed_mlp()[:-1].append(nn.Linear(24, 4)), all_three(benchmark)
    strategy = ICaRL(
        feature_extractor=net[:-1],
        classifier=net[-1],
        optimizer=torch.optim.Adam(net.parameters(), lr=0.01),
        memory_size=8,
        buffer_transform=None,
        fixed_memory=True,
        train_mb_size=8,
        train_epochs=2,
        plugins=list(plugins),
        evaluator=None,
    )
    strategy.train(benchmark.train_stream)
    speeds, curves, probes = (plugin.measure(strategy) for plugin in plugins)
    assert [speed.epochs for speed in speeds] == [2, 2]
    strategy.model.eval()
    expected = pytest.approx(
        [accuracy_of(strategy.model, experience) for experience in benchmark.test_stream]
    )
    assert [curve.accuracy[-1] for curve in curves] == [probe.head for probe in probes] == expected


def accuracy_of(model, experience):
    x, y, *_ = default_collate(list(experience.dataset))
    return (model(x).argmax(1) == y).float().mean().item()


def unlabelled():
    datasets = [TensorDataset(x, y) for x, y in TASKS]
    for dataset in datasets:
        dataset.targets = dataset.tensors[1].tolist()
    datasets = [as_classification_dataset(dataset) for dataset in datasets]
    return benchmark_from_datasets(train=datasets, test=datasets)


@pytest.mark.parametrize(
    ("kind", "cut_up", "epochs"),
    [(Naive, list, 2), (Naive, partial(split_online_stream, experience_size=8), 6), (JointTraining, list, 2)],
    ids=["whole", "online", "joint"],
)
def test_each_task_gets_one_record_even_without_task_labels(kind, cut_up, epochs):
    benchmark = unlabelled()
    plugins = all_three(benchmark)
    strategy = build(kind, plugins=list(plugins), criterion=nn.CrossEntropyLoss())
    strategy.train(list(cut_up(benchmark.train_stream)))
    speeds, curves, probes = (plugin.measure(strategy) for plugin in plugins)
    assert [(speed.task, speed.epochs) for speed in speeds] == [(0, epochs), (1, epochs), (2, epochs)]
    strategy.model.eval()
    expected = pytest.approx(
        [accuracy_of(strategy.model, experience) for experience in benchmark.test_stream]
    )
    assert [curve.accuracy[-1] for curve in curves] == [probe.head for probe in probes] == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b: LearningSpeedPlugin(b), "stream must be a stream or a list of experiences"),
        (lambda b: LearningSpeedPlugin(b.train_stream[0].dataset), "stream must be"),
        (lambda b: LinearProbePlugin(b.train_stream, []), "test_stream must be"),
        (lambda b: LearningSpeedPlugin(b.train_stream, sample_size=0.5), "sample_size must be a whole"),
        (lambda b: LearningSpeedPlugin(b.train_stream, batch_size=0), "batch_size must be"),
        (lambda b: LearningSpeedPlugin(b.train_stream, seed=-1), "seed must be a whole number of at least 0"),
        (lambda b: StabilityGapPlugin(b.test_stream, every=0), "every must be"),
        (lambda b: StabilityGapPlugin(b.test_stream, max_tasks=True), "max_tasks must be"),
        (lambda b: StabilityGapPlugin(b.test_stream[:1]), "Experience 1 is being trained, but stream has no"),
    ],
)
def test_bad_arguments_are_explained(make, message):
    benchmark = benchmark_of(TASKS)
    with pytest.raises(ValueError, match=message):
        build(Naive, plugins=[make(benchmark)]).train(benchmark.train_stream)


def test_measuring_needs_training():
    with pytest.raises(RuntimeError, match="has seen no training"):
        StabilityGapPlugin(benchmark_of(TASKS).test_stream).measure(build(Naive))
