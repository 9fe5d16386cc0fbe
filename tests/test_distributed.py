"""Two gloo processes on loopback, under torchrun's launcher. One launch covers all, to save imports."""

import copy
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from avalanche.distributed import DistributedHelper
from avalanche.training import Naive
from avalanche.training.plugins import AGEMPlugin, ReplayPlugin
from scenes import benchmark_of, bits, blobs, build, copied_state, logits, mlp, normed_mlp, on, same_state
from torch.distributed.launcher import LaunchConfig, elastic_launch

import adahat_avalanche as ada
from adahat_avalanche._internal.experiments.baselines.masking import WSN, PackNet, SupSup
from adahat_avalanche.cli import main

NEVER_FORGET = ada.HAT, ada.RationedHAT, ada.SparseHAT, WSN, SupSup, PackNet
ABLATIONS = ada.HATRandom, ada.HATConst1, ada.HATConstAlpha, ada.AdaHATNoSum, ada.AdaHATNoReg
BENCHMARK = benchmark_of([blobs(seed, size=15) for seed in range(2)])
STREAM = BENCHMARK.train_stream


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_two_processes(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "checked").exists(), done.stderr

    unbroken, resumed = (ada.Result.load(tmp_path / name) for name in ("unbroken", "resumed"))
    assert resumed.finished
    assert (resumed.accuracy, resumed.masks) == (unbroken.accuracy, unbroken.masks)
    assert min(resumed.accuracy[-1]) > 0.5
    # The first process alone prints, and after the restart it trains only what was left.
    assert done.stdout.count("Average accuracy") == 2
    assert [done.stderr.count(f"Trained task {task} of") for task in (1, 2)] == [2, 2]


def in_both(value):
    return DistributedHelper.gather_all_objects(value)


def assert_alike(tensors):
    first, second = in_both({name: bits(tensor.flatten()) for name, tensor in tensors.items()})
    assert first == second, [name for name in first if first[name] != second[name]]


def check_every_strategy_ends_alike_and_keeps_its_guarantee():
    paper_plugins = [ada.MaskRegularizationPlugin(), ada.GradientScalingPlugin(ada.ConstantRule(0))]
    steps_alike = on("after_training_epoch", lambda s: assert_alike(dict(s.model.named_parameters())))
    cases = [(kind, [steps_alike]) for kind in (*NEVER_FORGET, ada.AdaHAT, *ABLATIONS)]
    cases += [(Naive, paper_plugins), (ada.HAT, [ReplayPlugin(8)]), (ada.HAT, [AGEMPlugin(8, 4)])]
    for kind, plugins in cases:
        strategy = build(kind, train_mb_size=4, train_epochs=1, plugins=plugins)
        strategy.train(STREAM[0])
        first = bits(logits(strategy, 0))
        strategy.train(STREAM[1])
        assert_alike(strategy.model.state_dict())
        assert all(plugin.supports_distributed for plugin in strategy.plugins if plugin not in plugins)
        assert kind not in (*NEVER_FORGET, Naive) or bits(logits(strategy, 0)) == first, kind


def check_a_step_is_that_of_the_whole_batch():
    """On the network as a script would wrap it. The reference is a replica's gradient on all the examples."""
    x, y = blobs(0, size=16)

    def compare(strategy):
        step, weight = strategy.model.router.step, strategy.model.net[0].weight
        assert len(strategy.mb_y) == 8
        gates = step.task.method.gates(step.task.plan, step.task.state, step.progress)
        loss = torch.nn.functional.cross_entropy(step.task.replica(step.progress, gates).module(x), y)
        torch.testing.assert_close(weight.grad, torch.autograd.grad(loss, weight)[0])
        compared.append(True)

    compared, net = [], DistributedHelper.wrap_model(mlp())
    build(net=net, plugins=[on("after_backward", compare)]).train(benchmark_of([(x, y)]).train_stream)
    assert len(compared) == 2


