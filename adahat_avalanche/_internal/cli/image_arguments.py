"""The options of the commands on a model folder."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from adahat_avalanche._internal.images.catalog import (
    DEFAULT_BACKBONE,
    DEFAULT_VALIDATION,
    LEAST_SIZE,
    MOST_SIZE,
    SMALL,
)
from adahat_avalanche._internal.validation import Requirement, number, whole_number

IMAGE_COMMANDS = ("learn", "predict", "show", "forget")


def add_image_commands(command: Callable[[str, str], ArgumentParser]) -> None:
    def on_model(name: str, summary: str) -> ArgumentParser:
        parser = command(name, summary)
        parser.add_argument("model", type=_path, metavar="MODEL_DIR", help="the model's folder")
        return parser

    _add_learn_options(on_model("learn", "Teach a model one more task from a folder of your own images."))

    predict = on_model("predict", "Print each image's path, task, class and probability, between tabs.")
    predict.add_argument("images", nargs="+", metavar="IMAGE", help="an image, or a folder of them")
    predict.add_argument("--task", metavar="NAME", help="the images' task (default: inferred for each)")
    _add_device(predict)

    on_model("show", "List a model's tasks and the capacity in use.")

    forget = on_model("forget", "Remove a task from a model. The other tasks do not change.")
    forget.add_argument("task", metavar="NAME", help="the task to remove")


def _add_learn_options(learn: ArgumentParser) -> None:
    learn.add_argument(
        "images",
        type=_path,
        metavar="IMAGES",
        help="a folder with a subfolder for each class, or with splits such as train and test that have them",
    )
    learn.add_argument("--task", required=True, type=_name, metavar="NAME", help="a name for the task")
    learn.add_argument(
        "--continue",
        dest="continued",
        action="store_true",
        help="add images and classes to an existing task; best if IMAGES holds its earlier images too",
    )
    learn.add_argument(
        "--validation",
        type=_parsed(float, number(at_least=0, at_most=0.9)),
        metavar="SHARE",
        help=f"of each class, held out and scored if no split is for that (default: {DEFAULT_VALIDATION})",
    )
    learn.add_argument(
        "--steps",
        type=_parsed(int, whole_number(at_least=2)),
        metavar="N",
        help="training steps (default: by the numbers of images and classes)",
    )
    learn.add_argument(
        "--seed",
        type=_parsed(int, whole_number(at_least=0, at_most=2**32 - 1)),
        default=0,
        metavar="S",
        help="decides new weights and the order of the images (default: 0)",
    )
    _add_device(learn)
    first = learn.add_argument_group("for a model's first task")
    first.add_argument(
        "--backbone",
        type=lambda name: name.removeprefix("timm/"),
        metavar="NAME",
        help=f"a pretrained timm model, or {SMALL} from scratch, offline (default: {DEFAULT_BACKBONE})",
    )
    first.add_argument(
        "--size",
        type=_parsed(int, whole_number(at_least=LEAST_SIZE, at_most=MOST_SIZE)),
        metavar="PIXELS",
        help="the side to which every task's images are resized (default: by these images)",
    )
    first.add_argument(
        "--expected-tasks",
        type=_parsed(int, whole_number()),
        metavar="N",
        help=f"with --backbone {SMALL}, how many tasks to share the network among; more may come",
    )


def _add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="a torch device, such as cuda (default: cpu)")


def _path(text: str) -> Path:
    if not text:  # An unset shell variable would otherwise mean the current folder.
        raise ArgumentTypeError("cannot be empty")
    return Path(text).expanduser()


def _name(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("cannot be empty")
    return text


def _parsed(kind: type, requirement: Requirement) -> Callable[[str], float]:
    """An argparse type. argparse puts the option's name before the message."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if requirement.accepts(value := kind(text)):
                return value
        raise ArgumentTypeError(f"must be {requirement.description}, not {text!r}")

    return parse
