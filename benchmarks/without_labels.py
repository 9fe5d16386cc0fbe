"""Learning and predicting without task labels, beside Avalanche's methods.

    python benchmarks/without_labels.py permuted split-mnist split-cifar100 ageing cost
    python benchmarks/without_labels.py split-cifar100 --full --device cuda --jobs 16

Only split-cifar100 takes the options, and stores its results.
"""

import timeit
from argparse import Namespace
from dataclasses import replace
from functools import partial
from statistics import fmean
from time import process_time
from typing import Any

import torch
from cropped_resnet import CROPPED_CIFAR100, narrow_resnet
from trials import Contest, Scores, Trials, outputs, parser_of, percent, print_row, within_task

from adahat_avalanche import Benchmark, GatedModel, batches
from adahat_avalanche._internal.experiments.benchmarks import (
    PERMUTED_MNIST,
    SPLIT_CIFAR100,
    SPLIT_MNIST,
    first_tasks,
)
from adahat_avalanche._internal.experiments.running.jobs import Job, find_method
from adahat_avalanche._internal.experiments.running.training import Learner, repeatable
from adahat_avalanche._internal.experiments.settings import describe

OURS = {"rationed-hat": {"taper": False}, "hat": {}, "adahat": {}}
GRIDS = {
    "ewc": ("ewc_lambda", [1e2, 1e4, 1e6, 1e8]),
    "lwf": ("lwf_lambda", [1, 30, 1000]),
    "replay": ("mem_size", [200]),
}
CIFAR_GRIDS = {
    "sparse-hat": {},
    "rationed-hat": {},
    "replay": {},
    "ewc": {"ewc_lambda": [1e2, 1e5]},
    "lwf": {"lwf_lambda": [1, 30]},
}
SMALL = {"channels": 16, "tasks": 4, "epochs": 5}
FULL = {"channels": 64, "tasks": 20, "epochs": 20}
SHORT_CIFAR = {"scenario": "class", "epochs": 1, "precision": "bf16"}


def sample_of(experience: Any) -> Any:
    """As many examples as a strategy takes for a task's statistics."""
    chosen = torch.randperm(len(experience.dataset), generator=torch.Generator().manual_seed(0))[:1024]
    return batches(experience.dataset.eval().subset(chosen.tolist()), 500)


class Trained:
    """A run that is tested at its end only, since inferring costs a forward pass for each task."""

    def __init__(self, benchmark: Benchmark, method: str, **settings: Any) -> None:
        job = Job.of(benchmark, *find_method(method)).changed(settings)
        with repeatable():
            tasks, network = job.tasks_and_network()
            self.train, self.test = first_tasks(tasks, job.settings["tasks"])
            self.learner = Learner(job.build_strategy, network, job.settings)
            self.just_learned = []
            for task, experience in enumerate(self.train):
                self.learner.train(task, experience)
                self.just_learned.append(self.within_task(task))
        self.model = self.learner.strategy.model.eval()

    @torch.no_grad()
    def within_task(self, task: int) -> float:
        """The accuracy among the task's own classes, which shows whether a method learns at all."""
        strategy, experience = self.learner.strategy, self.test[task]
        model = strategy.model.eval()
        net = model.for_task(task) if isinstance(model, GatedModel) else model
        return within_task(*outputs(net, experience, strategy.device))

    @torch.no_grad()
    def timings(self) -> list[str]:
        x, *_ = next(iter(batches(self.test[0].dataset.eval(), 500)))
        calls = [
            lambda: self.model.profile_task(0, sample_of(self.train[0])),
            lambda: self.model.infer_task(x),
            lambda: self.model(x, 0),
        ]
        return [f"{1000 * min(timeit.repeat(c, timer=process_time, number=1, repeat=3)):.1f}" for c in calls]

    @torch.no_grad()
    def scores(self) -> list[float]:
        """The accuracy; and for our methods, how often the task is right, and the accuracy given the task."""
        if not isinstance(self.model, GatedModel):
            return [fmean(self.learner.test(self.test))]
        by_task = []
        for task, experience in enumerate(self.test):
            hits = []
            for x, y, _ in batches(experience.dataset.eval(), 500):
                x, y = x.to(self.learner.strategy.device), y.to(self.learner.strategy.device)
                with self.learner.strategy.autocast():
                    inferred = self.model.infer_task(x)
                    classes = self.model(x, inferred).argmax(1), self.model(x, task).argmax(1)
                hits.append(torch.stack([classes[0] == y, inferred == task, classes[1] == y]))
            by_task.append(torch.cat(hits, 1).float().mean(1))
        return torch.stack(by_task).mean(0).tolist()


