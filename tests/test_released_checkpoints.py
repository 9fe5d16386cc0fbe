"""Checkpoints that earlier releases wrote still open. Each holds `scenes.build` after two tasks."""

import json
from pathlib import Path

import pytest
import torch
from scenes import PROBE, benchmark_of, build, logits

from adahat_avalanche import RationedHAT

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
