"""Files that earlier releases wrote still open. Each checkpoint holds `scenes.build` after two tasks."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from avalanche.models import MTSimpleMLP
from avalanche.training.plugins import EWCPlugin
from PIL import Image
from scenes import PROBE, accuracy, benchmark_of, bits, blobs, build, logits, normed_mlp
from torch import nn

from adahat_avalanche import HAT, AdaHAT, ImageModel, RationedHAT, Result, SparseHAT, report, run
from adahat_avalanche.cli import main

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("name", ["plain", "pretrained"])
def test_a_checkpoint_of_version_0_1_predicts_as_it_did_and_trains_on(name):
    expected = torch.tensor(json.loads((RELEASED / "0.1-logits.json").read_text())[name])
    strategy, stream = build(RationedHAT), benchmark_of().train_stream
    strategy.load(RELEASED / f"0.1-{name}.pt")
    strategy.train(stream[2])
    torch.testing.assert_close(torch.stack([logits(strategy, task) for task in (0, 1)]), expected)
    torch.testing.assert_close(strategy.model.export(0, PROBE)(PROBE), expected[0])

    with pytest.raises(ValueError, match="Give an `example_input`"):
        strategy.model.export(0)
    with pytest.raises(ValueError, match=r"Tasks \[0, 1\] have no statistics"):
        strategy.model.infer_task(PROBE)
    strategy.model.forget(0)
    strategy.train(stream[1])
    assert set(strategy.model.infer_task(PROBE).tolist()) <= {1, 2}


@pytest.mark.parametrize("name", ["rationed", "pretrained"])
def test_a_checkpoint_of_version_0_2_predicts_as_it_did_and_trains_on(name):
    expected = json.loads((RELEASED / "0.2-predictions.json").read_text())[name]
    strategy = build(RationedHAT)
    strategy.load(RELEASED / f"0.2-{name}.pt")
    assert strategy.model.infer_task(PROBE).tolist() == expected["inferred"]
    strategy.train(benchmark_of().train_stream[2])
    for task, its_logits in enumerate(torch.tensor(expected["logits"])):
        torch.testing.assert_close(logits(strategy, task), its_logits)
        torch.testing.assert_close(strategy.model.export(task)(PROBE), its_logits)


def convolutional_head():
    layers = nn.Conv1d(3, 16, 4), nn.ReLU(), nn.Conv1d(16, 3, 1, bias=False)
    return nn.Sequential(nn.Unflatten(1, (3, 4)), *layers, nn.Flatten())


PREDICTIONS_OF_0_3 = json.loads((RELEASED / "0.3-predictions.json").read_text())
STRATEGIES_OF_0_3 = {
    "hat": (HAT, normed_mlp),
    "adahat-pretrained": (partial(AdaHAT, pretrained=True, alpha=0.01), normed_mlp),
    "rationed": (RationedHAT, normed_mlp),
    "multi-head": (HAT, partial(MTSimpleMLP, 12, 16)),
    "convolutional-head": (HAT, convolutional_head),
    "mid-task": (RationedHAT, normed_mlp),
}


@pytest.mark.parametrize("name", STRATEGIES_OF_0_3)
def test_a_checkpoint_of_version_0_3_predicts_as_it_did_and_trains_on(name, tmp_path):
    (kind, net), expected = STRATEGIES_OF_0_3[name], PREDICTIONS_OF_0_3[name]
    stream = benchmark_of([blobs(0), blobs(1, (1, 4)), blobs(2)]).train_stream
    opened, strategy = build(kind, net()), build(kind, net(), train_epochs=8)
    opened.load(RELEASED / f"0.3-{name}.pt")
    opened.save(tmp_path / "today.pt")
    strategy.load(tmp_path / "today.pt")
    for each in (opened, strategy):
        assert each.model.active_task == (2 if name == "mid-task" else None)
        assert each.model.infer_task(PROBE).tolist() == expected["inferred"]
        for task, its_logits in enumerate(expected["logits"]):
            torch.testing.assert_close(logits(each, task), torch.tensor(its_logits))

    kept = bits(logits(strategy, 0))
    strategy.train([stream[2], stream[1]])
    assert min(accuracy(strategy, stream[task]) for task in (1, 2)) > 0.9
    assert (bits(logits(strategy, 0)) == kept) == (name != "adahat-pretrained")


STRATEGIES_OF_0_6 = {
    "sparse": lambda: build(SparseHAT, convolutional_head()),
    "shared-statistics": lambda: build(RationedHAT, pretrained=True, infer_tasks=True),
    "with-ewc": lambda: build(AdaHAT, plugins=[EWCPlugin(1.0)]),
}


@pytest.mark.parametrize("name", STRATEGIES_OF_0_6)
def test_a_checkpoint_of_version_0_6_predicts_as_it_did_and_trains_on(name):
    expected = json.loads((RELEASED / "0.6-predictions.json").read_text())[name]
    strategy, stream = STRATEGIES_OF_0_6[name](), benchmark_of().train_stream
    strategy.load(RELEASED / f"0.6-{name}.pt")
    assert strategy.model.infer_task(PROBE).tolist() == expected["inferred"]
    for task, its_logits in enumerate(expected["logits"]):
        torch.testing.assert_close(logits(strategy, task), torch.tensor(its_logits))
    strategy.train_epochs = 8
    strategy.train(stream[2])
    assert accuracy(strategy, stream[2]) > 0.9


def test_an_unfinished_run_of_version_0_3_is_resumed_and_reported(tmp_path):
    out = shutil.copytree(RELEASED / "0.3-run", tmp_path / "run")
    stored = Result.load(out)
    result = run("permuted-digits", "hat", out=out, tasks=3, epochs=1)
    assert (result.seconds[:2], result.steps) == (stored.seconds, [43, 86, 129])
    assert result.accuracy[2][:2] == stored.accuracy[1]
    assert result.accuracy[2][2] > 0.3
    assert "permuted-digits" in report(tmp_path).read_text()


def paint(folder, count=5, **colours):
    noise = np.random.default_rng(0)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = noise.normal(colour, 20, (20, 20, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return str(folder)


def test_an_image_model_of_version_0_3_predicts_as_it_did_and_learns_on(tmp_path):
    def predictions(task=None):
        found = ImageModel.open(model).predict([tmp_path / file for file in expected], task)
        return [[each.task, each.class_name, each.probability] for each in found]

    model, expected = (
        shutil.copytree(RELEASED / "0.3-images", tmp_path / "model"),
        PREDICTIONS_OF_0_3["images"],
    )
    paint(tmp_path / "warm", red=(220, 30, 30), orange=(240, 150, 30), yellow=(240, 240, 60))
    cold = paint(tmp_path / "cold", blue=(30, 30, 220), cyan=(30, 200, 230))
    assert predictions() == [pytest.approx(row, abs=1e-4) for row in expected.values()]

    kept = predictions("warm")
    grey = paint(tmp_path / "grey", dark=(40, 40, 40), light=(200, 200, 200))
    assert main(["learn", str(model), grey, "--task=grey", "--steps=2"]) == 0
    paint(tmp_path / "cold", green=(30, 160, 30))
    assert main(["learn", str(model), cold, "--task=cold", "--continue", "--steps=2"]) == 0
    assert predictions("warm") == kept
    assert ImageModel.open(model).tasks["cold"].classes == ["blue", "cyan", "green"]