def row(name: str, scores: list[list[float]]) -> None:
    print(
        f"| {name} |", " | ".join(f"{100 * fmean(c):.2f}" for c in zip(*scores, strict=True)), "|", flush=True
    )


def permuted() -> None:
    for method in OURS:
        row(method, [Trained(PERMUTED_MNIST, method, scenario="domain", tasks=10, **OURS[method]).scores()])


def split_mnist() -> None:
    def scores(method: str, **settings: Any) -> list[float]:
        return Trained(SPLIT_MNIST, method, scenario="class", **settings).scores()

    for method in OURS:
        row(method, [scores(method, seed=seed, **OURS[method]) for seed in range(3)])
    for method, (name, values) in GRIDS.items():
        held_out = {value: scores(method, validation=0.1, **{name: value})[0] for value in values}
        best = max(held_out, key=held_out.__getitem__)
        row(f"{method}, {name}={best}", [scores(method, seed=seed, **{name: best}) for seed in range(3)])


def cifar(method: str, channels: int, **settings: Any) -> Scores:
    benchmark = replace(CROPPED_CIFAR100, network=partial(narrow_resnet, channels))
    run = Trained(benchmark, method, scenario="class", **settings)
    scores = zip(["without", "found", "with"], run.scores(), strict=False)
    return {name: [round(share, 5)] for name, share in scores} | {"just learned": run.just_learned}


def split_cifar100(arguments: Namespace) -> None:
    sizes = (FULL if arguments.full else SMALL) | {"device": arguments.device}
    own = {"rationed-hat": {"expected_tasks": sizes["tasks"]}, "replay": {"mem_size": 100 * sizes["tasks"]}}
    held_out = {"validation": 0.1, "tasks": 2}
    contests = [
        Contest(partial(cifar, method=method, **sizes, **own.get(method, {})), CIFAR_GRIDS[method], held_out)
        for method in arguments.methods
    ]
    print_row("Method", "Chosen", "Accuracy", "Task inferred rightly", "Given the task", "Just learned")
    results = Trials("without-labels", arguments).decide(contests)
    for method, (chosen, scores) in zip(arguments.methods, results, strict=True):
        columns = (percent(scores.get(name, [])) for name in ("without", "found", "with", "just learned"))
        print_row(method, " ".join(describe(chosen)), *columns)


def ageing() -> None:
    """AdaHAT with the statistics that it stored, and with ones taken anew from all the data at the end."""
    for benchmark, settings in [(SPLIT_MNIST, {"scenario": "class"}), (CROPPED_CIFAR100, SHORT_CIFAR)]:
        run = Trained(benchmark, "adahat", tasks=5, **settings)
        row(f"{benchmark.name}, as stored", [run.scores()])
        for task, experience in enumerate(run.train):
            run.model.profile_task(task, sample_of(experience))
        row(f"{benchmark.name}, taken anew", [run.scores()])


def cost() -> None:
    """Bytes, and CPU milliseconds: to take a task's statistics, to infer 500 tasks, and for 500 logits."""

    for benchmark, scenario in [
        (PERMUTED_MNIST, "domain"),
        (SPLIT_MNIST, "class"),
        (SPLIT_CIFAR100, "class"),
    ]:
        run = Trained(benchmark, "rationed-hat", scenario=scenario, tasks=4, epochs=1)
        print(f"| {benchmark.name} | {run.model.summary().profile_bytes:,} |", " | ".join(run.timings()), "|")


STUDIES = {f.__name__.replace("_", "-"): f for f in (permuted, split_mnist, split_cifar100, ageing, cost)}

if __name__ == "__main__":
    parser = parser_of(__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--full", action="store_true", help="the reproduction's network, tasks and epochs")
    parser.add_argument("--methods", nargs="+", choices=CIFAR_GRIDS, default=list(CIFAR_GRIDS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for study in arguments.studies:
        print(f"\n{study}\n")
        split_cifar100(arguments) if study == "split-cifar100" else STUDIES[study]()
