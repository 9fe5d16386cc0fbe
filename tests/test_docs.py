"""The manual's examples run, its links lead somewhere, and it names every public name."""

import re
from pathlib import Path

import pytest

import adahat_avalanche
from benchmarks.tables import with_fresh_tables

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_lists_the_public_names():
    listed = re.findall(r"^::: adahat_avalanche\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(adahat_avalanche.__all__)


def test_every_public_name_loads_and_appears_in_an_example():
    code = "\n".join(example for page in PAGES for example in examples(page))
    assert all(getattr(adahat_avalanche, name).__doc__ for name in adahat_avalanche.__all__)
    assert [name for name in adahat_avalanche.__all__ if not re.search(rf"\b{name}\b", code)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_agree_with_the_stored_results(page):
    assert page.read_text() == with_fresh_tables(page), "Run python -m benchmarks.tables"
