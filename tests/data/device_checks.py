"""What must hold of the data path on any device."""

import torch
from avalanche.benchmarks import benchmark_from_datasets, with_task_labels
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from avalanche.benchmarks.utils.classification_dataset import _make_taskaware_classification_dataset
from avalanche.benchmarks.utils.data_loader import ReplayDataLoader
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import ReplayPlugin
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms as v1
from torchvision.transforms import v2

from adahat_avalanche import FastDataPlugin
from adahat_avalanche._internal.data import Caps, accelerate

NORMALIZE = v1.Normalize((0.5, 0.4, 0.3), (0.27, 0.26, 0.28))
PIPELINES = [
    [v1.RandomCrop(8, padding=2), v1.RandomHorizontalFlip(), v1.ToTensor(), NORMALIZE],
    [v1.ToTensor(), PixelsPermutation(torch.arange(192).flip(0)), NORMALIZE],
    [v1.RandomRotation((30, 30)), v1.Resize(6), v1.RandomCrop(8, 2, padding_mode="symmetric"), v1.ToTensor()],
    [
        v2.ToImage(),
        v2.RandomVerticalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.4], [0.3]),
    ],
]
BYTES = 24 * 3 * 8 * 8


class Uploads(TorchDispatchMode):
    """Counts the bytes of pictures that leave the host."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten._to_copy.default and args[0].is_cpu and not result.is_cpu:
            self.count += result.nbytes * (result.ndim > 1 and not result.is_floating_point())
        return result


def pictures(pipeline, task=0):
    pixels = torch.randint(256, (24, 8, 8, 3), dtype=torch.uint8).numpy()
    examples = [(Image.fromarray(each), number % 2) for number, each in enumerate(pixels)]
    return _make_taskaware_classification_dataset(
        examples, transform=v1.Compose(pipeline), targets=[0, 1] * 12, task_labels=task
    )


def epoch(loader, device):
    torch.default_generator.manual_seed(0)
    with loader.on(torch.device(device)):
        return list(loader)


def assert_same(actual, expected):
    torch.testing.assert_close([[t.cpu() for t in batch] for batch in actual], expected, rtol=0, atol=0)


def check_the_hosts_values_without_a_wait(device, never_waiting):
    for pipeline in PIPELINES:
        data, memory = pictures(pipeline), pictures(pipeline, 1).subset(range(7))
        for stock in DataLoader(data, 5, True), ReplayDataLoader(data, memory, True, 5, 3, shuffle=True):
            expected = epoch(accelerate(stock), "cpu")
            for caps in Caps(), Caps(device=0):
                loader = accelerate(stock, caps)
                with never_waiting():
                    both = [epoch(loader, device) for _ in range(2)]
                for actual in both:
                    assert {batch[0].device.type for batch in actual} == {device}
                    assert_same(actual, expected)


def check_what_fits_is_sent_once(device, never_waiting):
    for cap, sendings in (BYTES, 1), (BYTES - 1, 3):
        loader = accelerate(DataLoader(pictures(PIPELINES[0]), 5, True), Caps(device=cap))
        with Uploads() as uploads:
            for _ in range(3):
                epoch(loader, device)
        assert uploads.count == sendings * BYTES


def check_a_change_to_the_data_shows(device, never_waiting):
    x = torch.rand(12, 5)
    loader = accelerate(DataLoader(TensorDataset(x, torch.arange(12)), 4), Caps())
    epoch(loader, device)
    x.numpy()[7] += 1
    assert_same(epoch(loader, device), list(loader.stock))


class Record(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.inputs = []

    def before_forward(self, strategy, **kwargs):
        self.inputs.append([strategy.mb_x])

    before_eval_forward = before_forward

    def after_training_epoch(self, strategy, **kwargs):
        assert next(iter(strategy.dataloader))[0].is_cpu  # As a plugin that reads it expects.


def run(device, kind=Naive, **settings):
    """The inputs that the network gets in two tasks with replay, and the bytes sent in training on them."""
    torch.manual_seed(0)
    tasks = [pictures(PIPELINES[0], task) for task in range(2)]
    benchmark = with_task_labels(benchmark_from_datasets(train=tasks, test=tasks))
    net, record = nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), Record()
    strategy = kind(
        model=net,
        optimizer=torch.optim.SGD(net.parameters(), 0.01),
        criterion=nn.CrossEntropyLoss(),
        plugins=[FastDataPlugin(**settings), ReplayPlugin(6), record],
        **{"train_mb_size": 8, "eval_mb_size": 12, "train_epochs": 2, "evaluator": None, "device": device},
    )
    with Uploads() as uploads:
        strategy.train(list(benchmark.train_stream))
    strategy.eval(benchmark.test_stream)
    return record.inputs, uploads.count


def check_a_strategy_gets_the_hosts_batches(device, never_waiting):
    expected, _ = run("cpu")
    actual, sent = run(device)
    assert_same(actual, expected)
    assert sent == 2 * BYTES + BYTES // 4
    assert run(device, device_memory=0)[1] > 2 * sent


def check_a_strategy_that_unpacks_batches_itself_gets_them_on_the_host(device, never_waiting):
    class ThroughNumpy(Naive):
        def _unpack_minibatch(self):
            self.mbatch = [torch.from_numpy(each.numpy()).to(self.device) for each in self.mbatch]

    assert_same(run(device, ThroughNumpy)[0], run("cpu")[0])


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
