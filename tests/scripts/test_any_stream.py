"""Which task each experience of a stream is, with task labels and without."""

import gc

import pytest
import torch
from avalanche.benchmarks import (
    benchmark_from_datasets,
    benchmark_with_validation_stream,
    class_incremental_benchmark,
    nc_benchmark,
    new_instances_benchmark,
    ni_benchmark,
    task_incremental_benchmark,
)
from avalanche.benchmarks.scenarios import split_online_stream
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, as_classification_dataset
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from scenes import benchmark_of, bits, blobs, build, logits, on
from torch import nn
from torch.utils.data import TensorDataset

from adahat_avalanche import HAT, RationedHAT, SparseHAT
from adahat_avalanche._internal.data.loader import FastLoader


def data():
    dataset = TensorDataset(*blobs(0, range(6), size=144))
    dataset.targets = dataset.tensors[1].tolist()
    return dataset


def split(task_labels=False):
    return nc_benchmark(data(), data(), 3, task_labels=task_labels, fixed_class_order=[4, 5, 0, 1, 2, 3])


def from_datasets(**attributes):
    """Data sets without `targets`."""
    extra = [DataAttribute(values, name, use_in_getitem=True) for name, values in attributes.items()]
    datasets = [
        AvalancheDataset([TensorDataset(*blobs(task, (2 * task, 2 * task + 1)))], data_attributes=extra)
        for task in range(3)
    ]
    return benchmark_from_datasets(train=datasets, test=datasets)


def by_class():
    datasets = {name: as_classification_dataset(data()) for name in ("train", "test")}
    return class_incremental_benchmark(datasets, num_experiences=3, seed=0)


def learner(kind=RationedHAT, **settings):
    net = nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 6))
    evaluator = EvaluationPlugin(accuracy_metrics(stream=True), loss_metrics(stream=True), loggers=[])
    return build(kind, net, **{"evaluator": evaluator, "train_epochs": 4, "eval_mb_size": 48} | settings)


def assert_learned(strategy, stream):
    strategy.eval(stream)
    accuracy, loss = (metric.result() for metric in strategy.evaluator.metrics)
    assert accuracy > 0.9
    assert loss < 0.5


UNLABELLED = {
    "nc_benchmark": split,
    "ni_benchmark": lambda: ni_benchmark(data(), data(), 3, seed=0),
    "class_incremental_benchmark": by_class,
    "new_instances_benchmark": lambda: new_instances_benchmark(*[as_classification_dataset(data())] * 2, 3),
    "benchmark_from_datasets": from_datasets,
    "all labels 0": lambda: from_datasets(targets_task_labels=[0] * 48),
    "with validation": lambda: benchmark_with_validation_stream(split(), 0.2, shuffle=True, seed=0),
}


@pytest.mark.parametrize("name", UNLABELLED)
@pytest.mark.parametrize(("kind", "replay"), [(HAT, False), (RationedHAT, True)])
def test_each_experience_without_labels_is_a_task(name, kind, replay):
    benchmark, kept = UNLABELLED[name](), []
    strategy = learner(kind, eval_every=2, plugins=[ReplayPlugin(24)] if replay else [])
    for experience in benchmark.train_stream:
        strategy.train(experience, eval_streams=[benchmark.streams.get("valid", benchmark.test_stream)])
        kept.append(bits(logits(strategy, 0)))
    assert strategy.model.tasks == [0, 1, 2]
    assert len(set(kept)) == 1
    assert_learned(strategy, benchmark.test_stream)


@pytest.mark.parametrize("make", [lambda: task_incremental_benchmark(by_class()), lambda: split(True)])
def test_labels_are_taken_as_they_are(make):
    strategy, benchmark = learner(), benchmark_with_validation_stream(make(), 0.2, shuffle=True)
    strategy.train(benchmark.train_stream)
    assert (strategy.model.tasks, strategy.model.infers_tasks) == ([0, 1, 2], None)
    assert_learned(strategy, benchmark.valid_stream)


@pytest.mark.parametrize(("infer_tasks", "labels", "tasks"), [(False, [0, 0], [0]), (True, [7, 7], [0, 1])])
def test_a_checkpoint_remembers_whether_tasks_are_inferred(infer_tasks, labels, tasks, tmp_path):
    first, second = benchmark_of(labels=labels).train_stream
    strategy, resumed = learner(infer_tasks=infer_tasks), learner()
    strategy.train(first)
    strategy.save(tmp_path / "saved")
    resumed.load(tmp_path / "saved")
    resumed.train(second)
    assert resumed.model.tasks == tasks


def test_a_slice_of_a_stream_without_labels_is_not_in_doubt():
    strategy, stream = learner(), split().train_stream
    for start in range(3):
        strategy.train(stream[start : start + 1])
    assert strategy.model.tasks == [0, 1, 2]


@pytest.mark.parametrize(("infer_tasks", "tasks"), [(True, [0, 1]), (False, [0])])
def test_new_data_with_label_0_is_refused_until_its_meaning_is_given(infer_tasks, tasks, tmp_path):
    first, later = (benchmark_of([blobs(seed)]).train_stream for seed in range(2))
    strategy, told = learner(), learner(infer_tasks=infer_tasks)
    strategy.train(first)
    strategy.train(benchmark_of([blobs(0)]).train_stream)  # The same data is not in doubt.
    before = bits(logits(strategy, 0))
    with pytest.raises(ValueError, match=r"infer_tasks=True.*infer_tasks=False"):
        strategy.train(later)
    assert bits(logits(strategy, 0)) == before
    strategy.save(tmp_path / "saved")
    told.load(tmp_path / "saved")
    told.train(later)
    assert told.model.tasks == tasks


