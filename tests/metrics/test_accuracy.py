import io

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets, with_task_labels
from avalanche.benchmarks.scenarios.deprecated.generators import dataset_benchmark
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils.classification_dataset import _make_taskaware_tensor_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.models import MTSimpleMLP
from avalanche.training import JointTraining, Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from adahat_avalanche import HAT, permuted_digits
from adahat_avalanche._internal.metrics import (
    AverageAccuracy,
    BackwardTransfer,
    ForgettingRatio,
    ForwardTransfer,
)

# Row n: the accuracy on every task, trained or not, after training n.
ACCURACY = [[0.9, 0.1, 0.2], [0.7, 0.8, 0.3], [0.5, 0.6, 1.0]]
FINAL = {"AverageAccuracy": 0.7, "BackwardTransfer": -0.3, "ForgettingRatio": -0.25, "ForwardTransfer": 0.1}


class Scripted(nn.Module):
    """Is right on a set share of each task. An input is its task and its rank in that task, from 0 to 1."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))
        self.accuracy = [0.0] * 3

    def forward(self, x):
        right = x[:, 1] < torch.tensor(self.accuracy)[x[:, 0].long()]
        return torch.stack([~right, right], 1) + self.unused


class Script(SupervisedPlugin):
    """Moves the model to the next row with each epoch."""

    def __init__(self, rows):
        super().__init__()
        self.rows = iter(rows)

    def before_training_epoch(self, strategy, **kwargs):
        strategy.model.accuracy = next(self.rows)


def datasets(labels, sizes=(10, 20, 30)):
    made = []
    for task, (label, size) in enumerate(zip(labels, sizes, strict=True)):
        x = torch.stack([torch.full([size], task), (torch.arange(size) + 0.5) / size], 1)
        y = torch.ones(size, dtype=torch.long)
        made.append(_make_taskaware_tensor_classification_dataset(x, y, task_labels=label))
    return made


def benchmark_of(labels=(0, 1, 2)):
    streams = {"train": datasets(labels), "test": datasets(labels), "valid": datasets(labels, [1, 1, 1])}
    return with_task_labels(benchmark_from_datasets(**streams))


def all_metrics():
    return EvaluationPlugin(
        AverageAccuracy(),
        BackwardTransfer(),
        ForgettingRatio(joint=[0.9, 1.0, 0.9], random=[0.1, 0.2, 0.5]),
        ForwardTransfer(independent=[0.0, 0.9, 0.7]),
    )


def strategy_of(rows=ACCURACY, kind=Naive, evaluator=all_metrics, **options):
    model = Scripted()
    return kind(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=10,
        eval_mb_size=7,
        plugins=[Script(rows)],
        evaluator=evaluator,
        **options,
    )


def scores(logged, stream="test"):
    suffix = f"/eval_phase/{stream}_stream"
    return {name.removesuffix(suffix): round(value, 9) for name, value in logged.items() if suffix in name}


def run(strategy, benchmark, tasks=range(3)):
    logged = []
    for task in tasks:
        strategy.train(benchmark.train_stream[task])
        logged.append(scores(strategy.eval(benchmark.test_stream)))
    return logged


@pytest.mark.parametrize("labels", [(0, 1, 2), (7, 2, 7), (0, 0, 0)])
def test_scores_cover_the_trained_tasks_and_weigh_them_alike(labels):
    strategy = strategy_of()
    assert strategy.eval(benchmark_of(labels).test_stream) == {}
    assert run(strategy, benchmark_of(labels)) == [
        {"AverageAccuracy": 0.9},
        {"AverageAccuracy": 0.75, "BackwardTransfer": -0.2, "ForwardTransfer": -0.1},
        FINAL,
    ]
    assert {type(value) for value in strategy.evaluator.get_last_metrics().values()} == {float}
    assert strategy.evaluator.metrics[0].result() == pytest.approx(0.7)


def test_one_experience_per_call_gives_a_score_once_all_are_in():
    strategy, benchmark = strategy_of(), benchmark_of()
    run(strategy, benchmark, [0, 1])
    strategy.train(benchmark.train_stream[2])
    logged = [scores(strategy.eval(benchmark.test_stream[task])) for task in (1, 2, 0)]
    assert logged == [{}, {"ForwardTransfer": 0.1}, FINAL]


def test_a_task_not_tested_right_after_its_training_leaves_no_transfer():
    strategy, benchmark = strategy_of(), benchmark_of()
    strategy.train(benchmark.train_stream)
    assert scores(strategy.eval(benchmark.test_stream)) == {"AverageAccuracy": 0.7, "ForgettingRatio": -0.25}


def test_each_stream_has_its_own_scores():
    strategy, benchmark = strategy_of(), benchmark_of()
    for experience in benchmark.train_stream:
        strategy.train(experience)
        logged = strategy.eval([*benchmark.test_stream, *benchmark.valid_stream])
    assert scores(logged) == FINAL
    assert scores(logged, "valid") == pytest.approx({"AverageAccuracy": 2 / 3, "BackwardTransfer": -0.5})


@pytest.mark.parametrize(("every", "mode"), [(0, "epoch"), (1, "epoch"), (2, "epoch"), (1, "iteration")])
def test_periodic_evaluation_alone_gives_the_same_scores(every, mode):
    rows = [row for final in ACCURACY for row in ([0.4] * 3, final)]
    strategy, benchmark = strategy_of(rows, train_epochs=2, eval_every=every, peval_mode=mode), benchmark_of()
    assert scores(strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])) == FINAL


def test_a_test_in_mid_task_is_not_taken_for_the_tasks_final_accuracy():
    class TestThenStop(SupervisedPlugin):
        """Like early stopping, changes the weights after the last test, with no further step."""

        def before_training_epoch(self, strategy, **kwargs):
            if strategy.clock.train_exp_epochs == 1:
                strategy.eval(benchmark.test_stream)
                strategy.stop_training()

    rows = [row for final in ACCURACY for row in ([0.4] * 3, final)]
    strategy, benchmark = strategy_of(rows, train_epochs=2), benchmark_of()
    strategy.plugins.insert(0, TestThenStop())
    strategy.train(benchmark.train_stream)
    assert scores(strategy.eval(benchmark.test_stream)) == {"AverageAccuracy": 0.7, "ForgettingRatio": -0.25}


def test_an_experience_trained_again_is_the_latest_task():
    logged = run(strategy_of(), benchmark_of(), [0, 1, 0])
    assert logged[-1] == {"AverageAccuracy": 0.55, "BackwardTransfer": -0.2, "ForwardTransfer": -0.1}


def test_tasks_may_come_in_any_order():
    logged = run(strategy_of(), benchmark_of(), [2, 0])
    assert logged[-1] == {"AverageAccuracy": 0.5, "BackwardTransfer": 0.1, "ForwardTransfer": -0.2}


def test_joint_training_learns_all_tasks_at_once():
    strategy, benchmark = strategy_of(ACCURACY[-1:], JointTraining), benchmark_of()
    strategy.train(benchmark.train_stream)
    logged = scores(strategy.eval(benchmark.test_stream))
    assert logged["AverageAccuracy"] == 0.7
    assert "BackwardTransfer" not in logged


def test_the_pieces_of_an_online_stream_count_as_one_task():
    strategy, benchmark = strategy_of([ACCURACY[0]] * 2), benchmark_of((0, 0, 0))
    strategy.train(list(split_online_stream(benchmark.train_stream[:1], 5)))
    assert scores(strategy.eval(benchmark.test_stream)) == {"AverageAccuracy": 0.9}


def test_a_test_stream_that_does_not_mirror_training_gives_nothing():
    tasks = datasets((0, 0, 0))
    pooled = dataset_benchmark(tasks, [tasks[0] + tasks[1] + tasks[2]], complete_test_set_only=True)
    assert run(strategy_of(), pooled) == [{}] * 3
    relabelled = dataset_benchmark(datasets((0, 1, 2)), datasets((1, 2, 0)))
    assert run(strategy_of(), relabelled) == [{}] * 3


def test_an_evaluator_that_missed_a_task_gives_nothing():
    strategy, benchmark = strategy_of(), benchmark_of()
    strategy.evaluator.active = False
    strategy.train(benchmark.train_stream[0])
    strategy.evaluator.active = True
    assert run(strategy, benchmark, [1, 2]) == [{}] * 2


def test_an_evaluator_starts_afresh_with_a_new_strategy():
    evaluator = all_metrics()
    first = run(strategy_of(evaluator=evaluator), benchmark_of())
    assert run(strategy_of(evaluator=evaluator), benchmark_of()) == first


def test_state_is_plain_data_and_carries_a_run_on():
    strategy, resumed, file = strategy_of(), strategy_of(ACCURACY[2:]), io.BytesIO()
    run(strategy, benchmark_of(), [0, 1])
    torch.save([metric.state_dict() for metric in strategy.evaluator.metrics], file)
    file.seek(0)
    for metric, state in zip(resumed.evaluator.metrics, torch.load(file, weights_only=True), strict=True):
        metric.load_state_dict(state)
    vars(resumed.clock).update(vars(strategy.clock))
    assert run(resumed, benchmark_of(), [2]) == [FINAL]


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (ForwardTransfer, [[97.1, 96.0]], "fraction from 0 to 1"),
        (ForwardTransfer, [[]], "independent must be a list"),
        (ForgettingRatio, [[0.9, 0.9], [0.1]], "random must list one accuracy for each of the 2"),
        (ForgettingRatio, [[0.1], [0.1]], "undefined"),
    ],
)
def test_bad_references_fail_before_any_training(metric, arguments, message):
    with pytest.raises(ValueError, match=message):
        metric(*arguments)


def test_a_checkpoint_carries_the_metrics(tmp_path):
    def hat():
        torch.manual_seed(0)
        model = MTSimpleMLP(input_size=64, hidden_size=16)
        optimizer = torch.optim.Adam(model.parameters())
        return HAT(
            model=model, optimizer=optimizer, train_mb_size=300, eval_mb_size=450, evaluator=all_metrics
        )

    benchmark, unbroken = permuted_digits(3), hat()
    run(unbroken, benchmark, [0, 1])
    unbroken.save(tmp_path / "checkpoint.pt")
    (expected,) = run(unbroken, benchmark, [2])
    resumed = hat()
    resumed.load(tmp_path / "checkpoint.pt")
    assert run(resumed, benchmark, [2]) == [expected]
    assert expected.keys() == FINAL.keys()
    assert expected["BackwardTransfer"] == 0
