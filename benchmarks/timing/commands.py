"""Whole processes, as a user starts them."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from adahat_avalanche import Result
from timing.turns import medians, seconds, show


def python(*arguments: object, status: int = 0) -> float:
    def call() -> None:
        done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
        if done.returncode != status:
            sys.exit(done.stderr)

    return seconds(call)


adahat = partial(python, "-m", "adahat_avalanche")


def run() -> None:
    """Ours runs before and after the stock script, and counts with its mean."""
    with TemporaryDirectory() as folder:
        ours = partial(adahat, "run", "--benchmark", "permuted-mnist", "--out")
        first = ours(Path(folder, "first"))
        stock = python(Path(__file__).with_name("stock_script.py"))
        mean = (first + ours(Path(folder, "second"))) / 2
        show("`adahat run --benchmark permuted-mnist`", mean, "a stock script", stock, faster=True)
        print(f"Average accuracy: {np.mean(Result.load(Path(folder, 'first')).accuracy[-1]):.2%}")


def compare() -> None:
    with TemporaryDirectory() as folder:
        print(f"| `adahat compare` | {adahat('compare', '--out', folder):.1f} s |")


def help_and_typo() -> None:
    calls = (
        partial(adahat, "--help"),
        partial(adahat, "run", "--taks", "3", status=2),
        partial(python, "-c", ""),
    )
    helped, mistyped, empty = medians(*calls, rounds=9)
    show("`adahat --help`", helped, "an empty Python", empty)
    show("A mistyped option", mistyped, "an empty Python", empty)


def small_and_large() -> None:
    with TemporaryDirectory() as folder:
        small, large = (_every_command(Path(folder, str(scale)), scale) for scale in (1, 10))
    for (work, its_time), (smaller, the_smallers) in zip(large.items(), small.items(), strict=True):
        show(work, its_time, smaller.rpartition(", ")[2], the_smallers)


def _every_command(root: Path, scale: int) -> dict[str, float]:
    runs, model, photos = root / "runs", root / "model", _photos(root / "photos", 200 * scale)
    methods, count = ["--methods", "adahat", "rationed-hat", "ewc", "lwf"], f"{200 * scale:,} photos"
    return {
        f"`adahat compare`, {4 * scale} runs": adahat("compare", *methods, "--seeds", scale, "--out", runs),
        f"`adahat report`, {4 * scale} runs": adahat("report", runs),
        f"`adahat learn`, {count}": adahat("learn", model, photos, "--task", "one", "--backbone", "small"),
        f"`adahat learn`, a second task, {count}": adahat("learn", model, photos, "--task", "two"),
        f"`adahat predict --task`, {count}": adahat("predict", model, photos, "--task", "one"),
        f"`adahat predict`, {count}": adahat("predict", model, photos),
    }


def _photos(folder: Path, count: int) -> Path:
    """Smooth random JPEGs of 640 × 480, in four classes."""
    generator = np.random.default_rng(0)
    for index in range(count):
        (subfolder := folder / f"class-{index % 4}").mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(generator.integers(0, 256, (12, 16, 3), np.uint8))
        coarse.resize((640, 480)).save(subfolder / f"{index}.jpg")
    return folder
