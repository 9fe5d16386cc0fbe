"""Deterministic work is done once, within the cap, and what is kept never goes stale."""

import pickle
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets, with_task_labels
from avalanche.training import Naive
from PIL import Image
from scenes import build
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Grayscale, Resize, ToTensor

from adahat_avalanche import HAT, FastDataPlugin
from adahat_avalanche._internal.data import Caps, FastLoader, accelerate, batches
from tests.data.test_loader import dataset_of

BYTES = 12 * 3 * 4 * 4  # Of the twelve photos, once resized.


@pytest.fixture
def folder(photos):
    return ImageFolder(photos, Compose([Resize((4, 4)), ToTensor()]))


@pytest.fixture
def opened(folder, monkeypatch):
    """How often files were opened since the last call, but for the first and last, which serve as checks."""
    counts, stock = Counter(), Image.open
    monkeypatch.setattr(Image, "open", lambda file: counts.update([file.name]) or stock(file))

    def since():
        found = {counts[path] for path, _ in folder.samples[1:-1]}
        counts.clear()
        return found

    return since


def epochs(loader, count):
    return [list(loader) for _ in range(count)]


def strategy_and_benchmark(kind, folder, test=None, **settings):
    train, test = ([dataset_of(each)] for each in (folder, test or folder))
    net = nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.ReLU(), nn.Linear(8, 2))
    benchmark = with_task_labels(benchmark_from_datasets(train=train, test=test))
    return build(kind, net, **{"train_mb_size": 4, "train_epochs": 3} | settings), benchmark


def test_files_are_opened_once_for_as_long_as_the_loader_lives(folder, opened):
    epochs(batches(folder, 5, shuffle=True), 3)
    assert opened() == {1}
    epochs(batches(folder, 5), 1)
    assert opened() == {1}


def test_one_cap_holds_for_all_loaders(folder, opened):
    first = accelerate(DataLoader(folder, 5), Caps(host=2 * BYTES - 1))
    other = ImageFolder(folder.root, folder.transform)
    epochs(first, 2)
    assert opened() == {1}
    epochs(second := accelerate(DataLoader(other, 5), Caps(host=2 * BYTES - 1)), 2)
    assert opened() == {2}
    del first
    epochs(second, 2)
    assert opened() == {1}


def test_what_does_not_fit_is_left_to_the_loaders_workers(folder):
    stock = DataLoader(folder, 5, num_workers=1)
    assert accelerate(stock, Caps(host=BYTES - 1)) is stock
    assert isinstance(accelerate(stock, Caps(host=BYTES)), FastLoader)


def test_a_changed_transform_shows_in_the_next_epoch_and_frees_the_room(
    folder, opened, assert_fast_and_exact
):
    loader = accelerate(DataLoader(folder, 5), Caps(host=BYTES))
    assert_fast_and_exact(loader)
    folder.transform.transforms[0].size = (2, 8)
    assert_fast_and_exact(loader)
    folder.transform.transforms[0] = Resize((2, 8), Image.NEAREST)
    opened()
    epochs(loader, 2)
    assert opened() == {1}
    assert_fast_and_exact(loader)


def test_a_changed_file_shows_in_the_next_epoch(folder, assert_fast_and_exact):
    assert_fast_and_exact(loader := batches(folder, 5))
    Image.new("RGB", (9, 9), "red").save(folder.samples[3][0])
    folder.samples[5] = folder.samples[8]
    assert_fast_and_exact(loader)


@pytest.mark.parametrize(
    "hold", [TensorDataset, lambda x, y: list(zip(x, y, strict=True))], ids=["tensor", "list"]
)
def test_changed_values_show_in_the_next_epoch(hold, assert_fast_and_exact):
    x = torch.rand(9, 1, 4, 4)
    loader = batches(dataset_of(hold(x, torch.arange(9)), transform=Resize(3), targets=range(9)), 4)
    assert_fast_and_exact(loader)
    x.numpy()[5] *= -1
    for tensor in next(iter(loader)):
        tensor += 1
    assert_fast_and_exact(loader)


def test_a_changed_palette_shows_in_the_next_epoch(assert_fast_and_exact):
    pictures = [Image.effect_noise((6, 6), 50).convert("P") for _ in range(4)]
    transform = Compose([Grayscale(), Resize(3), ToTensor()])
    loader = batches(
        dataset_of([(picture, 0) for picture in pictures], transform=transform, targets=[0] * 4), 4
    )
    assert_fast_and_exact(loader)
    pictures[2].putpalette(pictures[2].getpalette()[::-1])
    assert_fast_and_exact(loader)


def test_views_of_one_tensor_are_kept_apart(assert_fast_and_exact):
    x, y = torch.rand(8, 1, 4, 4), torch.arange(8)
    joined = ConcatDataset([TensorDataset(x, y), TensorDataset(x[::2], y[::2])])
    assert_fast_and_exact(batches(dataset_of(joined, transform=Resize(3)), 5, shuffle=True))


def test_a_copy_of_a_loader_takes_no_pictures_along(folder):
    folder.transform.transforms[0].size = (64, 64)
    epochs(loader := batches(folder, 5), 1)
    assert len(pickle.dumps(loader)) < 3 * 64 * 64
    torch.testing.assert_close(list(pickle.loads(pickle.dumps(loader))), list(loader))


def test_each_call_of_train_opens_a_file_once(folder, monkeypatch):
    """The examples that describe the task at its end come from what was kept, too."""
    folder.samples, folder.targets = 25 * folder.samples, 25 * folder.targets
    strategy, benchmark = strategy_and_benchmark(HAT, folder, train_mb_size=10)
    for _ in range(2):
        monkeypatch.setattr(Image, "open", spy := Mock(wraps=Image.open))
        strategy.train(benchmark.train_stream[0])
        assert 300 <= spy.call_count < 400  # A few more, to try the network and check each loader.


def test_periodic_evaluation_opens_a_file_once_and_later_ones_keep_nothing(folder, opened):
    other = TensorDataset(torch.rand(8, 3, 4, 4), torch.arange(8) % 2)
    strategy, benchmark = strategy_and_benchmark(
        Naive, other, folder, eval_every=1, plugins=[FastDataPlugin()]
    )
    opened()
    strategy.train(benchmark.train_stream[0], eval_streams=[benchmark.test_stream])
    assert opened() == {2}  # Before the experience, and within it.
    for _ in range(3):
        strategy.eval(benchmark.test_stream)
    assert opened() == {3}


def test_a_plugin_of_ones_own_sets_the_cap(folder, opened):
    plugins = [FastDataPlugin(), FastDataPlugin(memory=0)]
    strategy, benchmark = strategy_and_benchmark(Naive, folder, plugins=plugins)
    opened()
    strategy.train(benchmark.train_stream[0])
    assert opened() == {3}
    with pytest.raises(ValueError, match="device_memory must be"):
        FastDataPlugin(device_memory="1 GB")
