from dataclasses import replace
from functools import partial

import pytest
import torch
from avalanche.benchmarks.scenarios.deprecated.generators import tensors_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.models import MTSimpleMLP
from avalanche.training import EWC, Naive
from filelock import FileLock
from torch import nn

from adahat_avalanche import Benchmark, HATRandom, RationedHAT, Result, permuted_digits, run
from adahat_avalanche._internal.experiments.catalog import METHODS

QUICK = {"tasks": 2, "epochs": 1, "batch_size": 256}


def stateful_network():
    layers = nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(32, 10))


STATEFUL = Benchmark("stateful", permuted_digits, stateful_network, {**QUICK, "tasks": 4, "lr": 0.01})


def without_times(result):
    return replace(result, seconds=[])


def interrupt(monkeypatch, *arguments, **settings):
    """Stop a run at its worst moment: the third task's checkpoint is written, and its result is not."""
    save = Result.save

    def save_twice(result, out):
        if len(result.accuracy) == 3:
            raise KeyboardInterrupt
        save(replace(result, seconds=[-1] * len(result.seconds)), out)

    with monkeypatch.context() as patch:
        patch.setattr(Result, "save", save_twice)
        with pytest.raises(KeyboardInterrupt):
            run(*arguments, **settings)


def test_another_runs_checkpoint_is_refused(tmp_path, monkeypatch):
    for seed in (0, 1):
        interrupt(monkeypatch, STATEFUL, "hat", out=tmp_path / str(seed), seed=seed)
    (tmp_path / "1" / "checkpoint-after-2.pt").replace(tmp_path / "0" / "checkpoint-after-2.pt")
    with pytest.raises(ValueError, match=r"another run \(seed=1\)"):
        run(STATEFUL, "hat", out=tmp_path / "0")


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_ends_as_an_unbroken_one(method, tmp_path, monkeypatch):
    settings = {"si": {"si_lambda": 1e4}, "ranpac": {"projections": 50}}.get(method, {})
    interrupt(monkeypatch, STATEFUL, method, out=tmp_path, **settings)
    resumed = run(STATEFUL, method, out=tmp_path, **settings)
    goes_on = method not in ("der++", "ncm", "slda", "fecam", "ranpac", "lora")  # Which have no checkpoints.
    assert [seconds == -1 for seconds in resumed.seconds] == [goes_on, goes_on, False, False]
    assert without_times(resumed) == without_times(run(STATEFUL, method, **settings))
    assert [path.name for path in tmp_path.glob("*.pt")] == ["checkpoint-after-4.pt"] * goes_on


def test_an_interrupted_run_of_ones_own_method_starts_again(tmp_path, monkeypatch):
    interrupt(monkeypatch, STATEFUL, EWC, out=tmp_path, ewc_lambda=10)
    assert (
        run(STATEFUL, EWC, out=tmp_path, ewc_lambda=10).accuracy == run(STATEFUL, EWC, ewc_lambda=10).accuracy
    )


@pytest.mark.parametrize("method", ["hat", "ewc"])
def test_a_damaged_checkpoint_is_named_and_its_remedy_works(method, tmp_path, monkeypatch):
    interrupt(monkeypatch, STATEFUL, method, out=tmp_path)
    checkpoint = tmp_path / "checkpoint-after-2.pt"
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"checkpoint-after-2\.pt is damaged.*delete"):
        run(STATEFUL, method, out=tmp_path)
    checkpoint.unlink()
    assert run(STATEFUL, method, out=tmp_path).accuracy == run(STATEFUL, method).accuracy


def test_a_folder_with_other_settings_is_refused_and_kept(tmp_path):
    first = run(out=tmp_path, **QUICK)
    with pytest.raises(ValueError, match=r"other settings \(alpha=1e-06, not 1e-07\)"):
        run(out=tmp_path, alpha=1e-7, **QUICK)
    assert run(out=tmp_path, **QUICK) == first


def test_a_stored_run_that_predates_a_setting_had_its_default(tmp_path):
    older = run(**QUICK)
    del older.settings["clip_norm"]
    older.save(tmp_path)
    assert run(out=tmp_path, **QUICK) == older
    with pytest.raises(ValueError, match="other settings"):
        run(out=tmp_path, clip_norm=1, **QUICK)


