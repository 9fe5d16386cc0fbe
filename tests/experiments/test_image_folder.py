import numpy as np
import pytest
from PIL import Image

from adahat_avalanche import Result
from adahat_avalanche._internal.experiments.running.jobs import find_benchmark
from adahat_avalanche.cli import main


def fill(folder, classes=5, images=5, seed=0):
    """Class `n` is noise around the level 50 n."""
    generator = np.random.default_rng(seed)
    for label in range(classes):
        (folder / f"class {label}").mkdir(parents=True, exist_ok=True)
        for number in range(images):
            pixels = generator.integers(50 * label, 50 * label + 9, (12, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"class {label}" / f"{number}.png")
    return folder


def contents(stream):
    return [sorted((int(x.mean() * 255 / 50), int(y), task) for x, y, task in e.dataset) for e in stream]


def test_the_classes_are_divided_among_the_tasks_and_a_fifth_is_tested_on(tmp_path):
    benchmark = find_benchmark(fill(tmp_path))
    tasks = benchmark.scenario(benchmark.settings["tasks"], 0)
    expected = [[(0, 0, 0), (1, 1, 0), (2, 2, 0)], [(3, 0, 1), (4, 1, 1)]]
    assert contents(tasks.test_stream) == expected
    assert contents(tasks.train_stream) == [sorted(4 * task) for task in expected]
    with pytest.raises(ValueError, match="tasks to at most 2"):
        benchmark.scenario(3, 0)


def test_a_folders_own_test_split_is_used(tmp_path):
    fill(tmp_path / "train", classes=2, images=3)
    fill(tmp_path / "test", classes=2, images=2, seed=1)
    tasks = find_benchmark(tmp_path).scenario(1, 0)
    assert [len(stream[0].dataset) for stream in (tasks.train_stream, tasks.test_stream)] == [6, 4]


def test_its_name_follows_its_pictures_and_not_its_place(tmp_path):
    here, there, other = (fill(tmp_path / place / "pets", seed=int(place == "c")) for place in "abc")
    assert find_benchmark(here).name == find_benchmark(there).name != find_benchmark(other).name


def test_pictures_that_change_under_their_names_are_read_again(tmp_path):
    def first_picture(seed):
        tasks = find_benchmark(fill(tmp_path / "train", classes=2, seed=seed).parent).scenario(1, 0)
        return tasks.train_stream[0].dataset[0][0]

    fill(tmp_path / "test", classes=2, seed=2)
    assert not first_picture(seed=0).equal(first_picture(seed=1))


def test_a_class_with_nothing_to_test_on_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"no image to test on for .*class 0"):
        find_benchmark(fill(tmp_path, images=4))


def test_the_command_takes_it(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path / "pets").parent)
    monkeypatch.syspath_prepend(tmp_path)
    network = "torchvision.models:shufflenet_v2_x0_5"
    assert main(["run", "--benchmark", "pets", "--method", "ncm", "--network", network]) == 0
    (folder,) = tmp_path.glob("runs/pets-*/ncm*/seed-0")
    assert Result.load(folder).finished
