import base64
import html
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from experiments.reporting.made_up_results import AWKWARD_NAME, result

from adahat_avalanche._internal.experiments.reporting.own_files import replace_own_files
from adahat_avalanche._internal.experiments.reporting.report import report


def store(directory, runs):
    for number, run in enumerate(runs):
        run.save(directory / str(number))
    return directory


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    sweep = [result(gated=True, alpha=1e-7), result(alpha=1e-6)]
    runs = [*sweep, result(AWKWARD_NAME, benchmark="other")]
    return report(store(tmp_path_factory.mktemp("results"), runs))


def test_the_table_is_written_in_three_formats(page):
    assert page.name == "report.html"
    for name in "table.md", "table.csv", "table.tex":
        assert "alpha=1e-07" in page.with_name(name).read_text("utf-8")


def test_each_benchmark_has_the_figures_that_its_runs_allow(page):
    titles = re.findall(r"<(?:h1|figcaption)>(\w+ \w+)", page.read_text("utf-8"))
    assert titles == [
        *["Results on", "Average accuracy", "Accuracy matrix"],
        *["Results on", "Average accuracy", "Network capacity", "Average accuracy"],
        *["Accuracy matrix", "Cumulative masks", "Adjustment rates", "Accuracy matrix"],
    ]


def test_the_page_needs_no_other_file(page):
    sources = re.findall(r'(?:src|href)="([^"]*)"', page.read_text("utf-8"))
    assert len(sources) == 9
    for source in sources:
        svg = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        links = [value for node in svg.iter() for name, value in node.items() if name.endswith("href")]
        assert all(link.startswith(("#", "data:")) for link in links)


def test_a_methods_name_stays_text(page):
    text = page.read_text("utf-8")
    assert f"<td>{html.escape(AWKWARD_NAME)}</td>" in text
    assert "<i>" not in text


def test_another_process_makes_the_same_page_without_torch(tmp_path):
    first = report(store(tmp_path, [result("mine")])).read_bytes()
    script = f"import sys, {report.__module__} as r; r.report(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert (tmp_path / "report.html").read_bytes() == first


EARLIER = {
    "table.md": "| Method | Seeds | AA (%) |\n| :-- | --: | --: |\n| hat | 1 | 90.00 |\n",
    "table.csv": "Method,Seeds,AA (%) mean,AA (%) std\nhat,1,90.0,\n",
    "table.tex": "\\begin{tabular}{lrr}\n\\toprule\nMethod & Seeds & AA (\\%) \\\\\n\\end{tabular}\n",
    "report.html": "<!doctype html>\n<title>Results on toy</title>\n<h2>Each method</h2>\n</html>",
}


def test_a_report_replaces_its_own_files_of_any_release_and_no_others(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(f"{report.__module__}._page", lambda results: str(len(results)))
    monkeypatch.setattr("shutil.which", lambda name: None)
    for name, text in (EARLIER | {"table.pdf": "mine"}).items():
        (tmp_path / name).write_text(text)
    report(store(tmp_path, [result("ewc")]))
    assert [name for name, text in EARLIER.items() if (tmp_path / name).read_text() == text] == []
    assert "left as it is" not in caplog.text

    edited = (tmp_path / "table.tex").read_text().replace("EWC", "Elastic")
    (tmp_path / "table.tex").write_text(edited)
    report(store(tmp_path, [result("ewc"), result("lwf")]))
    assert "lwf" in (tmp_path / "table.md").read_text()
    assert [(tmp_path / name).read_text() for name in ("table.tex", "table.pdf")] == [edited, "mine"]
    assert "table.tex is left as it is" in caplog.text


def test_an_edited_table_outlives_the_loss_of_the_checksums(tmp_path):
    edits = [EARLIER["table.md"].replace("hat", name) for name in ("Ours", "Theirs")]
    for edit in edits:
        (tmp_path / "table.md").write_text(edit)
        replace_own_files(tmp_path, {"table.md": b"new"})
        (tmp_path / ".report.json").unlink()
    assert [path.read_text() for path in sorted(tmp_path.glob("table*"))] == [*edits, "new"]


@pytest.mark.parametrize("name", EARLIER)
def test_a_users_file_that_was_there_first_is_skipped(name, tmp_path, caplog):
    (tmp_path / name).write_text("My notes\n" + EARLIER[name])
    assert replace_own_files(tmp_path, {name: b"new"}) == []
    assert (tmp_path / name).read_text().startswith("My notes")
    assert name in caplog.text


def test_a_folder_without_results_is_an_error_and_stays_empty(tmp_path):
    with pytest.raises(ValueError, match="no finished run"):
        report(tmp_path)
    assert not list(tmp_path.iterdir())
