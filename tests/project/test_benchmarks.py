"""The benchmark's tables, its worker processes, and the page and chart that hold its figures."""

import re
import textwrap

import pytest
from support import ROOT

from benchmarks import __main__ as command
from benchmarks import chart, tables, workers

PAGE = chart.PAGE.read_text("utf-8")

JOBS = """
    import os, time
    from benchmarks import workers
    from benchmarks.tables import Peer, Table

    rehearsed = []

    def fine():
        rehearsed.append(workers.rehearsing)
        os.makedirs(os.environ["TRITON_CACHE_DIR"], exist_ok=True)
        return 0.5 if rehearsed[0] else "not compiled ahead"

    def wrong():
        raise workers.WrongResult("by 3")

    def hangs():
        time.sleep(0 if workers.rehearsing else 60)

    def cold():
        return [str(rehearsed), os.listdir(os.path.dirname(os.environ["TRITON_CACHE_DIR"])) or "empty"]

    def report():
        peers = {"hangs": Peer(hangs), "dies": Peer(os._exit, 1), "raises": Peer(int, "x"), "wrong": Peer(wrong)}
        yield Table("Peers", ["Peer", "Speed"], {name: [fine, peer] for name, peer in peers.items()}, paired=True)
        yield Table("Mean", ["Job", "Speed"], {"slow": [lambda: 1.0], "fine": [lambda: 4.0]}, mean=True)
        yield Table("Cold", ["Job", "Rehearsals", "Caches"], {"cold": [cold]}, cold=lambda: rehearsed.append("warm-up"))
        yield Table("Ours", ["Job", "Speed"], {"wrong": [wrong]})
"""


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    (tmp_path / "made_up_jobs.py").write_text(textwrap.dedent(JOBS))
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(workers, "PEER_SECONDS", 3)
    return ["made_up_jobs"]


def test_no_failure_of_a_peer_stops_a_run(jobs, capsys):
    assert command.run(jobs, 2, "Peers|Mean|Cold")
    found = tables.read(capsys.readouterr().out)
    assert [row[1] for row in found["Peers"][1:]] == [
        "0.50 (stopped)",
        "0.50 (failed)",
        "0.50 (failed)",
        "0.50 (wrong)",
    ]
    assert found["Cold"][1:] == [["cold", "['warm-up']", "empty"]]
    assert found["Mean"][2:] == [["fine", "4.00"], ["geometric mean", "2.00"]]


def test_a_wrong_result_of_ours_fails_the_run(jobs, capsys):
    assert not command.run(jobs, 1, "Ours")
    printed = capsys.readouterr()
    assert tables.read(printed.out) == {"Ours": [["Job", "Speed"], ["wrong", "wrong"]]} and "by 3" in printed.err


def test_the_page_holds_the_tables_that_the_benchmark_prints(torch):
    def outline(table):
        return list(table.columns), [*table.rows, *[tables.MEAN] * table.mean]

    printed = [table for group in command.GROUPS for table in workers.tables_of(f"benchmarks.{group}").values()]
    held = {title: (header, [row[0] for row in rows]) for title, (header, *rows) in tables.read(PAGE).items()}
    assert held == {table.title: outline(table) for table in printed}


def test_a_runs_tables_replace_those_of_the_page():
    page = "Text.\n\n**A**\n\n| x | y |\n|---|---|\n| p | 1 |\n| q | 2 |\n\nMore.\n\n**B**\n\n| x |\n|---|\n| p |\n"
    run = "A GPU\n\n**A**\n\n| x | y |\n|---|---|\n| p | 3 |\n"
    assert tables.replaced(page, run + "a compiler complains\n| q | 2 |\n\n[3 s] Measured.\n") == page.replace(
        "| 1 |", "| 3 |"
    )
    with pytest.raises(ValueError, match="lacks the row q"):
        tables.replaced(page, run)
    with pytest.raises(ValueError, match="no table"):
        tables.replaced(page, run.replace("**A", "**C"))


def test_the_chart_is_current():
    """Its digest of the figures is compared, since the bytes depend on the release of matplotlib."""
    drawn = chart.CHART.read_text("utf-8")
    assert chart.figures(PAGE).digest() in drawn, "run python -m benchmarks.chart"


def test_the_chart_is_the_same_each_time_and_shows_losses():
    pytest.importorskip("matplotlib")
    shown = chart.Figures({"Work": {"`slow`": 0.3, "fast": 1.5}}, {"scan": [(0.5, 0.9), (0.9, 0.5)]})
    drawn = chart.draw(shown)
    assert drawn == chart.draw(shown)
    assert {"slow", "0.30", "fast", "1.50"} <= set(re.findall(r">([^<>]+)</text>", drawn))
