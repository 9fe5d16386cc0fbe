from adahat_avalanche import load_results
from adahat_avalanche._internal.experiments.running.sweeps import plan
from benchmarks import reproduce


def test_every_experiment_names_methods_and_settings_that_exist():
    for parts in reproduce.EXPERIMENTS.values():
        for part in parts:
            jobs = plan(part.benchmark, part.methods, part.seeds, False, part.settings)
            assert {job.settings["method"] for job in jobs} == set(part.methods)


def test_a_run_that_two_experiments_share_is_trained_once(tmp_path, monkeypatch):
    def experiment(alphas):
        return [reproduce.Part("permuted-digits", ["adahat"], 1, {"tasks": 1, "epochs": 1, "alpha": alphas})]

    monkeypatch.setattr(reproduce, "RESULTS", tmp_path)
    monkeypatch.setattr(reproduce, "EXPERIMENTS", {"one": experiment(1e-6), "two": experiment([1e-6, 1e-7])})
    reproduce.reproduce("one", {}, jobs=1)
    (shared,) = load_results(tmp_path / "one")
    shared.seconds = [-1]
    shared.save(next(tmp_path.glob("one/*/seed-0")))

    reproduce.reproduce("two", {}, jobs=1)
    assert sorted(run.seconds == [-1] for run in load_results(tmp_path / "two")) == [False, True]
