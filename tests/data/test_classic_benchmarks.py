import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.classic import PermutedMNIST, RotatedMNIST, SplitCIFAR100, SplitMNIST
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from avalanche.benchmarks.utils import concat_datasets
from avalanche.benchmarks.utils.data_loader import ReplayDataLoader, TaskBalancedDataLoader
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import MNIST
from torchvision.transforms import v2

from adahat_avalanche._internal.data import FastLoader, accelerate, batches
from adahat_avalanche._internal.experiments.permuted_mnist import permuted_mnist


def datasets_of(benchmark):
    return [experience.dataset for experience in [*benchmark.train_stream, *benchmark.test_stream]]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (PermutedMNIST, {"return_task_id": True}),
        (PermutedMNIST, {"train_transform": None, "eval_transform": None}),
        (RotatedMNIST, {"return_task_id": True}),
        (SplitMNIST, {}),
        (SplitMNIST, {"return_task_id": True, "class_ids_from_zero_in_each_exp": True}),
        (SplitMNIST, {"class_ids_from_zero_from_first_exp": True}),
    ],
)
def test_mnist_benchmarks_give_the_stock_batches(make, options, mnist_root, assert_fast_and_exact):
    for dataset in datasets_of(make(2, seed=1, dataset_root=mnist_root, **options)):
        assert_fast_and_exact(batches(dataset, 16, shuffle=True))


def test_tasks_joined_for_joint_training_give_the_stock_batches(mnist_root, assert_fast_and_exact):
    benchmark = PermutedMNIST(3, return_task_id=True, seed=1, dataset_root=mnist_root)
    joined = concat_datasets([experience.dataset for experience in benchmark.train_stream])
    assert_fast_and_exact(accelerate(TaskBalancedDataLoader(joined, batch_size=16, shuffle=True)))


def test_torchvision_mnist_with_transforms_on_pil_images(mnist_root, assert_fast_and_exact):
    transform = transforms.Compose([PixelsPermutation(torch.randperm(784)), transforms.ToTensor()])
    train, test = (MNIST(mnist_root, train=train, transform=transform) for train in (True, False))
    for dataset in datasets_of(nc_benchmark(train, test, 2, task_labels=True, seed=0)):
        assert_fast_and_exact(batches(dataset, 16))


@pytest.mark.parametrize("from_zero", [False, True])
def test_split_cifar100_gives_the_stock_batches(from_zero, cifar_root, assert_fast_and_exact):
    benchmark = SplitCIFAR100(
        4, return_task_id=True, seed=0, class_ids_from_zero_in_each_exp=from_zero, dataset_root=cifar_root
    )
    assert_fast_and_exact(batches(benchmark.test_stream[1].dataset, 16))
    assert_fast_and_exact(batches(benchmark.train_stream[1].dataset.eval(), 16, shuffle=True))
    # One example at a time, even the random crops and flips are the same.
    assert_fast_and_exact(batches(benchmark.train_stream[1].dataset, 1, shuffle=True))


@pytest.mark.parametrize(
    "augment",
    [
        transforms.RandomCrop((24, 28)),
        transforms.RandomCrop(32),
        transforms.RandomCrop(32, padding=(1, 2, 3, 4), fill=77),
        transforms.RandomCrop(32, padding=4, padding_mode="reflect"),
        transforms.RandomCrop((32, 30), padding=(3, 0), padding_mode="symmetric"),
        transforms.RandomVerticalFlip(0.3),
        v2.RandomCrop((32, 28)),
        v2.RandomCrop(32, padding=(1, 2, 3, 4), padding_mode="edge"),
        v2.RandomHorizontalFlip(),
    ],
    ids=repr,
)
def test_other_crops_and_flips_are_torchvisions(augment, cifar_root, assert_fast_and_exact):
    transform = transforms.Compose([augment, transforms.ToTensor()])
    benchmark = SplitCIFAR100(5, seed=0, train_transform=transform, dataset_root=cifar_root)
    assert_fast_and_exact(batches(benchmark.train_stream[0].dataset, 1))


