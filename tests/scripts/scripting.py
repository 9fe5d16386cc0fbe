"""A user's script in small form, and the checks that every such script must pass."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from avalanche.benchmarks import benchmark_from_datasets, with_task_labels
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.evaluation.metrics import loss_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from scenes import bits
from torch.utils.data import default_collate

from adahat_avalanche._internal.structure.calls import map_tensors, tensors_in

SIZE = 48


@dataclass
class Script:
    net: Callable
    examples: Callable  # From a task's number to its list of examples.
    overrides: dict = field(default_factory=dict)  # Of the strategy's class.
    collate: Callable = default_collate
    settings: dict = field(default_factory=dict)
    lr: float = 0.01
    slack: float = 0.15  # By how much its loss may exceed Naive's.

    def benchmark(self, labelled):
        datasets = []
        for task in range(2):
            torch.manual_seed(task)
            examples = self.examples(task)
            labels = DataAttribute(
                [task * labelled] * len(examples), "targets_task_labels", use_in_getitem=True
            )
            datasets.append(AvalancheDataset([examples], data_attributes=[labels], collate_fn=self.collate))
        return with_task_labels(benchmark_from_datasets(train=datasets, test=datasets))

    def strategy(self, kind, **settings):
        torch.manual_seed(0)
        net = self.net()
        return type("Scripted", (kind,), dict(self.overrides))(
            model=net,
            optimizer=torch.optim.Adam(net.parameters(), self.lr),
            evaluator=EvaluationPlugin(loss_metrics(stream=True), loggers=[]),
            **{"train_mb_size": 8, "eval_mb_size": 16, "train_epochs": 6} | self.settings | settings,
        )


def loss_on(strategy, experience):
    strategy.eval([experience])
    return strategy.evaluator.metrics[0].result()


def call_on(script, experience):
    """The arguments that the script gives its plain network for the experience's first batch."""
    calls = []
    strategy = script.strategy(Naive)
    strategy.model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    strategy.eval([experience])
    return calls[0]


@torch.no_grad()
def answer(model, call, **task):
    return [bits(tensor.flatten()) for tensor in tensors_in(model(*call[0], **call[1], **task))]


def check_beside_naive(script, kind, labelled, path, **settings):
    """It learns as Naive does, and keeps its first task, through a checkpoint and `for_task` too."""
    benchmark = script.benchmark(labelled)
    (first, second), tests = benchmark.train_stream, benchmark.test_stream
    naive, strategy, call = (
        script.strategy(Naive),
        script.strategy(kind, **settings),
        call_on(script, tests[0]),
    )
    naive.train(second)
    loss_on(strategy, tests[1])  # As `eval_every` does, before any task.
    strategy.train(first)
    kept = answer(strategy.model, call, task_labels=0)
    strategy.train(second)
    assert strategy.model.tasks == [0, 1]
    assert answer(strategy.model, call, task_labels=0) == kept
    assert answer(strategy.model, call, task_labels=1) != kept
    assert answer(strategy.model.for_task(0), call) == kept
    losses = [loss_on(strategy, test) for test in tests]
    naives = [loss_on(naive, test) for test in tests]
    assert losses[1] < naives[1] + script.slack, (losses, naives)
    assert losses[0] < naives[0], (losses, naives)
    strategy.save(path)
    loaded = script.strategy(kind)
    loaded.load(path)
    assert [loss_on(loaded, test) for test in tests] == losses
    return strategy


def moved(self):
    """An `_unpack_minibatch` for batches that hold more than tensors."""
    self.mbatch = map_tensors(lambda tensor: tensor.to(self.device), self.mbatch)


def points(task, classes=2):
    """Eight features around a centre for each class, with each task's in a region of its own."""
    y = torch.arange(SIZE) % classes
    return (1.5 * torch.randn(classes, 8))[y] + 0.3 * torch.randn(SIZE, 8) + 1 - 2 * task, y


def sentences(task, lengths=(3, 4, 5, 7, 8)):
    """Each class has five words of its own, and 0 is left for padding."""
    return [
        (1 + 10 * task + 5 * (i % 2) + torch.randint(5, (lengths[i % len(lengths)],)), i % 2)
        for i in range(SIZE)
    ]


def pairs(*columns):
    return list(zip(*columns, strict=True))
