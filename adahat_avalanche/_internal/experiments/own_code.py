"""A user's methods, benchmarks and networks, named as `module:name`. It loads no torch."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

_IMPORT_PATH = re.compile(
    r"(?P<folder>.*[/\\](?=[\w-]+\.py:))?(?P<module>\w[\w.-]*?)(\.py)?:(?P<name>[\w.]+)"
)

# The top-level modules and packages that `load` has imported from the user's folders.
_local_modules: dict[str, ModuleType] = {}
# The modules that `load` was asked for.
_loaded: dict[str, ModuleType] = {}


def is_import_path(text: str) -> bool:
    return bool(_IMPORT_PATH.fullmatch(text))


def short_name(import_path: str) -> str:
    """`module:name`, however the way to the module was written."""
    return "{module}:{name}".format_map(_parts(import_path))


def load(import_path: str) -> Any:
    """What `module:name` or `path/to/file.py:name` stands for. The current folder is searched first."""
    parts = _parts(import_path)
    folder, before = os.path.abspath(os.path.expanduser(parts["folder"] or ".")), set(sys.modules)
    if parts["folder"] and not Path(folder, f"{parts['module']}.py").is_file():
        raise ValueError(f"There is no file {import_path.rpartition(':')[0]}. Check its path.")
    if folder not in sys.path:  # It stays there for the module's later imports, and for local workers.
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(parts["module"])
    except ImportError as error:
        raise ValueError(
            f"Cannot import {import_path} ({error}). Install what is missing, or work in its folder."
        ) from error
    if parts["folder"] and not _lies_in(module, Path(folder)):
        raise ValueError(f"Cannot import {import_path}, since {module} has its name. Rename the file.")
    _loaded[module.__name__] = module
    for name in sys.modules.keys() - before:
        if "." not in name and _lies_in(sys.modules[name], Path(folder)):
            _local_modules[name] = sys.modules[name]
    try:
        return attrgetter(parts["name"])(module)
    except AttributeError:
        place = getattr(module, "__file__", None) or module.__name__
        raise ValueError(f"{place} has no {parts['name']}. Name something that it defines.") from None


def pickled(value: Any) -> bytes:
    """`value` with the user's code that it needs, for a machine that lacks those files."""
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    added = [m for name, m in _local_modules.items() if sys.modules.get(name) is m and name not in registered]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def modules_holding(is_wanted: Callable[[Any], bool]) -> list[str]:
    """The names of those modules given to `load` that hold such a value."""
    return [name for name, module in _loaded.items() if any(map(is_wanted, vars(module).values()))]


def _parts(import_path: str) -> re.Match[str]:
    parts = _IMPORT_PATH.fullmatch(import_path)
    assert parts is not None
    return parts


def _lies_in(module: ModuleType, folder: Path) -> bool:
    """Directly, so that the libraries of a virtual environment in the folder do not."""
    attributes = getattr(module, "__dict__", {})
    places = attributes.get("__path__") or [attributes.get("__file__")]
    return any(place and Path(place).parent == folder for place in places)
