"""The command's options. Nothing here loads torch, so help and mistakes are answered at once."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from adahat_avalanche._internal.cli.image_arguments import add_image_commands
from adahat_avalanche._internal.experiments import catalog, own_code
from adahat_avalanche._internal.experiments.settings import PRECISIONS, REQUIREMENTS, SCENARIOS, SWEEP_LIMITS

_SETTINGS_WITH_AN_OPTION = ("network", "scenario", "seed", "tasks", "epochs", "device", "precision")
_WORDS = {"true": True, "false": False, "none": None}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)  # Or `compare --seed 4` would mean four seeds.

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"adahat: error: {message.rstrip('.')}. See {self.prog} --help.\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options. `settings` holds a list of values for each setting that they change."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command not in ("run", "compare"):
        return arguments

    arguments.settings = {}
    for assignment in arguments.set:
        name, _, values = assignment.partition("=")
        if not name or not all(values.split(",")):
            parser.error(f"--set takes NAME=VALUE or NAME=VALUE,VALUE,... and not {assignment!r}")
        if name in ("benchmark", "method"):
            parser.error(f"--set cannot change the {name}, which has an option of its own")
        if name == "diagnose":
            parser.error("diagnose is no setting; give --diagnose")
        arguments.settings.setdefault(name.replace("-", "_"), []).extend(map(_value, values.split(",")))
    for name in _SETTINGS_WITH_AN_OPTION:
        if (value := getattr(arguments, name, None)) is not None:
            if name in arguments.settings:
                parser.error(f"{name} is given by both --{name} and --set")
            arguments.settings[name] = [value]
    for name, values in arguments.settings.items():
        if arguments.command == "run" and len(values) > 1:
            parser.error(f"a run takes one value of {name}; adahat compare sweeps several")
    try:
        _check_ranges(arguments)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def _check_ranges(arguments: argparse.Namespace) -> None:
    for tasks in arguments.settings.get("tasks", ()):
        REQUIREMENTS["tasks"].check("tasks", tasks)
    for name, limit in SWEEP_LIMITS.items():
        if name in arguments:
            limit.check(name, getattr(arguments, name))


def _method(name: str) -> str:
    if name in catalog.METHODS or own_code.is_import_path(name):
        return name
    raise argparse.ArgumentTypeError(catalog.unknown_method(name))


def _benchmark(name: str) -> str:
    if name in catalog.BENCHMARKS or own_code.is_import_path(name) or catalog.is_folder(name):
        return name
    raise argparse.ArgumentTypeError(catalog.unknown_benchmark(name))


def _value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="adahat",
        description="Train and compare the HAT family and its baselines, or teach it your own images.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    methods = f"{', '.join(catalog.METHODS)}, or your own as module:name"

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    run = command("run", "Train one method on one benchmark, or go on with an interrupted run.")
    run.add_argument(
        "--method",
        type=_method,
        default=catalog.DEFAULT_METHOD,
        metavar="NAME",
        help=f"one of {methods} (default: %(default)s)",
    )
    run.add_argument(
        "--seed", type=int, metavar="S", help="decides tasks, weights and data order (default: 0)"
    )
    _add_training_options(run, "runs/BENCHMARK/METHOD/seed-S", "such as alpha=1e-7")

    compare = command("compare", "Run methods by seeds by settings, and report on them.")
    compare.add_argument(
        "--methods",
        nargs="+",
        type=_method,
        default=catalog.DEFAULT_COMPARISON,
        metavar="NAME",
        help=f"any of {methods} (default: {' '.join(catalog.DEFAULT_COMPARISON)})",
    )
    compare.add_argument(
        "--seeds",
        type=int,
        default=catalog.DEFAULT_SEEDS,
        metavar="N",
        help="use seeds 0 to N-1 (default: %(default)s)",
    )
    _add_training_options(compare, "runs/compare-BENCHMARK", "or sweep it, such as alpha=1e-7,1e-6")
    compare.add_argument(
        "--no-references",
        dest="references",
        action="store_false",
        help="skip the joint and independent models, and so FR and FWT",
    )
    compare.add_argument(
        "--threads", type=int, default=1, metavar="N", help="CPU threads for each run (default: 1)"
    )
    where = compare.add_mutually_exclusive_group()
    where.add_argument(
        "--jobs", type=int, metavar="N", help="runs at a time (default: as the cores allow; 1 on a GPU)"
    )
    where.add_argument("--scheduler", metavar="ADDRESS", help="send the runs to this Dask scheduler")

    report = command("report", "Draw the table and figures of stored results, without training.")
    report.add_argument("directory", type=Path, metavar="DIR", help="the --out folder of run or compare")

    add_image_commands(command)
    return parser


def _add_training_options(parser: argparse.ArgumentParser, default_out: str, set_example: str) -> None:
    parser.add_argument(
        "--benchmark",
        type=_benchmark,
        default=catalog.DEFAULT_BENCHMARK,
        metavar="NAME",
        help=f"one of {', '.join(catalog.BENCHMARKS)}, a folder of images, or your own as module:name "
        "(default: %(default)s, which needs no download)",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="holds the benchmark's files (default: ~/.avalanche/data/...)",
    )
    parser.add_argument(
        "--network",
        metavar="NAME",
        help="a pretrained one from timm or Hugging Face, or module:name (default: the benchmark's)",
    )
    parser.add_argument(
        "--scenario",
        choices=SCENARIOS,
        help="with task labels, or without: the same classes in every task, or new ones (default: task)",
    )
    parser.add_argument(
        "--tasks", type=int, metavar="N", help="the number of tasks (default: the benchmark's)"
    )
    parser.add_argument(
        "--epochs", type=int, metavar="N", help="epochs for each task (default: the benchmark's)"
    )
    parser.add_argument("--device", help="a torch device, such as cuda (default: cpu)")
    parser.add_argument("--precision", choices=PRECISIONS, help="of the forward passes (default: fp32)")
    parser.add_argument(
        "--diagnose",
        action="store_true",
        help="also record learning speed, the drop at each task switch and linear probes",
    )
    parser.add_argument(
        "--log",
        nargs="+",
        action="extend",
        default=[],
        choices=catalog.LOGS,
        metavar="KIND",
        help=f"write logs in each run's folder: any of {', '.join(catalog.LOGS)}",
    )
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help=f"change a setting, {set_example}",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"where the results go (default: {default_out})"
    )
