"""Count the waits for the device, and the operators, that a training step costs the host.

python benchmarks/step_counts.py [--device cuda] [NETWORK ...]

Without a device, it uses the tests' simulated one. On a real one it times the steps too.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

warnings.filterwarnings("ignore", "No loggers specified")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import torch  # noqa: E402
from avalanche.benchmarks import tensors_benchmark  # noqa: E402
from avalanche.training import Naive  # noqa: E402
from counters import OperatorCounter, WaitCounter  # noqa: E402
from torch import nn  # noqa: E402
from torchvision.models import resnet18  # noqa: E402

from adahat_avalanche import HAT, AdaHAT, FastDataPlugin, RationedHAT, SparseHAT  # noqa: E402
from adahat_avalanche._internal.experiments.networks import paper_mlp  # noqa: E402

STEPS = 40
NETWORKS = {
    "mlp": (partial(paper_mlp, 28 * 28), (1, 28, 28)),
    "resnet18": (partial(resnet18, num_classes=10), (3, 32, 32)),
}
# Each with the kernel that its `Adam(net.parameters())` uses on CUDA.
STRATEGIES: dict[str, tuple[Callable[..., Any], str]] = {
    "`Naive`": (Naive, "foreach"),
    "`Naive`, fused Adam": (Naive, "fused"),
    **{f"`{kind.__name__}`": (kind, "fused") for kind in (HAT, AdaHAT, RationedHAT, SparseHAT)},
}


def build(kind: Callable[..., Any], kernel: str, net: nn.Module, device: str, batch_size: int) -> Any:
    optimizer = torch.optim.Adam(net.to(device).parameters(), **{kernel: True})
    settings = {"train_mb_size": batch_size, "device": device, "plugins": [FastDataPlugin()]}
    return kind(model=net, optimizer=optimizer, evaluator=None, **settings)


def task(label: int, examples: int, shape: tuple[int, ...]) -> Any:
    data = [(torch.randn(examples, *shape), torch.arange(examples) % 10)]
    return tensors_benchmark(data, data, task_labels=[label]).train_stream[0]


def counted(strategy: Any, experience: Any, counter: Any) -> Any:
    with counter.attached_to(strategy):
        strategy.train(experience)
    return counter


def milliseconds(strategy: Any, experience: Any) -> float:
    """For a step, over ten epochs and the task's beginning and end."""
    strategy.train_epochs, start = 10, time.perf_counter()
    strategy.train(experience)
    torch.accelerator.synchronize()
    return 1000 * (time.perf_counter() - start) / (10 * STEPS)


def main(device: str | None, networks: list[str]) -> None:
    if is_simulated := device is None:
        from second_device import NAME as device
    batch_size = 2 if is_simulated else 128
    print("| Network | Strategy | Waits | Operators a step | Times `Naive`'s | Times fused `Naive`'s | ms |")
    for network in networks:
        new_net, shape = NETWORKS[network]
        first = task(0, 10 * batch_size, shape)
        second, third, fourth = (task(label, STEPS * batch_size, shape) for label in (1, 2, 3))
        operators = []
        for name, (kind, kernel) in STRATEGIES.items():
            torch.manual_seed(0)
            (strategy := build(kind, kernel, new_net(), device, batch_size)).train(first)
            operators.append(counted(strategy, second, OperatorCounter()).counts.total() / STEPS)
            waits = counted(strategy, third, WaitCounter()).counts
            ratios = [f"{operators[-1] / naive:.2f}" for naive in operators[:2]] + [""] * (len(operators) < 2)
            step = "" if is_simulated else f"{milliseconds(strategy, fourth):.2f}"
            row = network, name, f"{waits.total()} in {STEPS} steps", f"{operators[-1]:.1f}", *ratios, step
            print("|", " | ".join(row), "|", flush=True)
            if waits.total() > STEPS / 20:
                print(dict(waits), file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("networks", nargs="*", choices=NETWORKS, default=list(NETWORKS))
    main(**vars(parser.parse_args()))
