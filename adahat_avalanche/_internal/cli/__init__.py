"""The `adahat` command."""

import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from adahat_avalanche._internal.cli.arguments import parse
from adahat_avalanche._internal.cli.image_arguments import IMAGE_COMMANDS
from adahat_avalanche._internal.cli.launching import is_one_of_several
from adahat_avalanche._internal.experiments.running.resources import mute_echoes_of_a_full_disk
from adahat_avalanche._internal.images.catalog import FILE_NAME
from adahat_avalanche._internal.images.names import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run `adahat` with these arguments, and return its exit code."""
    arguments = parse(argv)
    # Loky takes the tasks that a worker keeps for a leak, and replaces the worker between runs.
    warnings.filterwarnings("ignore", "A worker was restarted", module="loky")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may be in a script that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    mute_echoes_of_a_full_disk()
    module = "image_commands" if arguments.command in IMAGE_COMMANDS else "commands"
    model_before = _model_stamp(arguments)
    try:
        if is_one_of_several() and arguments.command != "run":
            raise ValueError(
                f"Only run works in several processes. Start {arguments.command} without torchrun."
            )
        return getattr(import_module(f"{__name__}.{module}"), arguments.command)(arguments)
    except BrokenPipeError:  # A reader such as `head` has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or flushing at exit fails too.
        return 1
    except (FloatingPointError, MemoryError, ModuleNotFoundError, OSError, ValueError) as error:
        print(
            f"adahat: error: {printable(' '.join(str(error).split())) or type(error).__name__}",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        if arguments.command not in IMAGE_COMMANDS:
            outcome = "The same command goes on from what was finished."
        elif _model_stamp(arguments) == model_before:
            outcome = "Nothing was changed."
        else:
            outcome = "The model had already been saved; adahat show lists its tasks."
        print(f"adahat: interrupted. {outcome}", file=sys.stderr)
        return 130


def _model_stamp(arguments: Namespace) -> tuple[int, int] | None:
    """What differs once the command has replaced its model."""
    if arguments.command not in ("learn", "forget") or not os.path.isfile(arguments.model / FILE_NAME):
        return None
    status = (arguments.model / FILE_NAME).stat()
    return status.st_ino, status.st_mtime_ns
