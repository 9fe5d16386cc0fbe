"""Prediction without task labels on three pretrained networks, beside the rivals on the same network.

    python benchmarks/pretrained.py --data FOLDER_OF_CLINC150          # at sizes for a CPU
    python benchmarks/pretrained.py --full --device cuda --jobs 16

Our method runs at its defaults. Each rival gets the settings that score best on a fifth of the training data.
`copies` is a fine-tuned copy of the network for each task, and needs the task's label.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks.scenarios.deprecated.generators import dataset_benchmark
from filelock import FileLock
from torch import Tensor
from trials import Contest, Scores, Trials, accuracy, outputs, parser_of, percent, print_row, within_task

from adahat_avalanche import GatedModel
from adahat_avalanche._internal.experiments.baselines import Baseline
from adahat_avalanche._internal.experiments.baselines import feature_classifiers as rivals
from adahat_avalanche._internal.experiments.baselines.frozen_backbone import FrozenBackbone
from adahat_avalanche._internal.experiments.baselines.taper import Taper
from adahat_avalanche._internal.experiments.benchmarks import first_tasks, with_fewer_examples
from adahat_avalanche._internal.experiments.running.jobs import Job, find_benchmark, find_method
from adahat_avalanche._internal.experiments.running.training import Learner
from adahat_avalanche._internal.experiments.settings import describe
from adahat_avalanche._internal.files import atomic_write

Data = tuple[Tensor, Tensor]
CIFAR = {"benchmark": "split-cifar100-10"}
RESNET = CIFAR | {"network": "resnet18.a1_in1k"}
DINOV2 = CIFAR | {"network": "vit_small_patch14_dinov2.lvd142m"}
SMALL = {"epochs": 1, "batch_size": 32, "tested": 30}  # Of each class's 100 test images.
FULL = {"epochs": 3, "batch_size": 64, "image_size": 224, "precision": "bf16"}
STUDIES = {  # At sizes for a CPU, and in full.
    "resnet": (RESNET | SMALL | {"image_size": 64, "per_class": 100}, RESNET | FULL),
    "dinov2": (DINOV2 | SMALL | {"image_size": 56, "per_class": 50, "tasks": 3}, DINOV2 | FULL),
    "minilm": ({"benchmark": "clinc150", "epochs": 1, "batch_size": 64}, {"benchmark": "clinc150"}),
}
FROZEN: dict[str, tuple[Callable[..., rivals.FeatureClassifier], dict[str, list[Any]]]] = {
    "ncm": (rivals.NearestMean, {"cosine": [True, False]}),
    "slda": (rivals.StreamingDiscriminant, {"shrinkage": [1e-4, 1e-2, 0.3]}),
    "fecam": (rivals.FeCAM, {"diagonal": [1, 3, 10, 30]}),
    "ranpac": (rivals.RanPAC, {}),  # It chooses its own ridge.
}
ADAPTER_RATES = [3e-4, 1e-3, 3e-3]
COPY_RATES = {"resnet": [3e-4, 1e-3, 3e-3], "dinov2": [1e-5, 3e-5, 1e-4], "minilm": [3e-5, 1e-4, 3e-4]}
METHODS = ["sparse-hat", *FROZEN, "adapted-ranpac", "lora", "copies"]
HELD_OUT = {"validation": 0.2}
TUNED_TASKS = 2  # Of the rivals that train.
HEAD_RATE = 3e-3
FEATURES = Path("runs/pretrained")


class Setting:
    """The tasks and the network, for one method."""

    def __init__(
        self, data: Path | None, method: str, benchmark: str, tested: int | None = None, **settings: Any
    ) -> None:
        found = find_benchmark(benchmark, data if benchmark == "clinc150" else None)
        self.job = Job.of(found, *find_method(method)).changed({"scenario": "class", **settings})
        tasks, self.network = self.job.tasks_and_network()
        self.train, self.test = first_tasks(tasks, self.job.settings["tasks"])
        if tested:
            whole = dataset_benchmark(*[[experience.dataset for experience in self.test]] * 2)
            self.test = list(with_fewer_examples(whole, tested).train_stream)

    def outputs(self, net: Callable[[Tensor], Tensor], experience: Any) -> Data:
        device, precision = self.job.settings["device"], self.job.settings["precision"]
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=precision == "bf16"):
            return outputs(net, experience, device)


def trained(data: Path | None, method: str, **settings: Any) -> Scores:
    """The accuracy on each task `without` its label, and `with` it if a task has a network of its own."""
    setting = Setting(data, method, **settings)
    learner = Learner(setting.job.build_strategy, setting.network, setting.job.settings)
    for task, experience in enumerate(setting.train):
        learner.train(task, experience)
    scores: Scores = {"without": [round(share, 5) for share in learner.test(setting.test)]}
    model = learner.strategy.model.eval()
    if isinstance(model, GatedModel):
        nets, scores["bytes"] = map(model.for_task, model.tasks), model.summary().profile_bytes
    elif method == "lora":
        nets = (partial(own, model.backbone, n_classes=model.max_class_label) for own in model.adapters)
    else:
        return scores
    pairs = zip(nets, setting.test, strict=True)
    return scores | {"with": [accuracy(*setting.outputs(*pair)) for pair in pairs]}


def frozen(data: Path | None, method: str, validation: float = 0.0, **settings: Any) -> Scores:
    build, grid = FROZEN[method]
    classifier = build(**{name: settings.pop(name) for name in grid})
    train, test = features(data, **settings)
    if validation:
        cuts = [(x, y, round(validation * len(y))) for x, y in train]
        train, test = [(x[n:], y[n:]) for x, y, n in cuts], [(x[:n], y[:n]) for x, y, n in cuts]
    device = "cpu" if method == "slda" else settings["device"]  # It takes one example at a time.
    torch.manual_seed(0)
    classifier.to(device)
    for x, y in train:
        classifier.fit(x.to(device), y.to(device))
    scored = [(classifier(x.to(device)).cpu(), y) for x, y in test]
    return {"without": [accuracy(*pair) for pair in scored], "with": [within_task(*pair) for pair in scored]}


def copies(data: Path | None, **settings: Any) -> Scores:
    setting = Setting(data, "sparse-hat", **settings)  # For its settings, which clip no gradient.

    def tuned(task: int) -> float:
        learner = Learner(partial(Baseline, plugins=[Taper()]), setting.network, setting.job.settings)
        net = learner.strategy.model
        groups = [{"params": net.encoder.parameters()}, {"params": net.head.parameters(), "lr": HEAD_RATE}]
        learner.strategy.optimizer = torch.optim.Adam(groups, settings["lr"], fused=True)
        learner.train(task, setting.train[task])
        return within_task(*setting.outputs(net.eval(), setting.test[task]))

    return {"with": [tuned(task) for task in range(len(setting.train))]}


def features(data: Path | None, **settings: Any) -> tuple[list[Data], list[Data]]:
    """Of each task's training examples, shuffled, and of its test examples. All frozen rivals share them."""
    file = FEATURES / f"{','.join(sorted(describe(settings)))}.pt"
    FEATURES.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        if not file.exists():
            setting = Setting(data, "ncm", **settings)
            backbone = FrozenBackbone(setting.network()).to(settings["device"])
            parts = [[setting.outputs(backbone, e) for e in part] for part in (setting.train, setting.test)]
            with atomic_write(file) as out:
                torch.save(parts, out)
    train, test = torch.load(file, weights_only=True)
    orders = (torch.randperm(len(y), generator=torch.Generator().manual_seed(0)) for _, y in train)
    return [(x[order], y[order]) for (x, y), order in zip(train, orders, strict=True)], test