def test_an_experience_that_returns_is_its_old_task():
    strategy, stream = learner(train_epochs=1), split().train_stream
    strategy.train([stream[0], stream[1], split().train_stream[0]])
    assert strategy.model.tasks == [0, 1]


def test_experiences_that_differ_only_deep_in_their_examples_are_two_tasks():
    def collate(examples):
        return [torch.tensor([x["values"] for x, _ in examples]), torch.tensor([y for _, y in examples])]

    class Collating(RationedHAT):
        def make_train_dataloader(self, **_):
            self.dataloader = torch.utils.data.DataLoader(self.adapted_dataset, 8, collate_fn=collate)

    tasks = [
        [({"values": x.tolist()}, int(y)) for x, y in zip(*blobs(seed), strict=True)] for seed in range(2)
    ]
    strategy = learner(Collating, train_epochs=1)
    strategy.train(benchmark_from_datasets(train=[AvalancheDataset([task]) for task in tasks]).train_stream)
    assert strategy.model.tasks == [0, 1]


def test_a_wrongly_inferred_task_leaves_the_loss_usable():
    strategy, benchmark = learner(), split()
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream[1])
    assert 2 < strategy.evaluator.metrics[1].result() < 10


@pytest.mark.parametrize("name", ["nc_benchmark", "all labels 0"])
def test_relabelled_data_is_served_in_whole_batches(name):
    seen = set()
    note = on("before_forward", lambda s: seen.add((type(s.dataloader), *s.mb_task_id.unique().tolist())))
    also = on(
        "before_forward", lambda s: seen.add((FastLoader, *s.adapted_dataset.targets_task_labels.uniques))
    )
    learner(plugins=[note, also], train_epochs=1).train(UNLABELLED[name]().train_stream[:2][1:])
    assert seen == {(FastLoader, 0)}
    learner(plugins=[note, also], train_epochs=1).train(UNLABELLED[name]().train_stream)
    assert seen == {(FastLoader, task) for task in range(3)}


@pytest.mark.parametrize(
    ("labels", "boundaries", "infer_tasks"),
    [(True, False, None), (True, False, True), (True, True, None), (False, True, None)],
)
@pytest.mark.parametrize("kind", [HAT, RationedHAT, SparseHAT])
def test_the_pieces_of_an_online_experience_are_one_task(kind, labels, boundaries, infer_tasks):
    strategy, benchmark, kept = learner(kind, infer_tasks=infer_tasks), split(labels), set()
    for piece in split_online_stream(benchmark.train_stream, 16, access_task_boundaries=boundaries, seed=0):
        strategy.train(piece)
        strategy.eval(benchmark.test_stream)
        kept |= {bits(logits(strategy, 0))} if strategy.model.tasks else set()
    assert strategy.model.tasks == [0, 1, 2]
    assert len(kept) == 1
    assert_learned(strategy, benchmark.test_stream)


@pytest.mark.parametrize("infer_tasks", [None, True])
def test_an_online_stream_with_neither_labels_nor_boundaries_is_refused(infer_tasks):
    strategy, told = learner(infer_tasks=infer_tasks), learner(infer_tasks=False, train_epochs=1)
    with pytest.raises(ValueError, match=r"access_task_boundaries=True.*infer_tasks=False"):
        strategy.train(split_online_stream(split().train_stream, 16))
    assert strategy.clock.train_iterations == 0
    told.train(split_online_stream(split().train_stream, 16))
    assert told.model.tasks == [0]


def after_one_task_and_a_piece(kind, frozen_for_the_piece=False):
    """The strategy, its first weight, a copy of that from before the piece, and the other pieces."""
    strategy, (first, second, _) = build(kind, train_epochs=1), benchmark_of().train_stream
    strategy.train(first)
    weight = strategy.model.net[0].weight.requires_grad_(not frozen_for_the_piece)
    before = weight.detach().numpy().copy()
    piece, *others = split_online_stream([second], 16, access_task_boundaries=True, seed=0)
    strategy.train(piece)
    return strategy, weight.requires_grad_(), before, others


def test_a_layer_that_is_unfrozen_between_pieces_is_protected_at_every_step():
    strategy, weight, before, pieces = after_one_task_and_a_piece(RationedHAT, frozen_for_the_piece=True)
    moved = []

    def compare(strategy):
        moved.append(((weight != torch.tensor(before)) & strategy.model.store.frozen()["0.weight"]).any())

    strategy.plugins.append(on("after_update", compare))
    strategy.train(pieces)
    assert moved
    assert not any(moved)


def test_no_copy_of_the_weights_outlives_forgetting_amid_a_stream():
    strategy, weight, before, _ = after_one_task_and_a_piece(SparseHAT)
    strategy.model.forget(1)
    strategy.model.forget(0)
    gc.collect()
    alike = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == weight.shape]
    assert not any(torch.equal(each.float(), torch.tensor(before)) for each in alike if each.is_cpu)
