"""`adahat learn`, `predict` and `forget` as a user runs them, each a new process, on CIFAR-100 folders.

python benchmarks/own_images.py [--parts tasks cost continue rivals singles photos] [--backbone small]

It reads CIFAR-100 from where Avalanche downloads it, and writes the folders to a temporary directory.
A task is five classes, and is scored on their 500 test images.
"""

import argparse
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from pretrained import FROZEN
from trials import combinations

from adahat_avalanche import ImageModel
from adahat_avalanche._internal.experiments.baselines.frozen_backbone import FrozenBackbone
from adahat_avalanche._internal.images import backbones

CIFAR = Path("~/.avalanche/data/cifar100/cifar-100-python").expanduser()
TASKS = {"first": range(5), "second": range(5, 10), "third": range(10, 15), "fourth": range(15, 20)}


class CommandError(Exception):
    """Its message is what the command wrote to standard error."""


@dataclass
class Outcome:
    lines: list[str]
    cpu_seconds: float
    peak_megabytes: float


def adahat(*arguments: object) -> Outcome:
    command = [sys.executable, "-m", "adahat_avalanche", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        lines = process.stdout.read().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise CommandError(log.read())
    return Outcome(lines, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


@cache
def cifar(part: str) -> dict[str, Any]:
    return pickle.loads((CIFAR / part).read_bytes(), encoding="latin1")


def write(folder: Path, classes: range, count: int, train: bool = True) -> Path:
    """The first `count` images of each class."""
    data = cifar("train" if train else "test")
    for target in classes:
        (subfolder := folder / cifar("meta")["fine_label_names"][target]).mkdir(parents=True, exist_ok=True)
        for index in [index for index, its in enumerate(data["fine_labels"]) if its == target][:count]:
            pixels = data["data"][index].reshape(3, 32, 32).transpose(1, 2, 0)
            Image.fromarray(pixels).save(subfolder / f"{index}.png")
    return folder


def accuracy(lines: list[str]) -> str:
    """No two tasks share a class, so the right class implies the right task."""
    rows = [line.split("\t") for line in lines]
    return f"{100 * fmean(Path(path).parent.name == name for path, _, name, _ in rows):.1f}"


def tasks(root: Path, options: list[str]) -> None:
    """Learn three tasks, forget the second and learn a fourth."""
    model = root / "model"
    tests = {task: write(root / "test" / task, classes, 100, train=False) for task, classes in TASKS.items()}

    def predict(task: str) -> list[str]:
        return adahat("predict", model, tests[task], "--task", task).lines

    def learn(task: str) -> list[str]:
        print(*adahat("learn", model, write(root / task, TASKS[task], 100), "--task", task, *options).lines)
        return predict(task)

    just_learned = {task: learn(task) for task in ("first", "second", "third")}
    inferred = adahat("predict", model, *map(tests.get, just_learned)).lines
    for task, lines in just_learned.items():
        own = [line for line in inferred if Path(line.split("\t")[0]).is_relative_to(tests[task])]
        found = 100 * fmean(line.split("\t")[1] == task for line in own)
        print(f"{task}: {accuracy(lines)} with --task, {accuracy(own)} without; task inferred {found:.1f}")
    print(*adahat("forget", model, "second").lines)
    print(f"fourth: {accuracy(learn('fourth'))} with --task")
    if changed := [task for task in ("first", "third") if predict(task) != just_learned[task]]:
        sys.exit(f"The predictions of {changed} have changed.")
    print("The first and third tasks' predictions are as they were when just learned.")


def cost(root: Path, options: list[str]) -> None:
    """Learn from folders of three sizes, and predict the two larger."""
    test = write(root / "test", TASKS["first"], 100, train=False)
    for count in (5, 50, 500):
        model, images = root / f"model-{count}", write(root / str(count), TASKS["first"], count)
        outcomes = {"learn": adahat("learn", model, images, "--task=first", *options)}
        if count > 5:
            outcomes["predict"] = adahat("predict", model, images, "--task=first")
        print(f"{5 * count} images: test accuracy {accuracy(adahat('predict', model, test).lines)}")
        for command, outcome in outcomes.items():
            print(f"  {command}: {outcome.cpu_seconds:.1f} CPU seconds, {outcome.peak_megabytes:.0f} MiB")


def continued(root: Path, options: list[str]) -> None:
    """Add two classes to a task, with all, one or none of the 50 images of each of its five."""
    model, old, new = root / "model", TASKS["first"], range(5, 7)
    adahat("learn", model, write(root / "before", old, 50), "--task=first", *options)
    test = write(root / "test", range(7), 100, train=False)
    for count in (50, 1, 0):
        images = write(write(root / str(count), old, count), new, 50)
        copy = shutil.copytree(model, root / f"model-{count}")
        try:
            adahat("learn", copy, images, "--task=first", "--continue")
        except CommandError as error:
            same = (copy / "model.adahat").read_bytes() == (model / "model.adahat").read_bytes()
            print(f"{count} of each: {'unchanged' if same else 'CHANGED'}; {str(error).splitlines()[-1]}")
            continue
        lines = adahat("predict", copy, test, "--task=first").lines
        names = cifar("meta")["fine_label_names"][:7]
        by_class = (f"{n} {accuracy([line for line in lines if f'/{n}/' in line])}" for n in names)
        print(f"{count} of each:", ", ".join(by_class), flush=True)


def rivals(root: Path, options: list[str]) -> None:
    """Three folders of 50 images a class, without --task. A rival also trains on what `learn` holds out."""
    model, names = root / "model", list(TASKS)[:3]
    for task in names:
        adahat("learn", model, write(root / "train" / task, TASKS[task], 50), "--task", task, *options)
        write(root / "test" / task, TASKS[task], 50, train=False)
    print("adahat learn:", accuracy(adahat("predict", model, root / "test").lines), flush=True)
    opened, classes = ImageModel.open(model), cifar("meta")["fine_label_names"]
    backbone = FrozenBackbone(backbones.build(opened.catalog, download=True))

    def features(part: str) -> tuple[torch.Tensor, torch.Tensor]:
        paths = sorted((root / part).glob("*/*/*"), key=lambda path: int(path.stem))
        batches = torch.stack([opened.preprocess(path) for path in paths]).split(50)
        return torch.cat([*map(backbone, batches)]), torch.tensor(
            [classes.index(p.parent.name) for p in paths]
        )

    def score(classifier: Any, train: Any, test: Any) -> float:
        torch.manual_seed(0)
        for task in names:
            classifier.fit(*(column[torch.isin(train[1], torch.tensor(TASKS[task]))] for column in train))
        return 100 * (classifier(test[0]).argmax(1) == test[1]).float().mean().item()

    train, test = features("train"), features("test")
    kept, held = ([column[part] for column in train] for part in (slice(150, None), slice(150)))
    for name, (build, grid) in FROZEN.items():
        scored = [(score(build(**c), kept, held) if c else 0, c) for c in combinations(grid)]
        chosen = max(scored, key=lambda pair: pair[0])[1]
        print(f"{name} {chosen}: {score(build(**chosen), train, test):.1f}", flush=True)


def singles(root: Path, options: list[str]) -> None:
    """Learn 200 classes of one image each."""
    for path in list(write(root / "pairs", range(100), 2).glob("*/*")):
        (subfolder := root / "singles" / path.stem).mkdir(parents=True)
        shutil.move(path, subfolder)
    adahat("learn", model := root / "model", root / "singles", "--task=first", *options)
    print(f"200 classes of one image, on those: {accuracy(adahat('predict', model, root / 'singles').lines)}")


def photos(root: Path, options: list[str]) -> None:
    """Time 200 JPEGs of three megapixels on the clock."""
    for path in list(write(images := root / "photos", TASKS["first"], 40).glob("*/*")):
        Image.open(path).resize((2000, 1500), Image.Resampling.BILINEAR).save(
            path.with_suffix(".jpg"), quality=90
        )
        path.unlink()
    start = time.perf_counter()
    outcome = adahat("learn", root / "model", images, "--task=first", *options)
    print(*outcome.lines, f"{time.perf_counter() - start:.0f} seconds, {outcome.cpu_seconds:.0f} of the CPU")


PARTS = {
    "tasks": tasks,
    "cost": cost,
    "continue": continued,
    "rivals": rivals,
    "singles": singles,
    "photos": photos,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--backbone")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as directory:
            PARTS[part](Path(directory), ["--backbone", arguments.backbone] if arguments.backbone else [])
