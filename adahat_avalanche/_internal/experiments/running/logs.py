"""A run's logs, written by Avalanche's loggers.

They are made from the result, not by an `EvaluationPlugin` in the training loop. So a run that was resumed,
reused or made on another machine has whole logs too.
"""

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from avalanche.logging import CSVLogger, TensorboardLogger, WandBLogger
from torch.utils.tensorboard import SummaryWriter

from adahat_avalanche._internal.experiments.results import Result
from adahat_avalanche._internal.scores import backward_transfer

_LONGEST_GROUP = 128  # W&B's limit.
_OUR_EVENTS = ".adahat"  # Ends our files' names, since the folder may hold the user's too.


class _Log:
    """Passes on what a result has gained since it last saw it."""

    def __init__(self, folder: Path, result: Result) -> None:
        self._epochs = self._tasks = 0

    def update(self, result: Result) -> None:
        new_epochs = defaultdict(list)
        for epoch in result.epochs[self._epochs :]:
            new_epochs[epoch["task"]].append(epoch)
        for task in range(self._tasks, len(result.accuracy) + 1):  # In order, since steps must not go back.
            for epoch in new_epochs[task]:
                self.trained(epoch)
            if task < len(result.accuracy):
                self.tested(result, task)
        self._epochs, self._tasks = len(result.epochs), len(result.accuracy)

    def trained(self, epoch: dict[str, Any]) -> None:
        self.scalars({f"train/{name}": epoch[name] for name in ("loss", "accuracy")}, epoch["step"])

    def tested(self, result: Result, task: int) -> None:
        row = result.accuracy[task]
        values = {f"accuracy/task_{earlier:03}": accuracy for earlier, accuracy in enumerate(row)}
        values["scores/average_accuracy"] = fmean(row)
        if task:
            values["scores/backward_transfer"] = backward_transfer(result.accuracy[: task + 1])
        self.scalars(values, result.steps[task])

    def scalars(self, values: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class _TensorboardLogger(TensorboardLogger):
    def _make_writer(self, folder: Path, suffix: str) -> SummaryWriter:
        """Avalanche's is closed again as Python exits, which on a full disk prints a traceback."""
        return SummaryWriter(folder, filename_suffix=suffix)


class _TensorBoard(_Log):
    def __init__(self, folder: Path, result: Result) -> None:
        super().__init__(folder, result)
        for earlier in folder.glob(f"events.out.tfevents.*{_OUR_EVENTS}"):  # All of it is written again.
            earlier.unlink()
        self.logger = _TensorboardLogger(folder, _OUR_EVENTS)

    def scalars(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self.logger.log_single_metric(name, value, step)
        self.logger.writer.flush()

    def close(self) -> None:
        self.logger.writer.close()


class _Csv(_Log):
    """Avalanche's columns for validation and for the test loss stay empty, since neither is measured."""

    def __init__(self, folder: Path, result: Result) -> None:
        super().__init__(folder, result)
        self.logger = CSVLogger(folder)

    def trained(self, epoch: dict[str, Any]) -> None:
        self.logger.print_train_metrics(
            epoch["task"], epoch["epoch"], epoch["accuracy"], "", epoch["loss"], ""
        )

    def tested(self, result: Result, task: int) -> None:
        for earlier, accuracy in enumerate(result.accuracy[task]):
            forgetting = result.accuracy[earlier][earlier] - accuracy
            self.logger.print_eval_metrics(earlier, task, accuracy, "", forgetting)

    def close(self) -> None:
        self.logger.close()


class _WeightsAndBiases(_Log):
    """Avalanche's logger starts the run. Its own ids and logging call names that W&B has since removed."""

    def __init__(self, folder: Path, result: Result) -> None:
        import wandb

        super().__init__(folder, result)
        folder.parent.mkdir(parents=True, exist_ok=True)
        variant, seed = folder.absolute().parts[-3:-1]
        options = {"id": secrets.token_hex(8), "group": variant[:_LONGEST_GROUP], "reinit": "finish_previous"}
        try:
            WandBLogger(
                os.environ.get("WANDB_PROJECT", "adahat"),
                f"{variant}/{seed}",
                save_code=False,
                config=result.settings,
                dir=folder.parent,  # To which it adds `wandb`.
                params=options | {"settings": wandb.Settings(silent=True, console="off")},
            )
        except wandb.Error as error:
            raise ValueError(
                f"Cannot log to Weights & Biases ({error}). Run `wandb login`, or set WANDB_MODE=offline."
            ) from error
        self.run: Any = wandb.run

    def scalars(self, values: dict[str, float], step: int) -> None:
        self.run.log(values, step=step)

    def close(self) -> None:
        self.run.finish()


_KINDS: dict[str, type[_Log]] = {"tensorboard": _TensorBoard, "csv": _Csv, "wandb": _WeightsAndBiases}


@contextmanager
def open_logs(kinds: Sequence[str], out: Path, result: Result) -> Iterator[Callable[[], None]]:
    """Begin each log anew in `out`, with what `result` holds. Yields what to call when it has more."""
    with ExitStack() as stack:
        logs = [stack.enter_context(closing(_KINDS[kind](out / kind, result))) for kind in kinds]

        def update() -> None:
            for log in logs:
                log.update(result)

        update()
        yield update


def write_missing_logs(kinds: Sequence[str], out: Path, result: Result) -> None:
    """For a finished run."""
    with open_logs([kind for kind in kinds if not any((out / kind).glob("*"))], out, result):
        pass
