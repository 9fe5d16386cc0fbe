import shutil
from itertools import product

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from adahat_avalanche import ImageModel

TINY = "test_resnet.r160_in1k"


def cache_weights(tmp_path, backbone):
    """Put random weights where a download would leave the pretrained ones."""
    cached = tmp_path / "hub" / f"models--timm--{backbone}"
    (cached / "refs").mkdir(parents=True)
    (cached / "refs/main").write_text("0" * 40)
    (snapshot := cached / "snapshots" / ("0" * 40)).mkdir(parents=True)
    save_file(weights := timm.create_model(backbone).state_dict(), snapshot / "model.safetensors")
    return weights


def is_right(rows):
    return bool(rows) and all(path.split("/")[-3:-1] == [task, name] for path, task, name, _ in rows)


def test_predict_tells_task_and_class_and_a_tasks_lines_do_not_depend_on_who_names_it(
    adahat, model, tmp_path
):
    inferred = adahat("predict", model, tmp_path / "warm", tmp_path / "cool")
    assert len(inferred.rows) == 50
    assert is_right(inferred.rows)
    assert adahat("predict", model, tmp_path / "cool", "--task=cool").rows == inferred.rows[30:]


@pytest.mark.parametrize(("kept", "other"), [("warm", "cool"), ("cool", "warm")])
def test_an_untouched_task_keeps_its_bits(kept, other, adahat, model, tmp_path, paint):
    def predictions():
        return list(ImageModel.open(model).predict(sorted(tmp_path.glob("cool/*/*")), kept))

    before = predictions()
    wide = paint(tmp_path / "wide", "red", "orange", "yellow", "blue", "cyan", "apple", count=10)
    for command in (
        ["learn", model, wide, "--task", other, "--continue", "--steps=4"],
        ["forget", model, other],
        ["learn", model, wide, "--task=new", "--steps=4"],
    ):
        assert adahat(*command).status == 0
        assert predictions() == before


def test_a_continued_task_gains_a_class_and_the_old_ones_keep_their_places(adahat, model, tmp_path, paint):
    images = paint(tmp_path / "cool", "apple", count=1)
    assert "give --continue" in adahat("learn", model, images, "--task=cool").err
    assert "no task 'col' to continue" in adahat("learn", model, images, "--task=col", "--continue").err
    learned = adahat("learn", model, images, "--task=cool", "--continue", "--steps=40")
    assert "100.0% (4 of 4), in 2 of 3 classes\nNot scored, with no image to hold out: apple" in learned.out
    assert "Training: 40 of 40" in learned.err
    assert ImageModel.open(model).tasks["cool"].classes == ["blue", "cyan", "apple"]
    assert is_right(adahat("predict", model, images, "--task=cool").rows)


def test_forgetting_frees_capacity_and_leaves_no_name(adahat, model, tmp_path):
    def free():
        return float(adahat("show", model).out.split("Capacity left: ")[1].split("%")[0])

    shutil.copy(model / "model.adahat", model / ".model.adahat.1.partial")  # As a killed writer leaves it.
    before = free()
    assert adahat("forget", model, "cool").status == 0
    assert before < free() < 100
    stored = b"".join(file.read_bytes() for file in model.iterdir())
    assert [name for name in (b'"warm"', b'"cool"', b'"cyan"') if name in stored] == [b'"warm"']
    assert "Its tasks are ['warm']" in adahat("forget", model, "cool").err

    adahat("forget", model, "warm")
    assert free() == 100
    assert "no task left" in adahat("predict", model, tmp_path / "cool").err
    adahat("learn", model, tmp_path / "cool", "--task=cool", "--steps=40")
    assert is_right(adahat("predict", model, tmp_path / "cool").rows)


def test_names_are_printed_as_data_and_found_in_either_spelling(adahat, model, tmp_path):
    images = tmp_path / "cool"
    (images / "blue").rename(images / "[bold]猫 :cat:\x1b[2J\t")
    (images / "cyan").rename(images / "cre\u0300me")
    assert adahat("learn", model, images, "--task=[red]cafe\u0301", "--steps=20").status == 0
    names = {"[bold]猫 :cat:\\x1b[2J\\t", "cr\u00e8me"}
    assert all(name in adahat("show", model).out for name in [*names, "[red]caf\u00e9"])
    rows = adahat("predict", model, images, "--task=[red]caf\u00e9").rows
    assert {name for _, _, name, _ in rows} == names
    assert "--continue" in adahat("learn", model, images, "--task=[red]caf\u00e9").err
    assert adahat("forget", model, "[red]cafe\u0301").status == 0


def test_the_first_task_sets_the_models_settings(adahat, model, tmp_path, paint):
    assert "first task, to 16" in adahat("learn", model, tmp_path / "cool", "--task=x", "--size=32").err
    photos = paint(tmp_path / "photos", "red", "blue", count=1, side=200)
    assert "shrunk to this model's 16" in adahat("learn", model, photos, "--task=x", "--steps=2").err


