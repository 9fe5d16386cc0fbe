"""Prediction without a task label."""

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream, tensors_benchmark
from avalanche.benchmarks.scenarios.dataset_scenario import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, _make_taskaware_classification_dataset
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin
from scenes import PROBE, benchmark_of, blobs, build, copied_state, normed_mlp, on, same_state
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from adahat_avalanche import HAT, AdaHAT, GatedModel, RationedHAT, SparseHAT
from adahat_avalanche._internal.task_inference import densities

NEW_CLASSES = [blobs(seed, classes, size=96) for seed, classes in enumerate([(4, 1), (0, 5, 6), (2, 3)])]
SAME_CLASSES = [blobs(seed, size=96) for seed in range(3)]
X = torch.cat([x for x, _ in NEW_CLASSES])
TRUE_TASKS = torch.arange(3).repeat_interleave(96)


def unlabelled(tasks):
    return tensors_benchmark(tasks, tasks, task_labels=[0] * len(tasks))


def inferring(kind=RationedHAT, **arguments):
    metrics = accuracy_metrics(stream=True, experience=True), loss_metrics(stream=True)
    return build(kind, infer_tasks=True, evaluator=EvaluationPlugin(*metrics), train_epochs=4, **arguments)


def stream_accuracy(strategy, stream):
    (value,) = (v for name, v in strategy.eval(stream).items() if name.startswith("Top1_Acc_Stream/eval"))
    return value


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    strategy = inferring()
    strategy.train(unlabelled(NEW_CLASSES).train_stream)
    return strategy.model.eval()


@pytest.mark.parametrize("kind", [HAT, AdaHAT, RationedHAT, SparseHAT])
@pytest.mark.parametrize("tasks", [NEW_CLASSES, SAME_CLASSES], ids=["class", "domain"])
def test_a_benchmark_without_labels_is_learned_in_its_own_class_ids(kind, tasks):
    strategy, benchmark = inferring(kind), unlabelled(tasks)
    assert stream_accuracy(strategy, benchmark.test_stream) < 0.5
    for experience in benchmark.train_stream:
        strategy.train(experience)
        final = stream_accuracy(strategy, benchmark.test_stream)
    assert strategy.model.tasks == [0, 1, 2]
    assert final > 0.97


def test_data_sets_that_have_no_task_labels_at_all_work():
    datasets = [AvalancheDataset([TensorDataset(x, y)]) for x, y in NEW_CLASSES]
    benchmark, strategy = benchmark_from_datasets(train=datasets, test=datasets), inferring()
    strategy.train(benchmark.train_stream)
    assert stream_accuracy(strategy, benchmark.test_stream) > 0.97


def test_evaluation_ignores_the_labels_and_the_experience_that_an_example_comes_with():
    strategy = inferring()
    strategy.train(unlabelled(NEW_CLASSES).train_stream)
    mislabelled = benchmark_of([(X, torch.cat([y for _, y in NEW_CLASSES]))], labels=[1])
    assert stream_accuracy(strategy, mislabelled.test_stream) > 0.97


def test_tasks_that_trained_with_labels_are_inferred_by_those_labels():
    strategy = build(train_epochs=4)
    strategy.train(benchmark_of(NEW_CLASSES, labels=[7, 2, 9]).train_stream)
    right = strategy.model.infer_task(X) == torch.tensor([7, 2, 9])[TRUE_TASKS]
    assert right.float().mean() > 0.9


def test_an_example_gets_the_same_task_alone_as_in_any_batch(model):
    x = torch.cat([X[::8], 3 * torch.randn(40, 12)])
    assert model.infer_task(x).tolist() == [int(model.infer_task(example[None])) for example in x]


def test_skipping_tasks_that_are_out_of_reach_changes_no_answer(model, monkeypatch):
    x = torch.cat([X, X.lerp(X.flip(0), 0.5), torch.randn(200, 12)])
    quick = model.infer_task(x)
    monkeypatch.setattr(densities, "DOUBT_SPAN", torch.inf)
    assert torch.equal(model.infer_task(x), quick)


def test_inferring_changes_nothing_in_either_mode(model):
    before, random = copied_state(model), torch.get_rng_state()
    assert torch.equal(model.train().infer_task(X), TRUE_TASKS)
    assert all(module.training for module in model.modules())
    assert torch.equal(model.eval()(X), model(X, TRUE_TASKS))
    assert same_state(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random)


def test_the_statistics_are_saved_and_do_not_grow_with_the_data(model):
    loaded = GatedModel(normed_mlp())
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded.infer_task(PROBE), model.infer_task(PROBE))
    larger = inferring(train_mb_size=500)
    larger.train(unlabelled([blobs(1, (0, 5, 6), size=3000)]).train_stream)
    assert larger.model.summary().profile_bytes == model.summary().profile_bytes


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_early_stopping_sees_the_task_in_training(precision):
    split = benchmark_with_validation_stream(unlabelled(NEW_CLASSES), 0.25, shuffle=True, seed=0)
    stopping = EarlyStoppingPlugin(2, "valid_stream")
    strategy = inferring(eval_every=1, plugins=[stopping], precision=precision)
    for train, valid in zip(split.train_stream, split.valid_stream, strict=True):
        strategy.train(train, eval_streams=[valid])
        assert stopping.best_val > 0.9
    assert (strategy.model.infer_task(X) == TRUE_TASKS).float().mean() > 0.97


