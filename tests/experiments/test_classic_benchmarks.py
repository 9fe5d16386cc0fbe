"""Avalanche's own loaders, on tiny stand-ins in each data set's format."""

import pickle
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import CIFAR10

from adahat_avalanche import run
from adahat_avalanche._internal.experiments.running.jobs import find_benchmark


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def grey(path, level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), (level,) * 3).save(path, "PNG")


def idx_files(root, _):
    """In every stand-in, a class's images are grey at the level of its number."""
    labels = np.arange(10, dtype=np.uint8)
    for folder in ("TensorMNIST", "MNIST", "FashionMNIST"):
        for part in ("train", "t10k"):
            images = struct.pack(">4i", 2051, 10, 28, 28) + labels.repeat(28 * 28).tobytes()
            write(root / folder / "raw" / f"{part}-images-idx3-ubyte", images)
            header = struct.pack(">2i", 2049, 10)
            write(root / folder / "raw" / f"{part}-labels-idx1-ubyte", header + labels.tobytes())


def cifar10(root, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    images = np.arange(10, dtype=np.uint8).repeat(3072).reshape(10, -1)
    batch = {"data": images, "labels": [*range(10)], "label_names": [*"abcdefghij"]}
    for name in [*dict(CIFAR10.train_list + CIFAR10.test_list), "batches.meta"]:
        write(root / CIFAR10.base_folder / name, pickle.dumps(batch))


def tiny_imagenet(root, _):
    root /= "tiny-imagenet-200"
    write(root / "wnids.txt", "".join(f"n{label}\n" for label in range(200)))
    write(root / "val/val_annotations.txt", "".join(f"{label}.JPEG\tn{label}\n" for label in range(200)))
    for label in range(200):
        grey(root / f"train/n{label}/images/0.JPEG", label)
        grey(root / f"val/images/{label}.JPEG", label)


def core50(root, _):
    for label in range(50):
        grey(root / f"core50_128x128/{label}.png", label)
    lists = {
        f"train_batch_0{place}": range(5 * place + 5 * bool(place), 5 * place + 10) for place in range(9)
    }
    for name, labels in (lists | {"test": range(50)}).items():
        lines = "".join(f"{label}.png {label}\n" for label in labels)
        write(root / f"batches_filelists/NC_inc/run0/{name}_filelist.txt", lines)
    for name, content in {"paths": [], "labels2names": {}}.items():
        write(root / f"{name}.pkl", pickle.dumps(content))
    for name in ("labels", "LUP"):
        write(root / f"{name}.pkl", pickle.dumps({"ni": [[[]] * 9]}))
    (root / "NIC_v2_79_cat").mkdir()


@pytest.mark.parametrize(
    ("name", "stand_in", "tasks", "second_task"),
    [
        ("rotated-mnist", idx_files, 10, range(10)),
        ("split-fashion-mnist", idx_files, 5, range(2, 4)),
        ("split-cifar10", cifar10, 5, range(2, 4)),
        ("split-tiny-imagenet", tiny_imagenet, 10, range(20, 40)),
        ("core50", core50, 9, range(10, 15)),
    ],
)
def test_a_task_has_its_own_classes_under_the_stated_normalisation(
    name, stand_in, tasks, second_task, tmp_path, monkeypatch
):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("The stand-in was not accepted."))
    stand_in(tmp_path, monkeypatch)
    benchmark = find_benchmark(name, tmp_path)
    scenario = benchmark.scenario(benchmark.settings["tasks"], 0)
    assert len(scenario.train_stream) == len(scenario.test_stream) == tasks
    mean, std = map(torch.tensor, benchmark.normalisation)
    for stream in (scenario.train_stream, scenario.test_stream):
        found = {
            (round(255 * float((x[:, 4:-3, 4:-3].amax((1, 2)) * std + mean).mean())), int(y), task)
            for x, y, task in stream[1].dataset.eval()
        }
        assert found == {(level, label, 1) for label, level in enumerate(second_task)}
    network = "torchvision.models:shufflenet_v2_x0_5" if isinstance(benchmark.network, str) else None
    assert run(benchmark, "ncm", tasks=1, network=network).finished
