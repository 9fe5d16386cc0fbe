"""`scenario`: the same benchmark with task labels, or as domains or classes without them."""

import pytest
from scenes import benchmark_of, blobs, mlp

from adahat_avalanche import Benchmark, Result, compare, run
from adahat_avalanche._internal.data import FastLoader, batches
from adahat_avalanche._internal.experiments.running.scenarios import without_task_labels

TASKS = benchmark_of([blobs(0, (7, 3)), blobs(1, (0, 1, 2)), blobs(2, (3, 9))])
BLOBS = Benchmark("blobs", lambda *_: TASKS, mlp, {"tasks": 3, "epochs": 8, "batch_size": 8, "lr": 0.01})


@pytest.mark.parametrize(
    ("scenario", "first_labels"),
    [("domain", [[1, 0, 1], [0, 1, 2], [0, 1, 0]]), ("class", [[1, 0, 1], [2, 3, 4], [5, 6, 5]])],
)
def test_classes_are_counted_anew_or_on_and_task_labels_go(scenario, first_labels):
    relabelled = without_task_labels(TASKS, scenario)
    for stream in (relabelled.train_stream, relabelled.test_stream):
        loaders = [batches(experience.dataset, 3) for experience in stream]
        assert all(isinstance(loader, FastLoader) for loader in loaders)
        assert [next(iter(loader))[1].tolist() for loader in loaders] == first_labels
        assert [list(experience.dataset.targets)[:3] for experience in stream] == first_labels
        assert {label for experience in stream for label in experience.dataset.targets_task_labels} == {0}


def test_with_new_classes_ours_keep_the_first_task_and_finetuning_does_not(tmp_path):
    methods = ["rationed-hat", "finetuning", "ewc", "lwf", "replay"]
    results = compare(BLOBS, methods, out=tmp_path, seeds=1, jobs=1, report=False, scenario="class")
    first_task = {result.method: result.accuracy[-1][0] for result in results}
    assert min(first_task["rationed-hat"], first_task["replay"]) > 0.95
    assert first_task["finetuning"] < 0.6
    assert results[0].references["random"] == pytest.approx([24 / 144, 16 / 144, 24 / 144])


def test_diagnostics_work_without_task_labels_and_change_nothing():
    plain, diagnosed = (run(BLOBS, "hat", scenario="domain", epochs=2, diagnose=d) for d in (False, True))
    assert plain.accuracy == diagnosed.accuracy
    assert len(diagnosed.diagnostics.linear_probe) == 3


def test_a_run_that_was_stored_without_a_scenario_is_reused_as_one_with_task_labels(tmp_path):
    stored = run(BLOBS, "hat", epochs=1)
    del stored.settings["scenario"]
    stored.seconds = [-1]
    stored.save(tmp_path)
    assert Result.load(tmp_path).settings["scenario"] == "task"
    assert run(BLOBS, "hat", epochs=1, out=tmp_path).seconds == [-1]
    with pytest.raises(ValueError, match="scenario=task, not class"):
        run(BLOBS, "hat", epochs=1, out=tmp_path, scenario="class")
