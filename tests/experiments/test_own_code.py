import os
import pickle
import sys
from pathlib import Path

import pytest
from experiments.running.test_runs import interrupt

from adahat_avalanche import compare, load_results, run
from adahat_avalanche._internal.experiments import own_code
from adahat_avalanche._internal.experiments.running.jobs import Job, find_benchmark, find_method
from adahat_avalanche._internal.experiments.running.runs import execute
from adahat_avalanche.cli import main

MINE = """
from avalanche.training import Naive
from my_layers import narrow

from adahat_avalanche import Benchmark, permuted_digits

def tasks(count, seed):
    return permuted_digits(count, seed)

def slowed(*, optimizer, factor=0.5, **arguments):
    optimizer.param_groups[0]["lr"] *= factor
    return Naive(optimizer=optimizer, **arguments)

def rigid(model, optimizer, criterion):
    return Naive(model=model, optimizer=optimizer, criterion=criterion)

def forgetful(**arguments):
    Naive(**arguments)

DIGITS = Benchmark("my/digits", tasks, "unused", {"tasks": 1, "batch_size": 512})
built = narrow()
"""
LAYERS = """
from torch import nn

def narrow():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3), nn.Linear(3, 10))
"""
COMMAND = "run --benchmark mine:DIGITS --method mine.py:slowed --network mine:narrow --set factor=2"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "my_layers.py").write_text(LAYERS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget_project()


def forget_project():
    for name in ("mine", "my_layers"):
        sys.modules.pop(name, None)


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))
    forget_project()


def test_all_three_come_from_the_current_folder():
    assert main(COMMAND.split()) == 0
    (result,) = load_results("runs/my_digits")
    assert {"method": "mine:slowed", "network": "mine:narrow", "factor": 2}.items() < result.settings.items()
    assert result.model_bytes[0] < 1000


@pytest.mark.parametrize("folder", ["./", "code/", "{here}/code/", "~/code/"])
def test_a_file_is_named_by_any_path(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    if "code" in folder:
        os.mkdir("code")
        for name in ("mine.py", "my_layers.py"):
            os.rename(name, f"code/{name}")
    method = folder.format(here=tmp_path) + "mine.py:slowed"
    assert main(["run", "--method", method, "--tasks", "1", "--epochs", "1"]) == 0
    assert [result.method for result in load_results("runs")] == ["mine:slowed"]


@pytest.mark.parametrize(
    ("file", "old", "new"), [("mine.py", "*= factor", "/= factor / 2"), ("my_layers.py", "3", "12")]
)
def test_a_run_is_not_reused_after_a_change_to_its_code(file, old, new):
    def again():
        options = {"seeds": 1, "references": False, "report": False, "jobs": 1, "tasks": 1, "epochs": 1}
        return compare(methods=["mine:slowed", "finetuning"], out="out", **options)

    first = again()
    edit(file, "def ", "# A comment changes nothing.\ndef ")
    assert again() == first
    edit(file, old, new)
    with pytest.raises(ValueError, match=f"before a change to {file}. Delete"):
        again()
    (note,) = Path("out").rglob("sources.json")  # The baseline's run does not depend on the user's code.
    note.unlink()
    assert again() == first
    edit(file, new, old)
    with pytest.raises(ValueError, match="before a change"):
        again()


def test_an_interrupted_run_does_not_go_on_after_a_change(monkeypatch):
    settings = {"network": "mine:narrow", "tasks": 3, "out": "out"}
    interrupt(monkeypatch, "mine:DIGITS", "finetuning", **settings)
    edit("my_layers.py", "3", "12")
    with pytest.raises(ValueError, match=r"before a change to my_layers\.py"):
        run("mine:DIGITS", "finetuning", **settings)


def checksums(benchmark="permuted-digits", method="hat", **settings):
    return Job.of(find_benchmark(benchmark), *find_method(method)).changed(settings).checksums


def test_code_that_is_edited_but_not_reloaded_is_still_the_old_code():
    before = checksums(method="mine:slowed")
    Path("my_layers.py").write_text("narrow = list")
    assert checksums(method="mine:slowed") == before
    forget_project()
    assert checksums(method="mine:slowed") != before


def test_imports_are_followed_into_packages_and_functions():
    os.mkdir("kit")
    for name, code in {"__init__": "", "a": "from . import b", "b": "", "unused": ""}.items():
        Path(f"kit/{name}.py").write_text(code)
    edit("mine.py", "    return Naive", "    import kit.a\n    return Naive")
    expected = {"mine.py", "my_layers.py", "kit/__init__.py", "kit/a.py", "kit/b.py"}
    assert checksums(method="mine:slowed").keys() == expected


def test_a_benchmark_of_a_librarys_functions_still_depends_on_its_file():
    edit("mine.py", '"my/digits", tasks', '"my/digits", permuted_digits')
    assert "mine.py" in checksums("mine:DIGITS")


def test_a_run_depends_on_the_files_of_a_local_model():
    os.mkdir("model")
    Path("model/model.safetensors").write_bytes(b"one")
    before = checksums(network="model")
    Path("model/model.safetensors").write_bytes(b"other")
    assert checksums(network="model") != before


def test_a_job_takes_its_code_to_a_worker_that_lacks_the_files():
    job = Job.of(find_benchmark("mine:DIGITS"), *find_method("mine:slowed"))
    job = job.changed({"network": "my_layers:narrow"})
    sent, expected = own_code.pickled(job), execute(job, None)
    forget_project()
    for name in ("mine.py", "my_layers.py"):
        os.remove(name)
    assert execute(pickle.loads(sent), None).accuracy == expected.accuracy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "yours:slowed"}, "Cannot import yours:slowed"),
        ({"method": "code/mine.py:slowed"}, "no file code/mine.py"),
        ({"method": "mine:rigid"}, "does not take train_mb_size, .* End its parameters with"),
        ({"method": "mine:forgetful"}, "returned NoneType"),
        ({"method": "mine:fast"}, "mine.py has no fast"),
        ({"method": "mine:DIGITS"}, "that builds a strategy"),
        ({"benchmark": "mine:tasks"}, "Wrap an Avalanche benchmark"),
        ({"network": "mine:built"}, "that returns a fresh network"),
        ({"network": "mine:tasks"}, "mine:tasks needs count, seed"),
    ],
)
def test_a_wrong_name_is_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        run(**arguments)
