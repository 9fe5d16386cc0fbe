"""What must hold of the strategies and commands on any device."""

import random
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from avalanche.training.plugins import AGEMPlugin, LwFPlugin, ReplayPlugin
from counters import WaitCounter
from PIL import Image
from scenes import (
    PROBE,
    benchmark_of,
    bits,
    blobs,
    build,
    copied_state,
    logits,
    mlp,
    normed_mlp,
    on,
    same_state,
)
from torch import nn

from adahat_avalanche import HAT, AdaHAT, GatedModel, RationedHAT, SparseHAT, UnsupportedNetworkError
from adahat_avalanche._internal.experiments.baselines.feature_classifiers import RanPAC
from adahat_avalanche._internal.experiments.catalog import BASELINES
from adahat_avalanche._internal.experiments.running.jobs import find_method
from adahat_avalanche.cli import main

STREAM = benchmark_of([blobs(seed, size=16) for seed in range(2)]).train_stream
NEVER_FORGET = ["hat", "rationed-hat", "sparse-hat", "wsn", "supsup", "packnet"]


def check_each_strategy_trains_resumes_infers_forgets_and_moves(device):
    for name in [*NEVER_FORGET, "adahat", "hat-random"]:
        new, x = partial(build, find_method(name)[1], train_epochs=1), PROBE.to(device)
        strategy, resumed, on_host = new(device=device), new(device=device), new()
        strategy.train(STREAM[0])
        first = logits(strategy, 0, x)
        with TemporaryDirectory() as folder:
            strategy.save(Path(folder, "saved"))
            for loaded in resumed, on_host:
                loaded.load(Path(folder, "saved"))
        torch.testing.assert_close(logits(on_host, 0), first.cpu(), atol=1e-3, rtol=1e-3)
        resumed.train(STREAM[1])
        resumed.eval(STREAM)
        assert name not in NEVER_FORGET or bits(logits(resumed, 0, x)) == bits(first), name
        assert set(resumed.model.infer_task(x).tolist()) <= {0, 1}
        second = logits(resumed, 1, x)
        resumed.model.forget(0)
        torch.testing.assert_close(resumed.model.for_task(1)(x), second)


class UnpacksItself(AdaHAT):
    def _unpack_minibatch(self):
        self.mbatch = [values.to(self.device, non_blocking=True) for values in self.mbatch]


def check_the_host_waits_once_in_twenty_steps_at_most(device):
    stream = benchmark_of([blobs(0, size=8), blobs(1, classes=(3, 4), size=80)]).train_stream
    for kind in HAT, UnpacksItself, RationedHAT, SparseHAT:
        optimizer = torch.optim.SGD((net := normed_mlp()).parameters(), lr=0.01)
        strategy = build(kind, net, optimizer, device=device, train_mb_size=2, train_epochs=1)
        strategy.train(stream[0])
        with WaitCounter().attached_to(strategy) as waits:
            strategy.train(stream[1])
        assert 0 < waits.counts.total() <= 2, (kind, waits.counts)


def check_labels_that_a_plugin_edits_are_obeyed(device):
    def relabel(strategy):
        if strategy.model.active_task == 1:
            strategy.mb_task_id[:4] = 0

    def compare(strategy):
        if strategy.model.active_task == 1:
            torch.testing.assert_close(strategy.mb_output[:4], logits(strategy, 0, strategy.mb_x[:4]))

    plugins = [on("before_forward", relabel), on("after_forward", compare)]
    build(device=device, train_epochs=1, plugins=plugins).train(STREAM)


def check_an_unpacking_that_a_script_sets_on_the_strategy_runs_and_stays(device):
    strategy, calls = build(device=device, train_epochs=1), []
    stock = strategy._unpack_minibatch
    own = strategy._unpack_minibatch = lambda: calls.append(stock())
    strategy.train(STREAM[:2])
    assert strategy._unpack_minibatch is own
    assert len(calls) >= strategy.clock.train_iterations


def check_a_network_is_inspected_as_on_the_host(device):
    plans = [GatedModel(mlp().to(place), PROBE.to(place)).store.network.plan for place in ("cpu", device)]
    assert plans[0].layout == plans[1].layout == "first"


