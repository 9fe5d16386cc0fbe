"""How small is an exported task, and how close are its logits to the model's?

python benchmarks/export.py tasks [STRATEGY] [--tasks N] [--benchmark NAME]
python benchmarks/export.py zoo [NAME ...]

`tasks` trains the paper's MLP on Permuted MNIST and ResNet-18 on Split CIFAR-100 (1 epoch a task), then
exports the first, middle and last task. `zoo` exports each network with about half of each gate open at
random, as a task starts. It also saves and loads the export, and times it against the ungated network.
"""

import argparse
import copy
import io
import time
import timeit
import warnings
from collections.abc import Callable

import torch
from avalanche.benchmarks import tensors_benchmark
from torch import Tensor, nn
from torch.utils.data import DataLoader
from zoo import ZOO

from adahat_avalanche import HAT, GatedModel
from adahat_avalanche._internal.experiments.benchmarks import first_tasks
from adahat_avalanche._internal.experiments.catalog import HAT_FAMILY
from adahat_avalanche._internal.experiments.running.jobs import Job, find_benchmark, find_method
from adahat_avalanche._internal.experiments.running.training import Learner, repeatable
from adahat_avalanche._internal.structure.calls import Call

CHANGED_SETTINGS = {"permuted-mnist": {}, "split-cifar100": {"epochs": 1}}
COLUMNS = ["Parameters", "Of the ungated network", "Bytes", "Largest logit difference", "Time to export (s)"]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))


def parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@torch.no_grad()
def measure(model: GatedModel, task: int, x: Tensor, ungated: nn.Module) -> tuple[nn.Module, list[str]]:
    """The task's export, and its entries under `COLUMNS`."""
    started = time.perf_counter()
    export = model.export(task)
    seconds = time.perf_counter() - started
    return export, [
        f"{parameters(export):,}",
        f"{parameters(export) / parameters(ungated):.1%}",
        f"{sum(tensor.nbytes for tensor in export.state_dict().values()):,}",
        f"{(export(x) - model(x, task)).abs().max():.1e}",
        f"{seconds:.1f}",
    ]


def trained_tasks(name: str, strategy: str, tasks: int) -> None:
    benchmark = find_benchmark(name)
    job = Job.of(benchmark, *find_method(strategy)).changed({"tasks": tasks, **CHANGED_SETTINGS[name]})
    benchmark.download()
    with repeatable():
        train, test = first_tasks(benchmark.scenario(tasks, job.settings["seed"]), tasks)
        learner = Learner(job.build_strategy, benchmark.network, job.settings)
        for task, experience in enumerate(train):
            learner.train(task, experience)
    for task in sorted({0, (tasks - 1) // 2, tasks - 1}):
        x, *_ = next(iter(DataLoader(test[task].dataset, batch_size=500)))
        row(name, task, *measure(learner.strategy.model.eval(), task, x, benchmark.network())[1])


@torch.no_grad()
def fastest(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=1, repeat=10))


def zoo_network(name: str) -> None:
    torch.manual_seed(0)
    net, x = ZOO[name].build(), ZOO[name].inputs(torch.randn(32, 1, 8, 8))
    ungated = copy.deepcopy(net).eval()
    data = [(x, 1 + torch.arange(32) % 9)]  # Class 0 is masked.
    strategy = HAT(
        model=net, optimizer=torch.optim.SGD(net.parameters(), 0), train_mb_size=32, evaluator=None
    )
    strategy.train(tensors_benchmark(data, data, task_labels=[0]).train_stream)
    model = strategy.model
    export, cells = measure(model.eval(), 0, x, ungated)

    file = io.BytesIO()
    torch.export.save(torch.export.export(export, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)), file)
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(x[:1]), export(x[:1]))
    ratio = fastest(lambda: export(x)) / fastest(lambda: Call((x,)).run(ungated))
    row(name, *cells, f"{ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    tasks = commands.add_parser("tasks")
    tasks.add_argument("strategy", nargs="?", default="hat", choices=HAT_FAMILY)
    tasks.add_argument("--tasks", type=int, default=20)
    tasks.add_argument("--benchmark", choices=CHANGED_SETTINGS)
    commands.add_parser("zoo").add_argument("names", nargs="*", default=list(ZOO))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "No loggers specified")
    if arguments.command == "tasks":
        header("Benchmark", "Task", *COLUMNS)
        for name in [arguments.benchmark] if arguments.benchmark else CHANGED_SETTINGS:
            trained_tasks(name, arguments.strategy, arguments.tasks)
    else:
        header("Network", *COLUMNS, "Time for a batch, against ungated")
        for name in arguments.names:
            zoo_network(name)
