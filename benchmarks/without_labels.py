"""Learning and predicting without task labels, beside Avalanche's methods.

python benchmarks/without_labels.py permuted split-mnist split-cifar100 ageing cost
"""

import argparse
import timeit
from statistics import fmean
from time import process_time
from typing import Any

import torch
from cropped_resnet import CROPPED_CIFAR100

from adahat_avalanche import Benchmark, GatedModel, batches
from adahat_avalanche.experiments.benchmarks import PERMUTED_MNIST, SPLIT_CIFAR100, SPLIT_MNIST, first_tasks
from adahat_avalanche.experiments.running.jobs import Job, find_method
from adahat_avalanche.experiments.running.training import Learner, repeatable

OURS = ["rationed-hat", "hat", "adahat"]
GRIDS = {
    "ewc": ("ewc_lambda", [1e2, 1e4, 1e6, 1e8]),
    "lwf": ("lwf_lambda", [1, 30, 1000]),
    "replay": ("mem_size", [200]),
}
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
            for task, experience in enumerate(self.train):
                self.learner.train(task, experience)
        self.model = self.learner.strategy.model.eval()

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
        row(method, [Trained(PERMUTED_MNIST, method, scenario="domain", tasks=10).scores()])


def split_mnist() -> None:
    def scores(method: str, **settings: Any) -> list[float]:
        return Trained(SPLIT_MNIST, method, scenario="class", **settings).scores()

    for method in OURS:
        row(method, [scores(method, seed=seed) for seed in range(3)])
    for method, (name, values) in GRIDS.items():
        held_out = {value: scores(method, validation=0.1, **{name: value})[0] for value in values}
        best = max(held_out, key=held_out.__getitem__)
        row(f"{method}, {name}={best}", [scores(method, seed=seed, **{name: best}) for seed in range(3)])


def split_cifar100() -> None:
    methods = {"rationed-hat": {"expected_tasks": 20}, "ewc": {}, "lwf": {}, "replay": {"mem_size": 2000}}
    for method, settings in methods.items():
        row(method, [Trained(CROPPED_CIFAR100, method, **SHORT_CIFAR, **settings).scores()])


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    torch.set_num_threads(1)
    for study in parser.parse_args().studies:
        print(f"\n{study}\n")
        STUDIES[study]()