def check_ranpac_scores_as_on_the_host(device):
    def scores(place):
        torch.manual_seed(0)
        (classifier := RanPAC(20).to(place)).fit(*(column.to(place) for column in blobs(0)))
        return classifier(PROBE.to(place)).cpu()

    torch.testing.assert_close(scores(device), scores("cpu"), atol=1e-3, rtol=1e-3)


def check_a_nan_that_is_noticed_late_leaves_the_model_whole(device):
    def spoil(strategy):
        strategy.loss = strategy.loss * torch.nan

    with TemporaryDirectory() as folder:
        saving = on("after_training_iteration", lambda strategy: strategy.save(Path(folder, "saved")))
        for kind, plugins in (AdaHAT, []), (AdaHAT, [saving]), (RationedHAT, []), (SparseHAT, []):
            strategy = build(kind, device=device, train_epochs=1)
            strategy.train(STREAM[0])
            before = copied_state(strategy.model)
            strategy.plugins += [on("before_backward", spoil), *plugins]
            with pytest.raises(FloatingPointError, match="loss became nan"):
                strategy.train(STREAM[1])
            assert same_state(strategy.model.state_dict(), before)
        assert not Path(folder, "saved").exists()


def check_a_pretrained_network_learns_without_task_labels(device):
    for name in NEVER_FORGET[:3]:
        strategy = build(find_method(name)[1], mlp(), device=device, pretrained=True, infer_tasks=True)
        strategy.train(STREAM)
        for task in range(2):
            x = torch.stack([x for x, *_ in STREAM[task].dataset]).to(device)
            assert (strategy.model.infer_task(x) == task).float().mean() > 0.8, name


class LikeCudnn(nn.RNN):
    def forward(self, x):
        output = super().forward(x.view(len(x), 3, 4))[0][:, -1]
        if output.requires_grad and not self.training:
            output.register_hook(lambda _: self.refused.append("a backward pass in evaluation mode"))
        return output


def check_a_finished_recurrent_task_takes_gradients(device):
    for plugin in ReplayPlugin(16), LwFPlugin(), AGEMPlugin(8, 8):
        LikeCudnn.refused = []
        net = nn.Sequential(LikeCudnn(4, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 3))
        strategy = build(AdaHAT, net, device=device, plugins=[plugin], train_epochs=1)
        strategy.train(STREAM)
        assert not LikeCudnn.refused
        assert bits(strategy.model(PROBE.to(device), 0)) == bits(strategy.model(PROBE.to(device), 0))


class NamesItsDevice(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device, self.offset = device, torch.linspace(0, 1, 12, device=device)

    def forward(self, x):
        return x * torch.arange(12, device=self.device) + torch.ones(12).to(self.device) + self.offset


def check_a_network_that_names_its_device_trains_and_exports(device):
    strategy = build(net=nn.Sequential(NamesItsDevice(device), *normed_mlp()), device=device, train_epochs=1)
    strategy.train(STREAM[0])
    exported, expected = strategy.model.export(0), logits(strategy, 0, PROBE.to(device))
    torch.testing.assert_close(exported(PROBE.to(device)), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(exported.cpu()(PROBE), expected.cpu(), atol=1e-3, rtol=1e-3)


class Unsteady(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, x):
        return x * (1 + self.by * random.SystemRandom().uniform(-1, 1))


def check_rounding_that_varies_is_not_taken_for_randomness(device):
    def gated(by):
        return GatedModel(nn.Sequential(Unsteady(by), *mlp()).to(device), example_input=PROBE.to(device))

    assert gated(1e-6).has_gates
    with pytest.raises(UnsupportedNetworkError, match="is random"):
        gated(1e3)


def check_the_commands(device):
    with TemporaryDirectory() as folder:
        methods = ["sparse-hat", "adahat", "der++", "pnn", *BASELINES]
        short = ["--tasks", "2", "--epochs", "1", "--set", "batch_size=700", "--device", str(device)]
        for method in methods:
            assert main(["run", "--method", method, "--out", f"{folder}/{method}", *short]) == 0, method
        for colour in "red", "blue":
            Path(folder, "photos", colour).mkdir(parents=True)
            Image.new("RGB", (16, 16), colour).save(photo := f"{folder}/photos/{colour}/one.png")
        small = ["--task=colours", "--backbone=small", "--steps=2"]
        assert main(["learn", f"{folder}/model", f"{folder}/photos", *small, "--device", str(device)]) == 0
        assert main(["predict", f"{folder}/model", photo, "--device", str(device)]) == 0


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
