import json

import pytest

from adahat_avalanche import Result, load_results
from adahat_avalanche._internal.experiments.results import group_by_variant

# Files like this one must stay readable for good.
VERSION_1 = """{
  "format_version": 1,
  "settings": {"benchmark": "b", "method": "hat", "seed": 0, "tasks": 2},
  "versions": {"torch": "2.6.0"},
  "threads": 1,
  "accuracy": [[0.9], [0.9, 0.8]],
  "seconds": [1.5, 1.25],
  "steps": [4, 8],
  "masks": [{"gate": "100"}, {"gate": "001"}],
  "rates": {"weight": [[0.0, 1.0]]},
  "capacity": [[4, 1.0], [8, 0.5]]
}
"""


def result(method="hat", accuracy=((0.9,), (0.9, 0.8)), **settings):
    settings = {"benchmark": "b", "method": method, "seed": 0, "tasks": 2, **settings}
    return Result(settings, accuracy=[list(row) for row in accuracy])


def test_a_version_1_file_is_read_whole_and_gains_only_its_scenario(tmp_path):
    (tmp_path / "result.json").write_text(VERSION_1)
    stored = Result.load(tmp_path)
    assert stored.finished
    assert stored.cumulative_masks()["gate"].tolist() == [[True, False, False], [True, False, True]]
    stored.save(tmp_path / "copy")
    assert (tmp_path / "copy" / "result.json").read_text() == VERSION_1.replace(
        "2},", '2, "scenario": "task"},'
    )


def test_a_field_from_a_later_release_is_passed_over(tmp_path):
    (tmp_path / "result.json").write_text(json.dumps({**json.loads(VERSION_1), "energy": 3}))
    assert Result.load(tmp_path).accuracy == [[0.9], [0.9, 0.8]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1[:90], "damaged"),
        ("[]", "damaged"),
        (VERSION_1.replace('"method": "hat", ', ""), "damaged"),
        (VERSION_1.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
        (VERSION_1.replace('"format_version": 1', '"format_version": "1"'), "damaged"),
        (VERSION_1.replace("[[0.9]", "[[90]"), "fractions from 0 to 1"),
        (VERSION_1.replace("[[0.9]", "[[null]"), "damaged"),
        (VERSION_1.replace("[[0.9]", "[[0.9, 0.1]"), "Row 0"),
        (VERSION_1.replace("[[4, 1.0], [8, 0.5]]", "null"), "capacity must be"),
    ],
    ids=["cut short", "another program's", "no method", "newer", "text", "percent", "gap", "square", "null"],
)
def test_an_unreadable_file_is_named(tmp_path, text, message):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(ValueError, match=rf"result\.json .*{message}"):
        load_results(tmp_path)


def test_a_run_that_is_stored_twice_counts_once(tmp_path):
    for folder, seed in [("a", 0), ("b", 0), ("c", 1)]:
        result(seed=seed).save(tmp_path / folder)
    assert [run.settings["seed"] for run in load_results(tmp_path)] == [0, 1]


def test_finished_runs_are_loaded_with_the_references_of_their_own_seed(tmp_path):
    result(seed=0).save(tmp_path / "a")
    result(seed=1).save(tmp_path / "b")
    result(seed=2, accuracy=[[0.9]]).save(tmp_path / "unfinished")
    result("joint", [[0.7, 0.6]], seed=1).save(tmp_path / "joint")
    assert [run.references for run in load_results(tmp_path)] == [{}, {"joint": [0.7, 0.6]}]


def test_a_run_from_before_a_setting_is_told_from_those_that_change_it(tmp_path):
    for folder, settings in enumerate([{}, {"network": None}, {"network": "big"}]):
        result(**settings).save(tmp_path / str(folder))
    groups = group_by_variant(load_results(tmp_path))
    assert {label: len(runs) for label, runs in groups.items()} == {
        "hat network=None": 1,
        "hat network=big": 1,
    }


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no finished run"):
        load_results(tmp_path)


def test_labels_name_only_what_tells_variants_apart():
    sweep = [result("adahat", alpha=alpha, seed=seed) for alpha in (1e-6, 1e-7) for seed in (0, 1)]
    groups = group_by_variant([result("mine", alpha=1), result("hat"), *sweep])
    sizes = [(label, len(runs)) for label, runs in groups.items()]
    assert sizes == [("adahat alpha=1e-07", 2), ("adahat alpha=1e-06", 2), ("hat", 1), ("mine", 1)]
