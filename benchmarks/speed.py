"""Time the library against Avalanche and a bare PyTorch loop, and print Markdown tables. Use idle cores.

python benchmarks/speed.py [PART ...]
"""

import argparse
import platform
import warnings
from collections.abc import Callable

warnings.filterwarnings("ignore", "No loggers specified")

import torch  # noqa: E402
from timing import (  # noqa: E402
    commands,
    everyday_data,
    features,
    many_tasks,
    mechanisms,
    networks,
    online,
    pretrained,
    whole_runs,
)

PARTS: dict[str, Callable[[], None]] = {
    "permuted-mnist": whole_runs.permuted_mnist,
    "baselines": whole_runs.baselines,
    "rotated-mnist": everyday_data.rotated_mnist,
    "photos": everyday_data.photos,
    "unrecognised": whole_runs.unrecognised,
    "steps": networks.steps,
    "pretrained": pretrained.steps_and_memory,
    "online": online.pieces_of_ten,
    "testing": networks.testing,
    "mechanisms": mechanisms.on_and_off,
    "many-tasks": many_tasks.times,
    "memory": many_tasks.memory,
    "run": commands.run,
    "compare": commands.compare,
    "help": commands.help_and_typo,
    "commands": commands.small_and_large,
    "features": features.small_and_large,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for part in parts:
        print(f"\n{part}")
        torch.manual_seed(0)
        PARTS[part]()
