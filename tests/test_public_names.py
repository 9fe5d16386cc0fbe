"""What the API reference does not list is private by name."""

import pkgutil
import re
from pathlib import Path

import adahat_avalanche


def test_the_only_public_module_is_the_commands():
    modules = [module.name for module in pkgutil.iter_modules(adahat_avalanche.__path__)]
    assert [name for name in modules if not name.startswith("_")] == ["cli"]


def test_the_implementation_does_not_import_the_public_names():
    files = Path(adahat_avalanche.__file__).parent.glob("_internal/**/*.py")
    public_import = re.compile(r"^ *(from|import) adahat_avalanche\b(?!\._internal)", re.MULTILINE)
    assert [file for file in files if public_import.search(file.read_text(encoding="utf-8"))] == []
