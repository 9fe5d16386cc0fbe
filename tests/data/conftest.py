import pickle
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import CIFAR100

from adahat_avalanche._internal.data import FastLoader


@pytest.fixture(scope="session")
def mnist_root(tmp_path_factory):
    """Noise in MNIST's file format."""
    root = tmp_path_factory.mktemp("mnist")
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for prefix, size in [("train", 90), ("t10k", 40)]:
        images = rng.integers(0, 256, (size, 28, 28), np.uint8)
        labels = rng.permutation(np.arange(size) % 10).astype(np.uint8)
        header = struct.pack(">4i", 2051, size, 28, 28)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, size) + labels.tobytes())
    return root


@pytest.fixture
def cifar_root(tmp_path, monkeypatch):
    """Noise in CIFAR-100's file format, with torchvision's checksums turned off."""
    folder = tmp_path / CIFAR100.base_folder
    folder.mkdir()
    rng = np.random.default_rng(0)
    for name, size in [("train", 200), ("test", 100)]:
        images = rng.integers(0, 256, (size, 3 * 32 * 32), np.uint8)
        labels = rng.permutation(np.arange(size) % 100).tolist()
        (folder / name).write_bytes(pickle.dumps({"data": images, "fine_labels": labels}))
        monkeypatch.setattr(CIFAR100, f"{name}_list", [[name, None]])
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": [str(label) for label in range(100)]}))
    monkeypatch.setattr(CIFAR100, "meta", {**CIFAR100.meta, "md5": None})
    return tmp_path


@pytest.fixture
def photos(tmp_path):
    """A folder with two classes of six pictures, of two shapes."""
    rng = np.random.default_rng(0)
    for number in range(12):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        pixels = rng.integers(0, 256, (18, 14, 3) if number in (4, 7) else (12, 16, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:02}.{'jpg' if number % 3 else 'png'}")
    return tmp_path


@pytest.fixture(scope="session")
def assert_fast_and_exact():
    """Checks that a loader is a fast one, and gives what its stock loader gives from the same seed."""

    def check(loader):
        assert isinstance(loader, FastLoader)
        torch.manual_seed(0)
        expected = list(loader.stock), torch.rand(1)
        torch.manual_seed(0)
        actual = list(loader), torch.rand(1)
        assert len(loader) == len(actual[0])
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)

    return check
