"""Every cell of every notebook runs, with less training, and with stand-ins for what it would download."""

from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))

# For each notebook, by its number: text in its code, and what takes its place.
SHORTER = {
    "01": {"train_epochs=10": "train_epochs=1"},
    "02": {"tasks = 15": "tasks = 3", "validation=0.2": "validation=0.2, epochs=1"},
    "03": {"train_epochs=5": "train_epochs=1"},
    "04": {"train_epochs=10": "train_epochs=2", "%%capture --no-stdout": ""},
    "05": {
        '"resnet18.a1_in1k", pretrained=True': '"test_resnet"',
        "ada.SparseHAT(": "ada.SparseHAT(pretrained=True,",
        "from torchvision.datasets import CIFAR100": "",
        "per_class=100": "per_class=10",
        "per_class=50": "per_class=5",
    },
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    def cifar(*_, **__):
        classes = {name: label for label, name in enumerate(scope["names"])}
        images = np.random.default_rng(0).integers(256, size=(10 * len(classes), 32, 32, 3), dtype=np.uint8)
        return SimpleNamespace(data=images, targets=10 * [*classes.values()], class_to_idx=classes)

    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    for old, new in SHORTER[path.name[:2]].items():
        assert old in code
        code = code.replace(old, new)

    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__", "CIFAR100": cifar}
    try:
        exec(compile(code, path.name, "exec"), scope)
        assert plt.get_fignums()
        for number in plt.get_fignums():
            plt.figure(number).draw_without_rendering()
    finally:
        plt.close("all")
