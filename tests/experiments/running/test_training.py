import subprocess
import sys

import pytest
import torch

from adahat_avalanche._internal.experiments.running.training import repeatable

# PyTorch cannot undo a choice of precision, so these are made in a process of their own.
SCRIPT = """
import sys
from operator import attrgetter

import torch
from torch import backends

from adahat_avalanche import Benchmark, permuted_digits, run

PLACES = ["cuda.matmul", "cudnn", "cudnn.conv", "cudnn.rnn", "mkldnn"]
FLAGS = ["fp32_precision", "cudnn.allow_tf32", "cudnn.enabled", *(f"{p}.fp32_precision" for p in PLACES)]


def read(flag):
    try:
        return attrgetter(flag)(backends)
    except RuntimeError:  # The legacy flag cannot be read once the new ones disagree with it.
        return "unreadable"


def flags():
    return {flag: read(flag) for flag in FLAGS}


for choice in sys.argv[1:]:
    exec(choice)
    before, during = flags(), []

    def network():
        net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 8), torch.nn.Linear(8, 10))
        net[1].register_forward_hook(lambda *_: during.append(flags()))
        return net

    run(Benchmark("watched", permuted_digits, network), "finetuning", tasks=1, epochs=1)
    assert during
    for seen in [*during, flags()]:
        assert seen == before, (choice, before, seen)
"""


@pytest.mark.parametrize(
    "choices",
    [
        ["backends.cudnn.allow_tf32 = False", "backends.cudnn.enabled = False"],
        [
            "backends.fp32_precision = 'ieee'",
            "backends.fp32_precision = 'tf32'",
            "backends.cudnn.fp32_precision = 'ieee'",
            "backends.cudnn.conv.fp32_precision = 'tf32'",
            "backends.cuda.matmul.fp32_precision = 'tf32'",
        ],
    ],
    ids=["legacy", "new"],
)
def test_a_run_keeps_the_callers_choice_of_precision(choices):
    process = subprocess.run([sys.executable, "-c", SCRIPT, *choices], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_kernels_are_chosen_repeatably_and_the_flags_return_even_after_an_error(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "deterministic", False)
    monkeypatch.setattr(cudnn, "benchmark", True)
    with repeatable():
        assert (cudnn.deterministic, cudnn.benchmark) == (True, False)
    with pytest.raises(KeyboardInterrupt), repeatable():
        raise KeyboardInterrupt
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)