def test_a_pretrained_network_tells_tasks_apart_by_its_features():
    """The tasks differ in one of 2,000 inputs, which is the one that the network reads."""
    net = nn.Sequential(nn.Linear(2000, 4), nn.Linear(4, 2))
    net[0].weight.data[:, 1:] = 0
    net[0].weight.data[:, 0] = 1
    tasks = [(torch.randn(64, 2000), torch.arange(64) % 2) for _ in range(2)]
    tasks[1][0][:, 0] += 8
    strategy = inferring(HAT, net=net, pretrained=True)
    strategy.train(unlabelled(tasks).train_stream)
    unseen = 5 * torch.randn(2, 2000)
    unseen[:, 0] = torch.tensor([0, 8])
    assert strategy.model.infer_task(unseen).tolist() == [0, 1]


def test_a_task_of_few_examples_is_recognised_beside_one_of_many():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    many, few = ((x[chosen].float() / 16, y[chosen]) for chosen in (y < 8, y >= 8))
    strategy = inferring(net=nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)), train_mb_size=64)
    strategy.train(unlabelled([many, (few[0][::25], few[1][::25])]).train_stream)
    right = [(strategy.model.infer_task(x) == task).float().mean() for task, (x, _) in enumerate([many, few])]
    assert min(right) > 0.7


def test_inputs_that_hardly_ever_vary_are_no_trouble():
    x = torch.zeros(64, 512)
    x[:, ::10] = (torch.randn(64, 52) - 1).relu()
    strategy = inferring(net=nn.Sequential(nn.Linear(512, 8), nn.ReLU(), nn.Linear(8, 2)))
    strategy.train(
        unlabelled([(inputs, torch.arange(64) % 2) for inputs in (x, torch.ones_like(x))]).train_stream
    )
    assert strategy.model.infer_task(torch.stack([x[0], torch.ones(512)])).tolist() == [0, 1]


def test_integer_images_are_told_apart_as_floats_are():
    class Floats(nn.Module):
        def forward(self, x):
            return x.float() / 16

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    tasks = [(x[y // 2 == pair].byte(), y[y // 2 == pair]) for pair in range(5)]
    net = nn.Sequential(Floats(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2))
    strategy = inferring(net=net, train_mb_size=128)
    strategy.train(unlabelled(tasks).train_stream)
    assert (strategy.model.infer_task(x.byte()) == y // 2).float().mean() > 0.9


def test_statistics_keep_the_size_of_the_first_tasks():
    labelled = build()
    labelled.train(benchmark_of(NEW_CLASSES).train_stream[0])
    size = labelled.model.summary().profile_bytes
    inferring(net=labelled.model).train(unlabelled(NEW_CLASSES).train_stream[2])
    assert labelled.model.summary().profile_bytes == size


@pytest.mark.parametrize(("following", "tasks"), [(0, [0]), (1, [0, 1])])
def test_an_interrupted_task_goes_on_with_its_own_experience_only(following, tasks):
    def interrupt(strategy):
        strategy.plugins.remove(plugin)
        raise KeyboardInterrupt

    plugin, stream = on("after_training_epoch", interrupt), unlabelled(NEW_CLASSES).train_stream
    strategy = inferring(plugins=[plugin])
    with pytest.raises(KeyboardInterrupt):
        strategy.train(stream[0])
    strategy.train(stream[following])
    assert strategy.model.tasks == tasks


def test_a_training_set_that_cannot_be_evaluated_stops_only_a_strategy_that_infers():
    def unusable(x):
        raise TypeError("no evaluation here")

    groups = {"train": (None, None), "eval": (unusable, None)}
    dataset = _make_taskaware_classification_dataset(
        TensorDataset(*blobs(0)), transform_groups=groups, task_labels=0
    )
    (experience,) = benchmark_from_datasets(train=[dataset]).train_stream
    labelled = build()
    with pytest.warns(UserWarning, match="infer_task will not know task 0"):
        labelled.train(experience)
    assert labelled.model.tasks == [0]
    with pytest.raises(ValueError, match="evaluation transform"):
        inferring().train(experience)


def test_token_ids_are_told_apart_by_the_words_that_they_hold():
    y = torch.arange(96) % 2
    tasks = [(torch.randint(5, (96, 6)) + 5 * y[:, None] + 10 * task, y) for task in range(2)]
    strategy = inferring(net=nn.Sequential(nn.EmbeddingBag(20, 64), nn.ReLU(), nn.Linear(64, 2)))
    strategy.train(unlabelled(tasks).train_stream)
    right = [(strategy.model.infer_task(x) == task).float().mean() for task, (x, _) in enumerate(tasks)]
    assert min(right) > 0.9


def test_a_model_without_tasks_says_so():
    with pytest.raises(ValueError, match="no task yet"):
        GatedModel(normed_mlp(), PROBE).infer_task(PROBE)
