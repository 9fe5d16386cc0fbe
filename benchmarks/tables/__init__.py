"""The manual's tables, written from benchmarks/results by `python -m benchmarks.tables`.

In docs/some-page.md, what stands between `<!-- table: name -->` and `<!-- end -->` is made by the function
`name` in some_page.py. It yields the header, and then the rows, as lists of cells.
"""

import importlib
import re
from pathlib import Path

from .cells import versions_read

DOCS = Path(__file__).parents[2] / "docs"

_TABLE = re.compile(r"<!-- table: (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def with_fresh_tables(page: Path) -> str:
    return _TABLE.sub(lambda match: _table(page, match[1]), page.read_text(encoding="utf-8"))


def _table(page: Path, name: str) -> str:
    module = importlib.import_module(f".{page.stem.replace('-', '_')}", __name__)
    versions_read.clear()
    header, *rows = getattr(module, name)()
    lines = ["| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows]]
    if versions_read:
        lines += ["", f"<sub>Our runs are from version {', '.join(sorted(versions_read))}.</sub>"]
    return "\n".join([f"<!-- table: {name} -->", "", *lines, "", "<!-- end -->"])
