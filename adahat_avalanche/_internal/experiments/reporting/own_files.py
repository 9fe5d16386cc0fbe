"""Replace the files of an earlier report, and no file that the user wrote or edited."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from adahat_avalanche._internal.files import atomic_write

_CHECKSUMS = ".report.json"

# Where no checksum was noted, as up to release 0.4, our files are known by their whole shape.
_SHAPES = {
    "table.md": rb"\| Method \| Seeds \| AA \(%\) [^\n]*\n(\|[^\n]*\n)+",
    "table.csv": rb"Method,Seeds,AA \(%\) mean,AA \(%\) std.*",
    "table.tex": rb"\\begin\{tabular\}\{lr+\}\n\\toprule\nMethod & Seeds & AA \(\\%\).*\\end\{tabular\}\n",
    "report.html": rb"<!doctype html>\n.*?<title>Results on .*?<h2>Each method</h2>.*</html>\s*",
}


def replace_own_files(folder: Path, contents: Mapping[str, bytes | None]) -> list[Path]:
    """Write each file, or delete it if its content is None, and return those that were written."""
    checksums, written = _noted_checksums(folder), []
    for name, content in contents.items():
        path = folder / name
        if name not in checksums and not _is_ours(path, None, content):
            _move_aside_if_of_our_shape(path)
        if path.exists() and not _is_ours(path, checksums.get(name), content):
            if content is not None:
                logging.getLogger(__name__).warning(
                    f"{path} is left as it is, as you wrote or edited it. Move it away to get a new one."
                )
        elif content is None:
            path.unlink(missing_ok=True)
        else:
            with atomic_write(path) as file:
                file.write(content)
            checksums[name] = _checksum(content)
            with atomic_write(folder / _CHECKSUMS) as file:
                file.write(json.dumps(checksums).encode())
            written.append(path)
    return written


def _is_ours(path: Path, checksum: str | None, new_content: bytes | None) -> bool:
    if not path.is_file():
        return False
    content = path.read_bytes()
    return content == new_content or _checksum(content) == checksum


def _move_aside_if_of_our_shape(path: Path) -> None:
    """It is from an earlier report, but the user may have edited its cells since."""
    if path.name in _SHAPES and path.is_file() and re.fullmatch(_SHAPES[path.name], path.read_bytes(), re.S):
        names = (path.with_stem(f"{path.stem}-earlier-{number}") for number in count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        logging.getLogger(__name__).warning(f"The earlier {path.name} is kept as {kept}.")


def _noted_checksums(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / _CHECKSUMS).read_bytes()))
    except FileNotFoundError, TypeError, ValueError:
        return {}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
