"""`--continue` changes nothing if an old class has too few images to keep it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from adahat_avalanche._internal.images.task_images import gather

FORMAT_1 = Path(__file__).parents[1] / "released/0.3-images"  # Its task cold had 5 blue and 5 cyan images.


@pytest.fixture
def refusal(adahat):
    def run(model, images, task):
        before = (model / "model.adahat").read_bytes()
        result = adahat("learn", model, images, f"--task={task}", "--continue", "--steps=2")
        assert result.status == 1
        assert "Nothing was changed. Add the earlier images" in result.err
        assert (model / "model.adahat").read_bytes() == before
        return result.err

    return run


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "no readable image of the classes ['cyan']"),
        ([], "no readable image of the classes ['cyan']"),
        (["damaged"], "no readable image of the classes ['cyan']"),
        ([0], "cyan has 1 and needs 8"),
        ([0] * 10, "cyan has 1 and needs 8"),
        ([0, *["damaged"] * 9], "cyan has 1 and needs 8"),
        (range(4), "cyan has 4 and needs 8"),
    ],
)
def test_an_old_class_with_too_few_images_is_refused(files, message, refusal, model, tmp_path, paint):
    images = paint(tmp_path / "cool", "apple", count=10)
    earlier = (images / "cyan").rename(tmp_path / "cyan")
    (earlier / "damaged.png").write_text("no picture")
    if files is not None:
        (images / "cyan").mkdir()
        for number, name in enumerate(files):
            shutil.copy(earlier / f"{name}.png", images / f"cyan/{number}.png")
    assert message in refusal(model, images, "cool")


def test_a_few_images_may_go_but_not_a_few_each_time(refusal, learn, tmp_path, paint):
    images = paint(tmp_path / "images", "red", "blue", count=20)
    learn(images, "--validation=0")
    for number in (0, 1):
        (images / f"red/{number}.png").unlink()
    assert learn(images, "--continue").task.trained_on == 38
    (images / "red/2.png").unlink()
    assert "red has 17 and needs 18" in refusal(tmp_path / "learned", images, "t")


def test_a_task_of_format_1_is_guarded_whatever_the_folders_total(refusal, adahat, tmp_path, paint):
    model = shutil.copytree(FORMAT_1, tmp_path / "model")
    images = paint(paint(tmp_path / "images", "blue", count=9), "cyan", count=1)
    message = refusal(model, images, "cold")
    assert "cyan has 1 and needs 4" in message
    assert "learn it anew" in message
    paint(images, "cyan", count=4)
    result = adahat("learn", model, images, "--task=cold", "--continue", "--steps=2")
    assert result.status == 0
    assert "may be among those scored" in result.err


def gathered(folder, earlier=None):
    return gather(folder, 0, 0, earlier, lambda _: None, lambda *_: lambda: None, can_extend=bool(earlier))


def test_adding_dark_pictures_keeps_the_depth_that_the_statistics_were_read_at(tmp_path):
    for folder, brightest in {"first/a": 60000, "first/b": 50000, "more/c": 4000}.items():
        (tmp_path / folder).mkdir(parents=True)
        pixels = np.linspace(0, brightest, 400).astype(np.uint16).reshape(20, 20)
        Image.fromarray(pixels).save(tmp_path / folder / "0.png")
    added = gathered(tmp_path / "more", gathered(tmp_path / "first").task)
    assert added.are_additions
    assert added.task.bits == 16


def test_as_many_other_pictures_are_added_to_the_earlier_ones(tmp_path, paint):
    first = gathered(paint(tmp_path / "first", "red", "blue")).task
    other = gathered(paint(tmp_path / "other", "red", "blue", side=24), first)
    assert other.are_additions
    assert set(first.fingerprints) < set(other.task.fingerprints)


def test_pictures_may_change_their_class_while_a_few_others_go(tmp_path, paint):
    first = gathered(images := paint(tmp_path / "images", "red", "blue", count=20)).task
    for number in range(3):
        (images / f"red/{number}.png").rename(images / f"blue/was-red-{number}.png")
    (images / "blue/0.png").unlink()
    paint(images / "red", "orange")
    assert not gathered(images, first).are_additions


def test_a_task_that_is_learned_anew_knows_only_the_pictures_in_its_folder(tmp_path, paint):
    first = gathered(images := paint(tmp_path / "images", "red", "blue", count=10)).task
    (images / "red/0.png").unlink()
    anew = gathered(images, first)
    assert not anew.are_additions
    assert len(anew.task.fingerprints) == 19