def check_epochs_are_shared_out_anew_and_evaluation_is_whole():
    unlabelled = copy.copy(STREAM[0])
    unlabelled.__class__ = type("Unlabelled", (type(unlabelled),), {"task_labels": property()})
    for experience in STREAM[0], unlabelled:
        epochs, tested = [], []
        plugins = [
            on("before_training_epoch", lambda _, epochs=epochs: epochs.append([])),
            on("after_forward", lambda s, epochs=epochs: epochs[-1].extend(s.mb_x[:, 0].tolist())),
            on("after_eval_forward", lambda s, tested=tested: tested.extend(s.mb_x[:, 0].tolist())),
        ]
        (strategy := build(plugins=plugins)).train(experience)
        strategy.eval(STREAM[0])
        assert tested == [float(x[0]) for x, *_ in STREAM[0].dataset]
        assert set(epochs[0]) != set(epochs[1])
        for first, second in zip(*in_both(epochs), strict=True):
            assert len(first) == len(second) == 8
            assert {*first, *second} == set(tested)


def check_sharing_out_leaves_no_batch_of_one():
    sizes, (experience,) = [], benchmark_of([blobs(0, size=18)]).train_stream
    note = on("after_forward", lambda s: sizes.append(len(s.mb_y)))
    build(net=normed_mlp(), train_mb_size=8, train_epochs=1, plugins=[note]).train(experience)
    assert sizes == [8, 2]


def check_a_nan_in_one_process_rolls_both_back():
    def spoil(strategy):
        strategy.loss = strategy.loss * (torch.nan if DistributedHelper.rank else 1)

    (strategy := build(ada.AdaHAT)).train(STREAM[0])
    before = copied_state(strategy.model)
    strategy.plugins.append(spoiler := on("before_backward", spoil))
    with pytest.raises(FloatingPointError):
        strategy.train(STREAM[1])
    assert same_state(strategy.model.state_dict(), before)
    strategy.plugins.remove(spoiler)
    strategy.train(STREAM[1])
    assert_alike(strategy.model.state_dict())


def check_a_pretrained_network_infers_alike():
    (strategy := build(ada.SparseHAT, normed_mlp(), pretrained=True, infer_tasks=True)).train(STREAM)
    assert_alike(strategy.model.state_dict())


def check_different_data_is_refused():
    with pytest.raises(ValueError, match="The processes differ"):
        build().train(benchmark_of([blobs(DistributedHelper.rank)]).train_stream)


def check_only_the_first_process_saves(folder):
    (strategy := build()).train(STREAM[0])
    strategy.save(folder / f"saved-by-{DistributedHelper.rank}")
    DistributedHelper.barrier()
    assert [path.name for path in folder.glob("saved-by-*")] == ["saved-by-0"]
    (loaded := build()).load(folder / "saved-by-0")
    assert bits(logits(loaded, 0)) == bits(logits(strategy, 0))


def command(out):
    settings = ["--tasks", "2", "--epochs", "1", "--set", "batch_size=128", "--set", "lr=0.01"]
    assert main(["run", "--method", "rationed-hat", "--out", str(out), *settings]) == 0


def die_in_the_second_task(plugin, strategy, **kwargs):
    if DistributedHelper.rank == 1 and strategy.clock.train_exp_counter == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def worker(folder):
    torch.set_num_threads(1)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        return command(folder / "resumed")
    DistributedHelper.init_distributed(0, use_cuda=False)
    torch.manual_seed(DistributedHelper.rank)  # Nothing may depend on equal seeds.
    for name, check in globals().items():
        if name.startswith("check_"):
            check(*[folder][: check.__code__.co_argcount])
    (folder / "checked").touch()
    assert main(["compare"]) == 1
    command(folder / "unbroken")
    with patch.object(ada.MaskRegularizationPlugin, "after_backward", die_in_the_second_task):
        command(folder / "resumed")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    loopback = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    launch = LaunchConfig(1, 1, 2, run_id="test", max_restarts=1, start_method="fork", **loopback)
    elastic_launch(launch, worker)(Path(sys.argv[1]))
