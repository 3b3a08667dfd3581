"""A view is one module, and the commands and the report follow from its declaration."""

import csv
import io
import json
import re
import shutil
import sys

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import spanbench
from spanbench.analysis import views as package
from spanbench.analysis.views.registry import RunViews, all_views, find_view
from spanbench.cli.main import app
from spanbench.report.html.run_page import run_page
from tests.analysis.traces import op, predict, stored
from tests.support import ROOT

NEW_VIEW = """
from spanbench.analysis.statistics.scored_pass import batch_times_ns
from spanbench.analysis.table import Column, Table, Unit
from spanbench.analysis.views.base import SCORED_PASS, Tab, View


def _table(request):
    times_ns = batch_times_ns(request.run)
    rows = [
        {"end": "slowest", "time_ns": int(times_ns.max())},
        {"end": "fastest", "time_ns": int(times_ns.min())},
    ]
    columns = [Column("end", "End"), Column("time_ns", "Time", Unit.NS)]
    return Table(VIEW.name, "Extreme batches", columns, rows, SCORED_PASS)


VIEW = View(
    name="extremes",
    help="How far apart are batches?",
    build=_table,
    aliases=("range",),
    groups=("end",),
    tabs=(Tab("Extremes", "time_ns", "Time of one batch"),),
)
"""


@pytest.fixture
def new_view(tmp_path, monkeypatch):
    """Add one file to the package of views, and nothing else."""
    (folder := tmp_path / "more_views").mkdir()
    (folder / "extremes.py").write_text(NEW_VIEW)
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    all_views.cache_clear()
    yield
    all_views.cache_clear()
    sys.modules.pop(f"{package.__name__}.extremes", None)


@pytest.fixture
def untraced(tmp_path):
    (cell,) = (ROOT / "tests/fixtures/sweep-format-1/cells").iterdir()
    run = spanbench.load(shutil.copytree(cell, tmp_path / "untraced"))
    assert run.trace is None
    return run


def stdout_of(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


def section(run, title):
    return next(each for each in run_page(run).sections if each.title == title)


@pytest.mark.parametrize("command", ["show", "profile"])
def test_a_new_view_is_in_the_help(new_view, command):
    text = " ".join(re.findall(r"[\w?]+", stdout_of(command, "--help")))
    assert "extremes How far apart are batches?" in text
    assert "cause end" in text


@pytest.mark.parametrize(("typed", "offered"), [("--by ex", "extremes"), ("--group e", "end")])
def test_a_new_view_is_completed(new_view, typed, offered):
    shell = {
        "_SPANBENCH_COMPLETE": "complete_bash",
        "COMP_WORDS": f"spanbench show run {typed}",
        "COMP_CWORD": "4",
    }
    assert CliRunner().invoke(app, prog_name="spanbench", env=shell).stdout.split() == [offered]


def test_a_new_view_of_an_untraced_run_is_printed_in_every_format(new_view, untraced):
    batches = pq.read_table(untraced.folder / "performance/batches.parquet").to_pylist()
    times_ns = sorted(batch["end_ns"] - batch["start_ns"] for batch in batches)
    show = ("show", untraced.folder, "--by")

    shown = json.loads(stdout_of(*show, "extremes", "--json"))
    assert shown["view"] == "extremes"
    assert [row["time_ns"] for row in shown["rows"]] == [times_ns[-1], times_ns[0]]
    text = stdout_of(*show, "Range", "--group", "end", "--csv", "--sort", "time:asc", "--top", 1)
    assert list(csv.reader(io.StringIO(text)))[1:] == [["fastest", str(times_ns[0])]]
    assert "slowest" in stdout_of(*show, "extremes")


def test_a_new_view_has_a_tab_in_the_report(new_view, untraced):
    (tabs,) = section(untraced, "Time").blocks
    chart, table = tabs.panels["Extremes"]
    assert (chart.title, table.name) == ("Time of one batch", "extremes")
    assert chart.layout["yaxis"]["ticktext"] == ["slowest", "fastest"]


def test_tabs_that_describe_different_passes_each_say_which(new_view):
    time = section(spanbench.load(ROOT / "tests/fixtures/run-format-1"), "Time")
    sources = {label: panel[-1].source for label, panel in time.blocks[0].panels.items()}
    assert time.note == ""
    assert "traced" in sources["Stages"]
    assert "traced" not in sources["Extremes"]
    assert "scored" in sources["Extremes"]


def test_memory_has_no_tab_of_layers_if_the_trace_has_none(tmp_path):
    run = stored(tmp_path / "run", predict(0, 10, op("Gemm", 1, 2, op_allocated_bytes=8)))
    assert list(section(run, "Memory").blocks[-1].panels) == ["Operators"]


def test_a_table_is_named_after_its_view():
    views = RunViews(spanbench.load(ROOT / "tests/fixtures/run-format-1"))
    names = {name: table.name for name in all_views() if (table := views.table_if_any(name))}
    assert {"layer", "stage"} <= names.keys()
    assert list(names) == list(names.values())


def test_no_name_or_alias_hides_another():
    for view in all_views().values():
        assert all(find_view(name) is view for name in (view.name, *view.aliases))


def test_every_view_is_documented():
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/analysis.md").read_text(), re.M)
    assert set(all_views()) <= set(documented)
