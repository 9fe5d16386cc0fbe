"""Imports point one way: a part of the package imports only from the layers below its own."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Each package's layers, top to bottom. The parts of one layer do not import each other.
LAYERS = {
    "adahat_avalanche._internal": [
        ["cli"],
        ["experiments"],
        ["images"],
        ["diagnostics", "metrics", "strategies"],
        ["gated_strategy"],
        ["callbacks", "checkpoints", "precision"],
        ["adapters"],
        ["plugins"],
        ["model"],
        ["export", "model_state", "routed_module", "task_inference"],
        ["methods", "migrations"],
        ["protection", "tasks"],
        ["kernels", "processes"],
        ["structure"],
        ["axes", "data", "equations", "scores", "signatures"],
        ["devices", "files", "randomness", "validation"],
    ],
    "adahat_avalanche._internal.experiments": [
        ["running"],
        ["classic_benchmarks", "image_folder", "reporting"],
        ["baselines", "benchmarks", "results"],
        ["backbones", "catalog", "clinc150", "networks", "own_code", "permuted_mnist", "settings", "sources"],
    ],
}


def imported_names(source, package):
    """The full name of all that a module in `package` imports, in functions and under conditions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def part_of(name, package):
    """The part of `package` that holds `name`, or None for a name from elsewhere."""
    if name == package:
        return "__init__"
    return name.removeprefix(f"{package}.").split(".")[0] if name.startswith(f"{package}.") else None


def modules(package):
    """Each source file of `package`'s parts, with its part."""
    for path in sorted(ROOT.joinpath(*package.split(".")).rglob("*.py")):
        part = part_of(dotted(path.with_suffix("")), package)
        if part != "__init__":
            yield path, part


def dotted(path):
    return ".".join(path.relative_to(ROOT).parts)


@pytest.mark.parametrize("package", LAYERS)
def test_every_part_is_in_one_layer(package):
    listed = [part for layer in LAYERS[package] for part in layer]
    assert sorted(listed) == sorted({part for _, part in modules(package)})


@pytest.mark.parametrize("package", LAYERS)
def test_a_part_imports_only_from_layers_below_it(package):
    depth = {part: place for place, layer in enumerate(LAYERS[package]) for part in layer}
    wrong = []
    for path, part in modules(package):
        for name in imported_names(path.read_text(encoding="utf-8"), dotted(path.parent)):
            target = part_of(name, package)
            # What is in no layer comes from the package's `__init__`, which is above them all.
            if target not in (None, part) and depth.get(target, -1) <= depth[part]:
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert wrong == []


def test_relative_conditional_and_function_level_imports_are_seen():
    source = "import a.b\nif TYPE_CHECKING:\n    from ..c import D\ndef f():\n    from . import e\n"
    assert set(imported_names(source, "a.x")) == {"a.b", "a.c.D", "a.x.e"}
