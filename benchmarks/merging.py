"""Model merging on a pretrained ResNet-18, beside a linear probe and a fine-tuned copy for each task.

python benchmarks/merging.py [--validation] [--methods probe copies merging lora]

Five CIFAR-100 tasks of five classes, enlarged to 64 × 64. All but the probe train alike, with Adam at a
rate that falls along a cosine.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from avalanche.benchmarks import SplitCIFAR100, tensors_benchmark
from avalanche.training import Naive
from avalanche.training.plugins import LRSchedulerPlugin
from sklearn.linear_model import LogisticRegressionCV
from torch import Tensor, nn
from torch.nn.functional import interpolate

from adahat_avalanche import batches
from adahat_avalanche._internal.experiments.baselines import merging
from adahat_avalanche._internal.experiments.networks import MultiHeadNetwork

Data = tuple[Tensor, Tensor]
BATCH_SIZE, SIDE, LORA_RANK = 64, 64, 8
HEAD_LR = 1e-2


def resnet(classes: int) -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)


def load_tasks(count: int, validation: bool) -> list[tuple[Data, Data]]:
    def tensors(experience: Any) -> Data:
        x, y, _ = next(iter(batches(experience.dataset.eval(), len(experience.dataset))))
        return interpolate(x, size=SIDE, mode="bilinear"), y

    benchmark = SplitCIFAR100(
        20, return_task_id=True, fixed_class_order=list(range(100)), class_ids_from_zero_in_each_exp=True
    )
    train = [tensors(experience) for experience in benchmark.train_stream[:count]]
    if not validation:
        return list(zip(train, map(tensors, benchmark.test_stream[:count]), strict=True))
    held = torch.arange(len(train[0][1])) % 5 == 0
    return [((x[~held], y[~held]), (x[held], y[held])) for x, y in train]


@torch.no_grad()
def outputs(model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([model(part) for part in x.split(250)])


def accuracy(model: Callable[[Tensor], Tensor], data: Data) -> float:
    return (outputs(model, data[0]).argmax(1) == data[1]).float().mean().item()


def probe(tasks: list[tuple[Data, Data]], **unused: Any) -> list[float]:
    """Logistic regression to convergence on the frozen features, with a cross-validated penalty."""
    backbone = resnet(0).eval()
    scores = []
    for (x, y), (x_test, y_test) in tasks:
        classifier = LogisticRegressionCV(Cs=[1e-3, 1e-2, 1e-1, 1], cv=3, max_iter=1000)
        scores.append(classifier.fit(outputs(backbone, x), y).score(outputs(backbone, x_test), y_test))
    return scores


def trained(
    kind: Any, net: nn.Module, tasks: list[tuple[Data, Data]], lr: float, epochs: int, **settings: Any
) -> nn.Module:
    groups: list[dict[str, Any]] = [{"params": net.parameters()}]
    if isinstance(net, MultiHeadNetwork):
        # Merging keeps a head whole and dilutes the rest, so the head must not lean on a fast backbone.
        groups = [
            {"params": net.backbone.parameters()},
            {"params": net.classifier.parameters(), "lr": HEAD_LR},
        ]
    optimizer = torch.optim.Adam(groups, lr, fused=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(
        optimizer, epochs * (len(tasks[0][0][1]) // BATCH_SIZE)
    )
    settings |= {"train_mb_size": BATCH_SIZE, "train_epochs": epochs, "evaluator": None}
    plugins = [LRSchedulerPlugin(cosine, step_granularity="iteration")]
    strategy = kind(model=net, optimizer=optimizer, plugins=plugins, **settings)
    train, test = zip(*tasks, strict=True)
    strategy.train(tensors_benchmark(train, test, task_labels=range(len(tasks))).train_stream, drop_last=True)
    return strategy.model.eval()


def task_accuracies(model: nn.Module, tasks: list[tuple[Data, Data]]) -> list[float]:
    return [accuracy(lambda x, task=task: model(x, task), test) for task, (_, test) in enumerate(tasks)]


def copies(tasks: list[tuple[Data, Data]], **training: Any) -> list[float]:
    return [accuracy(trained(Naive, resnet(5), [task], **training), task[1]) for task in tasks]


def merged(tasks: list[tuple[Data, Data]], **training: Any) -> list[float]:
    net = MultiHeadNetwork(resnet(5).to(memory_format=torch.channels_last))  # Which convolves faster.
    return task_accuracies(trained(merging, net, tasks, criterion=nn.CrossEntropyLoss(), **training), tasks)


METHODS = {
    "probe": (probe, 0.0),
    "copies": (copies, 1e-3),
    "merging": (merged, 1e-3),
    "lora": (partial(merged, lora_rank=LORA_RANK), 1e-2),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--tasks", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--bf16", action="store_true", help="train under autocast; not for the copies")
    parser.add_argument("--lr", type=float, nargs="+", help="try these rates instead of the chosen ones")
    parser.add_argument("--validation", action="store_true", help="score on a fifth of the training data")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "No loggers specified")
    tasks = load_tasks(arguments.tasks, arguments.validation)
    precision = {"precision": "bf16"} if arguments.bf16 else {}
    for name in arguments.methods:
        method, chosen = METHODS[name]
        for lr in arguments.lr or [chosen]:
            torch.manual_seed(0)
            scores = method(tasks, lr=lr, epochs=arguments.epochs, **precision)
            cells = [f"{100 * score:.1f}" for score in [*scores, sum(scores) / len(scores)]]
            print(f"| {name} | {lr or '':} |", " | ".join(cells), "|", flush=True)