@pytest.mark.parametrize("method", ["rationed-hat", RationedHAT])
def test_a_rationed_run_from_before_the_taper_was_not_tapered(method, tmp_path):
    older = run(method=method, taper=False, **QUICK | {"tasks": 1})
    del older.settings["taper"]
    older.save(tmp_path)
    assert Result.load(tmp_path).settings["taper"] is False
    assert run(method=method, out=tmp_path, taper=False, **QUICK | {"tasks": 1}).seconds == older.seconds
    with pytest.raises(ValueError, match=r"other settings \(taper=False, not True\)"):
        run(method=method, out=tmp_path, **QUICK | {"tasks": 1})


def test_a_folder_that_is_in_use_is_refused(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="Another process"):
        run(out=tmp_path, **QUICK)


def test_a_gated_run_records_what_the_figures_need():
    result = run(method="hat", tasks=3, epochs=2, batch_size=128)
    assert result.steps == [22, 44, 66]
    assert [masks.shape for masks in result.cumulative_masks().values()] == [(3, 256), (3, 100), (3, 64)]
    assert {rate for grid in result.rates.values() for row in grid for rate in row} == {0, 1}
    capacity = dict(map(tuple, result.capacity))
    assert 1 == capacity[22] > capacity[44] > capacity[66]


def test_methods_share_initial_weights_and_data_order_and_start_each_task_afresh():
    class Spy(SupervisedPlugin):
        def __init__(self):
            self.labels, self.weights, self.state_sizes = [], [], []

        def before_training_iteration(self, strategy, **kwargs):
            self.labels += strategy.mb_y.tolist()
            if strategy.clock.train_exp_iterations == 0:
                self.state_sizes.append(sum(map(len, strategy.optimizer.state.values())))

    def watch(strategy_class):
        spy = Spy()

        def watched(*, model, **kwargs):
            spy.weights = next(model.parameters()).tolist()
            return strategy_class(model=model, plugins=[spy], **kwargs)

        run(method=watched, **{**QUICK, "epochs": 2})
        return spy

    ours, theirs = watch(HATRandom), watch(Naive)
    assert (ours.weights, ours.labels) == (theirs.weights, theirs.labels)
    assert len({tuple(ours.labels[epoch * 1347 :][:50]) for epoch in range(4)}) == 4
    assert ours.state_sizes == theirs.state_sizes == [0, 0]


def test_a_run_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    run(**QUICK)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("method", ["adahat", "lwf"])
def test_each_training_setting_changes_the_outcome(method):
    changes = [
        {},
        {"seed": 1},
        {"weight_decay": 0.5, "decoupled": False},
        {"weight_decay": 0.5, "decoupled": True},
        {"clip_norm": 1e-7},
        {"precision": "bf16"},
        {"validation": 0.2},
    ]
    outcomes = {str(run(STATEFUL, method, tasks=3, **change).accuracy) for change in changes}
    assert len(outcomes) == len(changes)


@pytest.mark.parametrize("method", ["finetuning", Naive])
def test_the_padding_of_a_smaller_head_is_never_predicted(method):
    x = torch.ones(10, 4)
    tasks = [(x, torch.arange(10) % 2), (x, torch.arange(10))]
    scenario = tensors_benchmark(tasks, tasks, task_labels=[0, 1])

    def network():
        model = MTSimpleMLP(input_size=4, hidden_size=8)
        nn.init.constant_(model.classifier.classifiers["0"].classifier.bias, -50)
        return model

    result = run(Benchmark("unequal", lambda tasks, seed: scenario, network), method, tasks=2)
    assert result.accuracy[1][0] == 0.5


def test_a_loss_that_is_not_finite_stops_a_baseline():
    with pytest.raises(FloatingPointError, match="task 0"):
        run(method="finetuning", lr=1e30, **QUICK)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "adahut"}, "no method 'adahut'. Give .*adahat"),
        ({"benchmark": "mnist"}, "no benchmark 'mnist'"),
        ({"method": "hat", "alpha": 1e-7}, "hat has no setting 'alpha'. Its settings are: .*s_max"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"alpha": "small"}, "alpha must be a finite number"),
        ({"alpha": -1}, "alpha must be"),
        ({"decoupled": 1}, "decoupled must be True or False"),
        ({"method": "ewc", "ewc_lambda": -1}, "ewc_lambda must be"),
        ({"device": "gpu"}, "Cannot use the device 'gpu'"),
        ({"method": EWC}, "no default for ewc_lambda"),
        ({"method": partial(Naive)}, "missing or is a built-in one"),
        ({"benchmark": replace(STATEFUL, scenario=lambda *_: permuted_digits(1))}, "has 1 tasks"),
        ({"benchmark": replace(STATEFUL, network=nn.Flatten)}, "no final nn.Linear"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        run(**{**QUICK, **arguments})