def test_inferring_the_task_warns_of_one_with_far_fewer_images(adahat, model, tmp_path, paint):
    images = paint(tmp_path / "few", "red", "apple", count=1)
    adahat("learn", model, images, "--task=few", "--steps=2")
    assert "['few'] learned from few images" in adahat("predict", model, images).err
    assert adahat("predict", model, images, "--task=few").err == ""


def test_by_default_many_classes_of_one_image_are_learned(adahat, tmp_path):
    for colour in product(range(0, 256, 51), repeat=3):
        (folder := tmp_path / "t" / str(colour)).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(folder / "a.png")
    cache_weights(tmp_path, TINY)
    adahat("learn", tmp_path / "model", tmp_path / "t", "--task=t", f"--backbone={TINY}", "--size=32")
    rows = adahat("predict", tmp_path / "model", tmp_path / "t", "--task=t").rows
    assert sum(is_right([row]) for row in rows) >= 0.9 * 216


def test_an_exported_task_gives_the_printed_probability(model, tmp_path):
    opened, path = ImageModel.open(model), tmp_path / "cool/cyan/0.png"
    (prediction,) = opened.predict([path], "cool")
    probabilities = opened.export("cool")(opened.preprocess(path)[None]).softmax(1)
    assert probabilities.shape == (1, 2)
    assert probabilities[0, 1].item() == pytest.approx(prediction.probability, abs=1e-5)


@pytest.mark.parametrize(("backbone", "size"), [(TINY, 64), ("test_vit.r160_in1k", 160)])
def test_a_pretrained_model_keeps_its_weights_and_needs_the_hub_once(backbone, size, adahat, tmp_path, paint):
    weights = cache_weights(tmp_path, backbone)
    model, images = tmp_path / "model", paint(tmp_path / "a", "red", "blue")
    assert (
        "no limit"
        in adahat("learn", model, images, "--task=a", f"--backbone=timm/{backbone}", "--steps=2").out
    )
    shutil.rmtree(tmp_path / "hub")
    before = adahat("predict", model, images, "--task=a").rows
    assert is_right(before)
    assert adahat("learn", model, images, "--task=b", "--steps=2").status == 0
    assert adahat("forget", model, "b").status == 0
    assert adahat("predict", model, images, "--task=a").rows == before
    opened = ImageModel.open(model)
    assert opened.catalog.size == size
    kernels = {name: kernel for name, kernel in opened.gated.net.named_parameters() if kernel.ndim == 4}
    assert {torch.equal(kernel, weights[name]) for name, kernel in kernels.items()} == {True}


def test_a_failed_download_names_the_offline_remedy(adahat, tmp_path, paint):
    failed = adahat("learn", tmp_path / "model", paint(tmp_path / "a", "red", "blue"), "--task=a")
    assert failed.status == 1
    assert "--backbone small" in failed.err.splitlines()[-1]
    assert not (tmp_path / "model").exists()


def test_a_pretrained_task_goes_on_without_its_earlier_images(adahat, tmp_path, paint):
    def learn(images, *options):
        return adahat("learn", model, images, "--task=a", "--validation=0", *options)

    cache_weights(tmp_path, TINY)
    model, images = tmp_path / "model", paint(tmp_path / "a", "red", "blue", "yellow", count=8)
    learn(images, f"--backbone={TINY}", "--size=32", "--steps=2")
    before = (model / "model.adahat").read_bytes()
    renamed = shutil.copytree(images / "red", tmp_path / "renamed/crimson").parent
    assert "learned as another class" in learn(renamed, "--continue").err
    assert "no new picture" in learn(paint(tmp_path / "fewer", "red", count=2), "--continue").err
    assert (model / "model.adahat").read_bytes() == before

    x = torch.randn(4, 3, 32, 32)
    logits = ImageModel.open(model).gated.for_task(0)(x)
    result = learn(paint(paint(tmp_path / "more", "red", count=1), "apple", count=8), "--continue")
    assert "statistics stand in" in result.err
    assert "4 classes from 32 images" in result.out
    torch.testing.assert_close(ImageModel.open(model).gated.for_task(0)(x)[:, :3], logits)
    paint(images, "apple", count=8)
    assert is_right(adahat("predict", model, images, "--task=a").rows)
    assert is_right(adahat("predict", model, images).rows)
    assert "statistics stand in" not in learn(images, "--continue", "--steps=2").err


def test_additions_too_few_for_the_head_are_named_and_keep_the_score(adahat, tmp_path, paint):
    cache_weights(tmp_path, TINY)
    model, images = tmp_path / "model", paint(tmp_path / "a", "red", "blue", count=15)
    first = adahat("learn", model, images, "--task=a", f"--backbone={TINY}", "--size=32", "--steps=2")
    more = paint(tmp_path / "more", "red", count=1, side=24)
    second = adahat("learn", model, more, "--task=a", "--continue", "--steps=2")
    assert "red gained too few pictures" in second.err
    assert "--steps is not used" in second.err
    assert "of 6)" in first.rows[1][0]
    assert second.rows[1] == first.rows[1]
