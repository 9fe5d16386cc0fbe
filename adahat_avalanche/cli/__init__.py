"""The `adahat` command."""

import sys
import warnings
from collections.abc import Sequence

from adahat_avalanche.cli.arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    # Importing Avalanche warns about a solver that none of our methods uses.
    warnings.filterwarnings("ignore", module="qpsolvers")
    try:
        from adahat_avalanche.cli import commands

        return getattr(commands, arguments.command)(arguments)
    except (FloatingPointError, ModuleNotFoundError, OSError, ValueError) as error:
        print(f"adahat: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("adahat: interrupted. The same command goes on from what was finished.", file=sys.stderr)
        return 130