def test_a_seed_fixes_split_cifar100s_batches_by_tops_then_lefts_then_flips(cifar_root):
    """Stored results depend on this order of the draws."""
    dataset = SplitCIFAR100(4, seed=0, dataset_root=cifar_root).train_stream[0].dataset
    pad = transforms.Compose([transforms.Pad(4), transforms.ToTensor()])
    normalize = transforms.Normalize((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))
    loader = batches(dataset, 16)
    torch.manual_seed(0)
    actual = [x for x, *_ in loader]
    torch.manual_seed(0)
    for x, (padded, *_) in zip(
        actual,
        DataLoader(dataset.replace_current_transform_group(pad), 16, generator=torch.Generator()),
        strict=True,
    ):
        draws = torch.randint(9, (len(x),)), torch.randint(9, (len(x),)), torch.rand(len(x)) < 0.5
        for image, whole, top, left, is_flipped in zip(x, padded, *draws, strict=True):
            crop = normalize(whole[:, top : top + 32, left : left + 32])
            assert torch.equal(image, crop.flip(-1) if is_flipped else crop)


@pytest.mark.parametrize("balanced", [False, True])
def test_replay_gives_the_stock_batches_with_their_very_crops(balanced, cifar_root, assert_fast_and_exact):
    first, second, third, _ = SplitCIFAR100(
        4, return_task_id=True, seed=0, dataset_root=cifar_root
    ).train_stream
    memory = first.dataset.subset(range(5)).concat(second.dataset.subset(range(6)))
    options = {"batch_size": 16, "batch_size_mem": 5, "task_balanced_dataloader": balanced, "shuffle": True}
    assert_fast_and_exact(accelerate(ReplayDataLoader(third.dataset, memory, True, **options)))


def test_crops_and_flips_are_uniform_and_new_for_each_example_and_epoch(cifar_root):
    dataset = SplitCIFAR100(4, seed=0, dataset_root=cifar_root).train_stream[0].dataset
    black = transforms.Normalize((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))(torch.zeros(3, 1, 1))
    padded = black.repeat(1, 40, 40)
    padded[:, 4:36, 4:36] = dataset.eval()[0][0]
    crops = [padded[:, top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    views = [*crops, *(crop.flip(-1) for crop in crops)]
    number_of = {view.numpy().tobytes(): number for number, view in enumerate(views)}

    loader = batches(dataset.subset([0] * 1620), 1620)
    assert isinstance(loader, FastLoader)
    torch.manual_seed(0)
    first, second = (
        torch.tensor([number_of[image.numpy().tobytes()] for image in next(iter(loader))[0]])
        for _ in range(2)
    )
    assert (first == second).float().mean() < 0.03
    counts = torch.cat([first, second]).bincount(minlength=162)
    assert (
        (counts - 20) ** 2 / 20
    ).sum() < 222  # The 99.9% point of chi-squared with 161 degrees of freedom.


def test_the_built_in_permuted_mnist_is_avalanches(mnist_root):
    theirs = PermutedMNIST(14, return_task_id=True, seed=3, dataset_root=mnist_root)
    ours = permuted_mnist(14, 3, mnist_root)
    for stream in ("train", "test"):
        for built, stock in zip(ours.streams[stream], theirs.streams[stream], strict=True):
            for attribute in ("task_label", "classes_in_this_experience", "classes_seen_so_far"):
                assert getattr(built, attribute) == getattr(stock, attribute)
            assert list(built.dataset.targets) == list(stock.dataset.targets)
            for mode in ("train", "eval"):
                loaders = (DataLoader(getattr(each.dataset, mode)(), 1000) for each in (built, stock))
                torch.testing.assert_close(*map(list, loaders), rtol=0, atol=0)
            assert isinstance(batches(built.dataset, 8), FastLoader)
