"""One task on a pretrained network, at low and high rates, and with other limits on its steps.

    python benchmarks/fine_tuning.py rates [--steps 20 2000] [--device cuda --jobs 16]
    python benchmarks/fine_tuning.py step-limit task-limit

A task is ten classes of CIFAR-100, with 32 training images each. `rates` takes the classes 10 to 19, scores
their 1,000 test images, and sets a converged linear probe beside them. The limits are compared on the classes
0 to 9, by 500 images that are held out of the training set. Adam keeps its rate, but for a strategy's taper.
"""

import math
from argparse import Namespace
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

from sklearn.linear_model import LogisticRegressionCV
from trials import Scores, Trials, accuracy, outputs, parser_of, percent, print_row

from adahat_avalanche._internal.experiments.baselines.frozen_backbone import FrozenBackbone
from adahat_avalanche._internal.experiments.running.jobs import Job, find_benchmark, find_method
from adahat_avalanche._internal.experiments.running.training import Learner
from adahat_avalanche._internal.protection import step_limits

SIZES = {"resnet18.a1_in1k": 64, "vit_small_patch14_dinov2.lvd142m": 56}
PER_CLASS, BATCH_SIZE, OTHER_SIZE = 32, 16, 32
STEPS_AN_EPOCH = 10 * PER_CLASS // BATCH_SIZE
# Each limit's constant, its candidates, and the length of a task in which it is the one that binds.
LIMITS = {
    "step-limit": ("_STEP_SHARE", [0.0015, 0.005, 0.015, 0.05], 20),
    "task-limit": ("_SHARE", [0.03, 0.1, 0.3], 2000),
}


def job_of(network: str, method: str, held_out: bool) -> Job:
    settings = {"network": network, "image_size": SIZES.get(network, OTHER_SIZE), "per_class": PER_CLASS}
    settings |= {"batch_size": BATCH_SIZE, "validation": 0.1 * held_out, "scenario": "class"}
    return Job.of(find_benchmark("split-cifar100-10"), *find_method(method)).changed(settings)


def task_of(network: str, held_out: bool) -> tuple[Any, Any, Any]:
    """Its training and test experiences, and what builds the network."""
    tasks, build = job_of(network, "hat", held_out).tasks_and_network()
    place = 0 if held_out else 1
    return tasks.train_stream[place], tasks.test_stream[place], build


def probe(network: str, device: str) -> Scores:
    train, test, build = task_of(network, False)
    backbone = FrozenBackbone(build()).to(device)
    regression = LogisticRegressionCV(Cs=[1e-3, 1e-2, 1e-1, 1, 10], max_iter=1000)
    regression.fit(*outputs(backbone, train, device))
    return {"accuracy": regression.score(*outputs(backbone, test, device))}


def tuned(network: str, method: str, steps: int, lr: float, device: str, held_out: bool = False) -> Scores:
    train, test, build = task_of(network, held_out)
    settings = {"epochs": max(1, steps // STEPS_AN_EPOCH), "lr": lr, "device": device}
    job = job_of(network, method, held_out).changed(settings)
    learner = Learner(job.build_strategy, build, job.settings)
    learner.train(0, train)
    model = learner.strategy.model
    return {"accuracy": accuracy(*outputs(model.for_task(model.tasks[0]), test, device))}


def limited(constant: str, value: float, **settings: Any) -> Scores:
    """On held-out images, under this one of the two limits."""
    with patch.multiple(step_limits, **{"_STEP_SHARE": math.inf, "_SHARE": math.inf, constant: value}):
        return tuned(held_out=True, **settings)


def rates(trials: Trials, arguments: Namespace) -> None:
    networks, methods, device = arguments.networks, arguments.methods, arguments.device
    rows = {
        (network, steps, lr): [
            partial(probe, network=network, device=device),
            *(partial(tuned, network=network, method=m, steps=steps, lr=lr, device=device) for m in methods),
        ]
        for steps, network, lr in product(
            arguments.steps or [20, 2000], networks, arguments.rates or [1e-4, 1e-3, 1e-2]
        )
    }
    trials.run(trial for row in rows.values() for trial in row)
    print_row("Network", "Steps", "Rate", "Probe", *methods)
    for names, row in rows.items():
        print_row(*names, *(percent([trials[trial]["accuracy"]]) for trial in row))


def limit(name: str, trials: Trials, arguments: Namespace) -> None:
    constant, values, usual_steps = LIMITS[name]
    run = partial(limited, constant=constant, device=arguments.device)
    rows = {
        (network, method, steps, lr): [
            partial(run, value=value, network=network, method=method, steps=steps, lr=lr) for value in values
        ]
        for network, method, steps, lr in product(
            arguments.networks, arguments.methods, arguments.steps or [usual_steps], arguments.rates or [1e-2]
        )
    }
    trials.run(trial for row in rows.values() for trial in row)
    table = {names: [trials[trial]["accuracy"] for trial in row] for names, row in rows.items()}
    print_row("Network", "Method", "Steps", "Rate", *values)
    for names, row in table.items():
        print_row(*names, *(percent([share]) for share in row))
    print_row("Mean", "", "", "", *map(percent, zip(*table.values(), strict=True)))


STUDIES = {"rates": rates} | {name: partial(limit, name) for name in LIMITS}

if __name__ == "__main__":
    parser = parser_of(__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--networks", nargs="+", default=list(SIZES), help=f"others see {OTHER_SIZE} pixels")
    parser.add_argument("--methods", nargs="+", default=["hat", "rationed-hat", "sparse-hat"])
    parser.add_argument("--rates", nargs="+", type=float)
    parser.add_argument("--steps", nargs="+", type=int)
    arguments = parser.parse_args()
    for study in arguments.studies:
        STUDIES[study](Trials("fine-tuning", arguments), arguments)