def contest(data: Path | None, study: str, method: str, settings: dict[str, Any]) -> Contest:
    early = HELD_OUT | {"tasks": TUNED_TASKS}
    if method in FROZEN:
        return Contest(partial(frozen, data, method=method, **settings), FROZEN[method][1], HELD_OUT)
    if method == "copies":
        # A new head needs longer than one that starts as a probe.
        longer = settings | {"epochs": max(5, settings.get("epochs", 0))}
        return Contest(partial(copies, data, **longer), {"lr": COPY_RATES[study]}, early, by="with")
    if method == "adapted-ranpac":
        settings, method = settings | {"first_task_rank": 8}, "ranpac"
    grid = {"lr": ADAPTER_RATES} if method in ("lora", "ranpac") else {}
    return Contest(partial(trained, data, method=method, **settings), grid, early)


if __name__ == "__main__":
    parser = parser_of(__doc__)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--methods", nargs="+", default=METHODS, help="or any of ours that `compare` knows")
    parser.add_argument("--full", action="store_true", help="all the data, at 224 pixels, for 3 epochs")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="a local copy of CLINC150's files")
    for size in (sizes := ["tasks", "epochs", "per_class", "seed"]):
        parser.add_argument(f"--{size.replace('_', '-')}", type=int)
    arguments = parser.parse_args()
    given = {name: value for name in [*sizes, "device"] if (value := getattr(arguments, name)) is not None}
    contests = {
        (study, method): contest(arguments.data, study, method, STUDIES[study][arguments.full] | given)
        for study in arguments.only
        for method in arguments.methods
    }
    results = Trials("pretrained", arguments).decide(list(contests.values()))
    print_row("Study", "Method", "Chosen", "Without labels", "With", "A share's bytes")
    for names, (chosen, scores) in zip(contests, results, strict=True):
        accuracies = (percent(scores.get(label, [])) for label in ("without", "with"))
        print_row(*names, " ".join(describe(chosen)), *accuracies, scores.get("bytes", ""))
