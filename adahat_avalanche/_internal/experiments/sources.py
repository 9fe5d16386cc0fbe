"""Checksums of the user's code and model files, which decide a run's result as much as its settings do."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

# A script is edited to add methods and seeds, which must not outdate its earlier runs.
_NOT_FOLLOWED = ("__main__", "adahat_avalanche")
_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def code_checksums(modules: Iterable[str]) -> dict[str, str]:
    """For each of these imported modules that is the user's, and for all that it imports from its folder."""
    checksums: dict[str, str] = {}
    waiting = [(root, name) for name in modules if (root := _root(name))]
    while waiting:
        root, name = waiting.pop()
        path = _source_file(root, name)
        if path is None or (shown := path.relative_to(root).as_posix()) in checksums:
            continue
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        checksums[shown], imported = _checksum_and_imports(_as_imported(name, path), package)
        waiting += [(root, other) for other in [name.rpartition(".")[0], *imported]]
    return checksums


def model_checksums(network: str) -> dict[str, str]:
    """For the files of a pretrained network that is named by its folder."""
    files = [path for path in Path(network).glob("[!.]*") if path.is_file()]
    return {path.as_posix(): _file_checksum(path.absolute(), path.stat().st_ctime_ns) for path in files}


@cache
def _file_checksum(path: Path, changed_at: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _root(name: str) -> Path | None:
    """The folder from which the module was imported, unless it is an installed library's."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if not file or any(Path(file).is_relative_to(folder) for folder in _INSTALLED):
        return None
    return Path(file).parents[name.count(".") + (Path(file).stem == "__init__")]


def _source_file(root: Path, name: str) -> Path | None:
    if not name or name.partition(".")[0] in _NOT_FOLLOWED:
        return None
    place = root.joinpath(*name.split("."))
    return next(filter(Path.is_file, [place / "__init__.py", place.with_suffix(".py")]), None)


def _as_imported(name: str, path: Path) -> bytes:
    """Python goes on running an edited module's old code until it reloads it, which gives it a new spec."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return (vars(spec) if spec else {}).setdefault("adahat_source", path.read_bytes())


@cache
def _checksum_and_imports(source: bytes, package: str) -> tuple[str, list[str]]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # Of a file that only some unused function imports.
        return "", []
    without_comments = ast.unparse(tree).encode()
    return hashlib.sha256(without_comments).hexdigest(), list(_imports(tree, package))


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import from outside a package.
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from [module, *(f"{module}.{alias.name}" for alias in node.names)]
