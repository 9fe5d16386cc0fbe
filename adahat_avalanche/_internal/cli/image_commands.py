"""What the commands on a model folder print. Each imports what it needs, since `show` needs no torch."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import fields

from rich import box
from rich.console import Console
from rich.table import Table

from adahat_avalanche._internal.cli.importing import lasting_objects
from adahat_avalanche._internal.cli.progress import progress_bars
from adahat_avalanche._internal.images import store
from adahat_avalanche._internal.images.catalog import Catalog, Task
from adahat_avalanche._internal.images.names import listed, printable

_LINES_A_STAGE = 5  # Of progress, where there is no terminal for a bar.


def learn(arguments: Namespace) -> int:
    with progress_bars() as bars:
        loading = bars.add_task("Loading", total=None)
        with lasting_objects():
            from adahat_avalanche._internal.images import changes

        def stage(name: str, total: int) -> Callable[[], None]:
            bars.update(loading, visible=False)
            bar = bars.add_task(name, total=total)

            def advance() -> None:
                bars.advance(bar)
                done = int(bars.tasks[bar].completed)
                if not bars.console.is_terminal and done * _LINES_A_STAGE % total < _LINES_A_STAGE:
                    print(f"{name}: {done} of {total}", file=sys.stderr)

            return advance

        options = {field.name: getattr(arguments, field.name) for field in fields(changes.LearnOptions)}
        catalog = changes.learn(arguments.model, changes.LearnOptions(**options), _warn, stage)

    task = catalog.task(arguments.task)
    print(
        f"Learned {printable(arguments.task)}: {len(task.classes)} classes from {task.trained_on:,} images."
    )
    print(f"Validation accuracy: {_accuracy(task)}")
    if task.held_out and task.unscored:
        print(f"Not scored, with no image to hold out: {printable(listed(task.unscored))}")
    print(_capacity(catalog))
    return 0


def predict(arguments: Namespace) -> int:
    with lasting_objects():
        from adahat_avalanche._internal.images.folders import files_in, is_image
        from adahat_avalanche._internal.images.model import ImageModel

    status = 0

    def report(problem: object) -> None:
        nonlocal status
        status = 1
        print(f"adahat: error: {printable(problem)}", file=sys.stderr)

    def paths() -> Iterator[str]:
        for given in arguments.images:
            found = filter(is_image, files_in(given, report)) if os.path.isdir(given) else iter([given])
            if (first := next(found, None)) is None:
                report(f"There is no image in {given}.")
            else:
                yield first
                yield from found

    model = ImageModel.open(arguments.model, arguments.device)
    if arguments.task is None and (few := model.outweighed_tasks()):
        _warn(f"The tasks {few} learned from few images, and are often mistaken for others. Give --task.")
    with model.gated.constant_weights():
        for each in model.predict(paths(), arguments.task, report):
            cells = each.path, each.task, each.class_name, f"{each.probability:.3f}"
            print(*map(printable, cells), sep="\t", flush=True)
    return status


def show(arguments: Namespace) -> int:
    catalog, _ = store.read(arguments.model)
    origin = "pretrained" if catalog.pretrained else "from scratch"
    print(f"Backbone: {printable(catalog.backbone)}, {origin}, at {catalog.size} pixels")
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("Task", "Images", "Validation accuracy", "Classes"):
        table.add_column(heading, overflow="fold")
    for name, task in catalog.tasks.items():
        table.add_row(
            *map(printable, [name, f"{task.trained_on:,}", _accuracy(task), ", ".join(task.classes)])
        )
    # A pipe has no width, and a name that is folded over two lines cannot be searched for.
    console = Console(
        markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10**6
    )
    console.print(table if catalog.tasks else "No tasks.")
    print(_capacity(catalog))
    return 0


def forget(arguments: Namespace) -> int:
    with lasting_objects():
        from adahat_avalanche._internal.images import changes

    catalog = changes.forget(arguments.model, arguments.task)
    print(f"Forgot {printable(arguments.task)}.")
    if catalog.tasks and not catalog.pretrained:
        print("Any weights that the other tasks share with it still carry what it taught them.")
    print(_capacity(catalog))
    return 0


def _warn(message: str) -> None:
    print(f"adahat: warning: {printable(message)}", file=sys.stderr)


def _accuracy(task: Task) -> str:
    if task.accuracy is None:
        return "not measured (no image held out)"
    classes = len(task.classes)
    scope = f", in {classes - len(task.unscored)} of {classes} classes" if task.unscored else ""
    return f"{task.accuracy:.1%} ({task.correct} of {task.held_out}){scope}"


def _capacity(catalog: Catalog) -> str:
    if catalog.pretrained:
        cost = f" Each adds about {catalog.task_bytes / 1000:,.0f} kB." if catalog.tasks else ""
        return f"Capacity left: no limit, as tasks use up none of the pretrained weights.{cost}"
    free = catalog.free_share
    return f"Capacity left: {free:.1%} of the shared weights are free, and {1 - free:.1%} are in use."
