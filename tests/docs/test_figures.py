"""The command that writes the measured figures, with small scripts in place of the benchmarks."""

import argparse
import math
import shutil
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import pages, report, tables

RATES = """
from benchmarks import tables, versus_llama_cpp as versus
tables.peer("llama.cpp", "b1")
tables.header("Work", "tokenmill", "llama.cpp", "ik", "Ratio", "Target", "Share")
rates = {"tokenmill": [90, 120, 100], "llama.cpp": [30, 30, 30], "ik": [60, 60, 80]}
versus.show("Decoding", versus.Work(16, 1.6, 8, is_headline=True), rates, 1.08)
"""
BREAKS = "from benchmarks import tables; tables.header('Load'); tables.row('early'); 1 / 0"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    for path in (pages.PAGE, pages.README):
        shutil.copyfile(report.ROOT / path, tmp_path / path)
    return tmp_path


def result(text, commit="abc"):
    origin = {"machine": "A box", "commit": commit, "date": "2027-01-01"}
    return origin | {"outcome": "finished", "seconds": 1, "records": [{"note": text}]}


def measure(root, monkeypatch, scripts, minutes=math.inf):
    monkeypatch.setattr(report, "commit", lambda: "def")
    monkeypatch.setattr(report, "command_of", lambda name, _: [sys.executable, "-c", scripts[name]])
    arguments = argparse.Namespace(only=list(scripts), minutes=minutes)
    return report.measure(root, pages.saved_results(root), arguments)


def test_the_pages_hold_the_saved_results():
    for path, text in pages.texts(report.ROOT, pages.saved_results(report.ROOT)).items():
        assert (report.ROOT / path).read_text("utf-8") == text, "run make figures ARGS=--redraw"


def test_a_failure_replaces_its_old_table_and_spares_the_others(root, monkeypatch):
    pages.write(root, {"loading": result("Stale."), "tiers": result("Kept.")})

    assert not measure(root, monkeypatch, {"loading": BREAKS, "llama-cpp": RATES})

    page, readme = ((root / path).read_text("utf-8") for path in (pages.PAGE, pages.README))
    assert "Stale." not in page
    assert "| early |\n\n**This benchmark failed" in page
    assert "Kept." in page
    assert "**Measured apart:** `tiers`, at commit abc" in page
    assert "**Peers:** llama.cpp (b1)." in page
    assert "| 60 (60 to 80) | 1.50 (1.25 to 2.00) | at least 1.6, missed | 108% |" in page
    assert "| Decoding, tokens/s | 100 | 60 (ik) | 1.50 | at least 1.6, missed |" in readme
    assert "`loading` failed" in " ".join(readme.split())
    assert "Decoding" in ElementTree.parse(root / pages.CHART).getroot().itertext()


def test_a_benchmark_that_does_not_fit_is_left_out(root, monkeypatch):
    assert measure(root, monkeypatch, {"llama-cpp": BREAKS}, minutes=1)
    assert pages.saved_results(root) == {}


def test_a_benchmark_that_hangs_is_stopped():
    outcome = report.run([sys.executable, "-c", "import time; time.sleep(1000)"], 0.1)["outcome"]
    assert outcome == "ran out of time"


def test_a_lost_marker_is_named(root):
    (root / pages.README).write_text("No markers.")
    with pytest.raises(ValueError, match="headlines"):
        pages.write(root, {})


def test_a_target_is_judged_by_the_median():
    assert tables.at_least(2, [1, 2, 2]) == "at least 2"
    assert tables.at_most(0.3, [0.1, 0.31, 0.4]) == "at most 0.3, missed"
