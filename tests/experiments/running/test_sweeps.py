import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from avalanche.core import SupervisedPlugin
from avalanche.training import EWC, Naive

from adahat_avalanche import Result, RunsFailedError, compare, load_results, run
from adahat_avalanche._internal.experiments.benchmarks import PERMUTED_DIGITS

QUICK = {"tasks": 2, "epochs": 1, "batch_size": 256, "report": False}
SWEEP = {"seeds": 2, "alpha": [1e-7, 1e-3], **QUICK}


def numbers(results):
    return {str(result.settings): replace(result, seconds=[]) for result in results}


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    out = tmp_path_factory.mktemp("serial")
    return out, compare(methods=["adahat", "ewc", Naive], out=out, jobs=1, **SWEEP)


def test_a_swept_setting_multiplies_only_the_methods_that_have_it(serial):
    out, results = serial
    variants = [("adahat", 1e-7), ("ewc", None), ("Naive", None), ("adahat", 1e-3)]
    assert [(run.method, run.settings.get("alpha")) for run in results] == 2 * variants
    assert all(set(run.references) == {"joint", "independent", "random"} for run in results)
    assert numbers(load_results(out)) == numbers(results)
    assert not list(out.rglob("*.pt"))


def test_finished_runs_and_references_are_reused(serial):
    out, results = serial
    unbuildable = replace(PERMUTED_DIGITS, scenario=None)
    assert compare(unbuildable, ["adahat", "ewc", Naive], out=out, jobs=1, **SWEEP) == results


def test_ones_own_method_has_its_arguments_as_settings(tmp_path):
    methods = {"stock/ewc": partial(EWC, ewc_lambda=1.0)}
    weak, strong = compare(
        methods=methods,
        out=tmp_path,
        seeds=1,
        references=False,
        jobs=1,
        ewc_lambda=np.logspace(0, 6, 2),
        **QUICK,
    )
    assert weak.accuracy[0] == strong.accuracy[0]
    assert weak.accuracy[1] != strong.accuracy[1]


def test_a_failed_run_loses_no_other_and_is_tried_again(tmp_path):
    def flaky(**kwargs):
        if not (tmp_path / "mended").exists():
            raise RuntimeError("out of luck")
        return Naive(**kwargs)

    sweep = partial(compare, methods=[flaky, "hat"], out=tmp_path, seeds=1, references=False, jobs=1, **QUICK)
    with pytest.raises(RunsFailedError, match="out of luck") as failed:
        sweep()
    assert failed.value.results == load_results(tmp_path)
    (folder,) = failed.value.failures
    assert "in flaky" in (folder / "error.txt").read_text()

    (tmp_path / "mended").touch()
    assert [result.method for result in sweep()] == ["flaky", "hat"]
    assert not (folder / "error.txt").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"alhpa": 1e-7}, "None of these methods has a setting 'alhpa'. They have: alpha"),
        ({"epochs": [1, 0]}, "epochs must be"),
        ({"seeds": 0}, "nothing to run"),
        ({"methods": []}, "nothing to run"),
        ({"seeds": 100_000}, "seeds must be a whole number from 1 to 1000"),
        ({"tasks": 10**9}, "tasks must be a whole number from 1 to 1000"),
        ({"epochs": range(1, 10**9)}, "a comparison takes at most 10000"),
        ({"device": "gpu", "methods": ["hat"], "seeds": 1}, "Cannot use the device"),
        ({"log": "paper"}, "log must be one of tensorboard"),
        ({"jobs": 0}, "jobs must be a whole number"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_runs(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        compare(out=tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


def test_python_writes_the_report_and_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (result,) = compare(methods=["ncm"], out="~/runs", seeds=1, references=False, tasks=1)
    assert "| ncm | 1 |" in (tmp_path / "runs" / "table.md").read_text()
    folder = "~/runs/ncm,tasks=1/seed-0"
    assert Result.load(folder) == result
    with pytest.raises(ValueError, match="other settings"):
        run(method="slda", out=folder, tasks=1)
    assert not (tmp_path / "~").exists()


def test_a_run_from_before_the_taper_makes_room_for_a_tapered_one_and_is_reused(tmp_path):
    sweep = partial(compare, methods=["rationed-hat"], out=tmp_path, seeds=1, references=False, jobs=1)
    (older,) = sweep(**QUICK | {"tasks": 1})
    del older.settings["taper"]
    replace(older, seconds=[-1]).save(next(tmp_path.glob("*/seed-0")))
    tapered, untapered = sweep(taper=[True, False], **QUICK | {"tasks": 1})
    assert tapered.seconds != untapered.seconds == [-1]


def test_local_processes_give_the_serial_numbers_and_outlive_a_crash(serial, tmp_path):
    def crashing(**kwargs):
        os._exit(1)

    with pytest.raises(RunsFailedError) as failed:
        compare(methods=[crashing, "adahat", "ewc", Naive], out=tmp_path, jobs=2, **{**SWEEP, "seeds": 1})
    assert [folder.parent.name.split(",")[0] for folder in failed.value.failures] == ["crashing"]
    assert numbers(failed.value.results) == numbers(run for run in serial[1] if run.settings["seed"] == 0)


@pytest.fixture
def cluster(tmp_path):
    """A scheduler and two worker processes on loopback, which nothing restarts."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", processes=True
    ) as cluster:
        options = ["--nthreads=2", "--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, *options]
        (tmp_path / "elsewhere").mkdir()
        workers = [subprocess.Popen(command, cwd=tmp_path / "elsewhere") for _ in range(2)]
        try:
            cluster.wait_for_workers(2, timeout=120)
            yield cluster.scheduler_address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_dask_gives_the_serial_numbers_though_a_worker_is_killed(serial, cluster, tmp_path, monkeypatch):
    address, workers = cluster
    first_visit = tmp_path / "first visit"

    def die_once(strategy, **kwargs):
        with suppress(FileExistsError):
            first_visit.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)

    def doomed(**kwargs):
        plugin = SupervisedPlugin()
        plugin.after_training_exp = die_once
        return Naive(plugins=[plugin], **kwargs)

    monkeypatch.chdir(tmp_path)
    methods = {"adahat": "adahat", "ewc": "ewc", "Naive": doomed}
    results = compare(methods=methods, out="results", scheduler=address, **SWEEP)
    assert [worker.poll() for worker in workers].count(-signal.SIGKILL) == 1
    assert numbers(results) == numbers(load_results("results")) == numbers(serial[1])
    assert not list((tmp_path / "elsewhere").rglob("result.json"))
