"""Progress bars, which show on a terminal only."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from adahat_avalanche._internal.cli.launching import is_first


def progress_bars() -> Progress:
    columns = TextColumn("{task.description:8}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True, quiet=not is_first())
    return Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    )
