"""Small benchmarks, networks and strategies for the tests."""

import torch
from avalanche.benchmarks import tensors_benchmark
from avalanche.core import SupervisedPlugin
from torch import nn

from adahat_avalanche import HAT, GatedStrategy
from adahat_avalanche._internal.methods import HardAttention

PROBE = torch.randn(6, 12, generator=torch.Generator().manual_seed(1))


def blobs(seed, classes=(0, 1, 2), size=48):
    """An easy task: twelve features, scattered around a centre for each class."""
    generator = torch.Generator().manual_seed(seed)
    centres = 2 * torch.randn(len(classes), 12, generator=generator)
    which = torch.arange(size) % len(classes)
    return centres[which] + torch.randn(size, 12, generator=generator) / 2, torch.tensor(classes)[which]


def benchmark_of(tasks=None, labels=None):
    tasks = tasks or [blobs(seed) for seed in range(len(labels or "abc"))]
    return tensors_benchmark(tasks, tasks, task_labels=labels or range(len(tasks)))


def mlp():
    return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 3))


def normed_mlp():
    first = [nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*first, nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 3))


def build(kind=HAT, net=None, optimizer=None, **settings):
    net = normed_mlp() if net is None else net
    optimizer = optimizer or torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.1)
    defaults = {"train_mb_size": 8, "train_epochs": 2, "evaluator": None}
    return kind(model=net, optimizer=optimizer, **defaults | settings)


class RandomGates(HardAttention):
    def __init__(self, share):
        self.s_max, self.share = 400.0, share

    def begin(self, task):
        return {
            "embedding": nn.Parameter(self.share - 1e-3 - torch.rand_like(super().begin(task)["embedding"]))
        }


def with_random_gates(model, x, share=0.5, classes=(0, 1, 2), label=0, plugins=()):
    """The model after a task that has this share of its units open, and whose one step changed no weight."""
    y = torch.tensor(classes)[torch.arange(len(x)) % len(classes)]
    settings = {"train_mb_size": len(x), "train_epochs": 1, "plugins": plugins}
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    strategy = build(GatedStrategy, model, optimizer, method=RandomGates(share), **settings)
    strategy.train(benchmark_of([(x, y)], [label]).train_stream)
    return strategy.model.eval()


@torch.no_grad()
def logits(strategy, task, x=PROBE):
    return strategy.model(x, task)


def bits(tensor):
    """For comparisons in which 0.0 is not -0.0."""
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()


def train_and_check_others_stay(strategy, stream, x=PROBE, **options):
    kept = {}
    for experience in stream:
        (task,) = set(experience.dataset.targets_task_labels)
        strategy.train(experience, **options)
        kept[task] = bits(logits(strategy, task, x))
        assert {other: bits(logits(strategy, other, x)) for other in kept} == kept


def accuracy(strategy, experience):
    x, y, tasks = torch.utils.data.default_collate(list(experience.dataset))
    return (logits(strategy, tasks, x).argmax(1) == y).float().mean().item()


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def copied_state(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def on(event, action):
    """A plugin that calls `action(strategy)` at one callback."""
    return type("On", (SupervisedPlugin,), {event: lambda self, strategy, **_: action(strategy)})()
