"""Each metric that Avalanche ships reports under our strategies what it reports under `Naive`."""

import io
import re

import pytest
import torch
from avalanche.evaluation import PluginMetric, metrics
from avalanche.models import MTSimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from scenes import benchmark_of, bits, build, logits
from stock_plugins import LABELLED, TASKS, UNLABELLED, Network, shipped
from torch import nn

from adahat_avalanche import HAT, AdaHAT, RationedHAT

ALL_LEVELS = dict.fromkeys(["minibatch", "epoch", "epoch_running", "experience", "stream"], True)
NO_RUNNING = ALL_LEVELS.keys() - {"epoch_running"}
IMAGES = [(x.view(-1, 3, 2, 2).sigmoid(), y) for x, y in TASKS[:2]]
# They need a GPU, an account with Weights & Biases, or a detector.
NOT_RUN_HERE = "GPU", "WandB", "Detection"


def every_metric(folder):
    levels, no_picture = dict.fromkeys(NO_RUNNING, True), {"image_creator": None}
    return [
        *metrics.accuracy_metrics(**ALL_LEVELS, trained_experience=True),
        metrics.AccuracyPerTaskPluginMetric("stream", "stream", "eval"),
        *metrics.topk_acc_metrics(top_k=2, **ALL_LEVELS, trained_experience=True),
        *metrics.class_accuracy_metrics(**ALL_LEVELS),
        metrics.AccuracyMatrixPluginMetric(),
        metrics.AMCAPluginMetric(),
        metrics.CumulativeAccuracyPluginMetric(),
        metrics.CumulativeForgettingPluginMetric(),
        *metrics.loss_metrics(**ALL_LEVELS),
        *metrics.forgetting_metrics(experience=True, stream=True),
        *metrics.bwt_metrics(experience=True, stream=True),
        *metrics.forward_transfer_metrics(experience=True, stream=True),
        metrics.StreamConfusionMatrix(save_image=False),
        *metrics.mean_scores_metrics(**no_picture),
        metrics.LabelsRepartitionPlugin(**no_picture),
        metrics.ImagesSamplePlugin(mode="train", n_cols=1, n_rows=1),
        metrics.WeightCheckpoint(),
        *metrics.MAC_metrics(minibatch=True, epoch=True, experience=True),
        *metrics.timing_metrics(**ALL_LEVELS),
        *metrics.cpu_usage_metrics(**ALL_LEVELS),
        *metrics.ram_usage_metrics(every=0.001, **levels),
        *metrics.disk_usage_metrics(paths_to_monitor=[folder], **levels),
    ]


def test_no_metric_is_left_out(tmp_path):
    run = every_metric(tmp_path)
    left = [kind for kind in shipped(metrics, PluginMetric) if not any(isinstance(m, kind) for m in run)]
    exported = [kind.__name__ for kind in left if hasattr(metrics, kind.__name__)]
    assert [name for name in exported if not any(word in name for word in NOT_RUN_HERE)] == []


def reported(kind, labels, folder):
    benchmark, evaluator = benchmark_of(IMAGES, labels), EvaluationPlugin(every_metric(folder))
    net = nn.Sequential(nn.Flatten(), Network())
    strategy = build(kind, net, evaluator=evaluator, eval_every=0, train_epochs=1)
    return strategy, strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])


def those_with(word, values):
    return {name: value for name, value in values.items() if word in name}


@pytest.mark.parametrize("labels", [[0, 1], [0, 0]], ids=["labels", "no labels"])
def test_every_metric_reports_as_under_naive(labels, tmp_path):
    def names(values):  # One holds an address. In training, some hold the label that a task was given.
        return {re.sub(r"0x\w+|(?<=train_stream/Task)_?\d+", "", name) for name in values}

    _, expected = reported(Naive, labels, tmp_path)
    for kind in (HAT, RationedHAT, AdaHAT):
        strategy, values = reported(kind, labels, tmp_path)
        assert names(values) == names(expected)
        assert those_with("MAC", values) == those_with("MAC", expected) != {}
        assert max(those_with("Loss", values).values()) < 20
        _, content = max(those_with("WeightCheckpoint", values).items())
        stored, x = torch.load(io.BytesIO(content), weights_only=False), IMAGES[0][0]
        assert bits(stored(x, 1)) == bits(logits(strategy, 1, x))


def test_mac_counts_one_pass_of_a_network_that_takes_a_label():
    evaluator = EvaluationPlugin(metrics.MAC_metrics(epoch=True))
    values = build(net=MTSimpleMLP(12, 16), evaluator=evaluator).train(LABELLED.train_stream[:2])
    assert set(values.values()) == {12 * 16 + 16 * 5}


def test_metrics_remember_earlier_experiences_across_a_checkpoint(tmp_path):
    def fresh():
        both = {"experience": True, "stream": True}
        remembering = metrics.forgetting_metrics(**both) + metrics.forward_transfer_metrics(**both)
        evaluator = EvaluationPlugin(remembering, metrics.accuracy_metrics(trained_experience=True))
        return build(AdaHAT, evaluator=evaluator, eval_every=0, train_epochs=1)

    def go_on(strategy):
        strategy.evaluator.reset_last_metrics()
        at_first = strategy.eval(UNLABELLED.test_stream)
        return at_first, strategy.train(UNLABELLED.train_stream[2], eval_streams=[UNLABELLED.test_stream])

    unbroken, resumed = fresh(), fresh()
    unbroken.train(UNLABELLED.train_stream[:2], eval_streams=[UNLABELLED.test_stream])
    unbroken.save(tmp_path / "model.pt")
    expected = go_on(unbroken)
    resumed.load(tmp_path / "model.pt")
    assert go_on(resumed) == expected
    assert those_with("ExperienceForgetting", expected[1])
    assert those_with("ExperienceForwardTransfer", expected[1])


def test_save_names_a_metric_whose_history_it_cannot_keep(tmp_path):
    strategy = build(evaluator=EvaluationPlugin(metrics.AccuracyMatrixPluginMetric()))
    strategy.train(LABELLED.train_stream[0])
    with pytest.warns(UserWarning, match="state of AccuracyMatrixPluginMetric"):
        strategy.save(tmp_path / "model.pt")
