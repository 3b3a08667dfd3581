import csv
import io
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import spanbench
from tests.support import COMMAND, ROOT, logged, result_in
from tests.workflows.sweep.factories import FIXED_S, ITEM_S

pytestmark = pytest.mark.slow

FACTORIES = Path(__file__).with_name("factories.py")
BRIEF = ("--input", "x:1:float32", "--user-conf", "user.conf", "--trace-level", "none")
USER_CONF = "*.*.min_duration = 0\n*.Offline.min_query_count = 8\n"


@pytest.fixture(autouse=True)
def model_files(in_an_empty_folder, monkeypatch):
    shutil.copy(FACTORIES, "model.py")
    Path("user.conf").write_text(USER_CONF)
    monkeypatch.setenv("SWEEP_LOG", str(Path("loads.txt").absolute()))


def arguments(*more, model="by_shape"):
    return ["sweep", f"model.py:{model}", *BRIEF, "--scenario", "Offline", *more]


def cells_run():
    """The cells whose model has been prepared since the last look, as the model itself saw."""
    lines = Path("loads.txt").read_text() if Path("loads.txt").exists() else ""
    Path("loads.txt").unlink(missing_ok=True)
    return re.findall(r"length-(\d+)-\w+/logs/prepare", lines)


def start_and_hold(command):
    Path("hold").touch()
    process = subprocess.Popen(
        # A test runner started in the background would pass on an ignored SIGINT.
        ["env", "--default-signal=INT", COMMAND, *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    while not Path("held").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
    return process


def test_each_cell_runs_with_its_own_values(cli):
    done = cli(*arguments("--vary", "batch=1,4", "--vary", "length=2,20", "--out", "s", "--csv"))
    assert done.status == 0
    assert re.search(r"\d+ s\b.*\n\[1/4\]", done.err)
    assert done.out == Path("s/sweep.csv").read_text()
    rows = list(csv.DictReader(io.StringIO(done.out)))
    assert [(row["batch"], row["length"]) for row in rows] == [
        *(("1", "2"), ("1", "20"), ("4", "2"), ("4", "20"))
    ]
    for row in rows:
        folder, batch, length = Path("s", row["folder"]), int(row["batch"]), int(row["length"])
        assert float(row["samples_per_second"]) == logged(folder)["result_samples_per_second"]
        log = (folder / "logs/performance.log").read_text()
        assert set(re.findall(r"^shape (.*)", log, re.MULTILINE)) == {f"{batch} {length}"}
        # A busy machine can lengthen a sleep by any amount, so the upper limit is a measured one.
        slept_ns = 1e9 * (FIXED_S + ITEM_S * batch * length)
        batches = spanbench.load(folder).batches()
        longest_ns = max(batches["end_ns"].to_numpy() - batches["start_ns"].to_numpy())
        assert slept_ns <= int(row["p50_ns"]) <= longest_ns
        assert float(row["mean_batch_size"]) == batch
        assert int(row["peak_memory_bytes"]) > 10_000_000
    assert [path.parent.name for path in Path("s").rglob("report.html")] == ["s"]


def test_failures_are_recorded_and_only_retried_on_request(cli):
    command = arguments("--vary", "length=13,99,66,2", "--out", "s")
    done = cli(*command, "--json")
    rows = json.loads(done.out)["rows"]
    assert done.status == 1
    assert [row["status"] for row in rows] == ["failed", "out_of_memory", "out_of_memory", "ok"]
    assert [row["samples_per_second"] is None for row in rows] == [True, True, True, False]
    assert cells_run() == ["13", "99", "66", "2"]

    again = cli(*command)
    assert (again.status, cells_run()) == (1, [])
    assert "=[bold]<b>unlucky</b>" in again.out
    assert "4 cells: 1 ok, 1 failed, 2 out of memory" in again.out
    assert cli(*arguments("--vary", "length=13,2", "--out", "s", "--retry")).status == 1
    assert cells_run() == ["13"]


def test_a_sweep_killed_half_way_finishes_on_rerun(cli):
    command = arguments("--vary", "length=1,2,77,3")
    process = start_and_hold(command)
    rival = cli(*command)
    assert rival.status == 2
    assert re.search("running.*runs/sweep-", rival.error)
    process.kill()
    process.communicate()
    assert cells_run() == ["1", "2", "77"]

    Path("hold").unlink()
    done = cli(*command)
    assert (done.status, cells_run()) == (0, ["77", "3"])
    assert re.search(r"\b2 finished", done.err)
    assert "4 cells: 4 ok" in done.out
    (folder,) = Path("runs").iterdir()
    assert [result_in(cell)["status"] for cell in (folder / "cells").iterdir()] == ["ok"] * 4


@pytest.mark.full
def test_ctrl_c_shows_what_has_finished():
    process = start_and_hold(arguments("--vary", "length=1,77", "--out", "s"))
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    assert process.returncode == 130
    assert "2 cells: 1 ok, 1 missing" in out
    assert "same command" in err.splitlines()[-1]
    assert Path("s/report.html").is_file()


@pytest.mark.full
def test_an_edit_to_the_model_stops_the_sweep_and_its_cell_is_not_kept():
    process = start_and_hold(arguments("--vary", "length=77,1", "--out", "s"))
    Path("model.py").write_text(FACTORIES.read_text() + "\n# edited")
    Path("hold").unlink()
    _, err = process.communicate()
    assert process.returncode == 1
    assert re.search("model.*changed", err)
    assert json.loads(Path("s/sweep.json").read_text())["cells"] == []
    assert not any(Path("s/cells").iterdir())


@pytest.mark.full
def test_a_larger_grid_reuses_cells_and_a_different_sweep_is_refused(cli):
    def sweep(lengths, *more):
        return cli(*arguments("--vary", f"length={lengths}", "--out", "s", *more))

    assert (sweep("1").status, cells_run()) == (0, ["1"])
    assert (sweep("2,01", "--timeout", "99").status, cells_run()) == (0, ["2"])
    assert "1 cell: 1 ok" in sweep("1").out
    assert (sweep("1,2").status, cells_run()) == (0, [])

    state = Path("s/sweep.json").read_text()
    assert re.search("dtype.*float64", sweep("1", "--dtype", "fp64").error)
    assert re.search("length.*threads", sweep("1", "--vary", "threads=1").error)
    Path("user.conf").write_text(USER_CONF + "# edited")
    assert "user_conf" in sweep("1").error
    Path("user.conf").write_text(USER_CONF)
    Path("model.py").write_text(FACTORIES.read_text() + "\n# edited")
    refused = sweep("1")
    assert refused.status == 2
    assert re.search("model.*changed", refused.error)
    assert (Path("s/sweep.json").read_text(), cells_run()) == (state, [])


def test_an_invalid_cell_has_no_numbers(cli):
    Path("user.conf").write_text("*.*.min_duration = 0\n*.*.min_query_count = 4\n")
    command = ["sweep", "model.py:by_shape", *BRIEF, "--vary", "qps=100", "--max-latency-ms", 1]
    done = cli(*command, "--out", "s", "--json")
    (row,) = json.loads(done.out)["rows"]
    assert logged(Path("s", row["folder"]))["result_validity"] == "INVALID"
    assert (done.status, row["status"]) == (3, "invalid")
    assert row["samples_per_second"] is row["p99_ns"] is row["peak_memory_bytes"] is None


def test_a_mistake_that_every_cell_meets_is_bad_input(cli):
    done = cli("sweep", "model.py:by_shape", "--vary", "threads=1")
    assert done.status == 2
    assert "--input" in done.error


@pytest.mark.full
def test_a_failure_of_the_trace_alone_keeps_the_score(cli):
    command = arguments("--vary", "length=1", "--trace-level", "library", model="fails_when_traced")
    done = cli(*command, "--json")
    (row,) = json.loads(done.out)["rows"]
    assert (done.status, row["status"]) == (0, "ok")
    assert row["samples_per_second"] > 0
    assert re.search("trace.*MemoryError", row["error"])


@pytest.mark.full
def test_a_cell_that_two_values_rule_out_fails_and_a_built_in_needs_no_input(cli):
    command = ["sweep", "digits-mlp", "--user-conf", "user.conf", "--scenario", "Offline"]
    command += ["--backend", "numpy", "--trace-level", "none", "--vary", "length=64"]
    command += ["--threads", 1, "--count", 100]
    done = cli(
        *command,
        "--vary",
        "mode=accuracy,performance",
        "--vary",
        "dataset=digits,synthetic",
        "--json",
    )
    rows = json.loads(done.out)["rows"]
    assert [row["status"] for row in rows] == ["ok", "failed", "ok", "ok"]
    assert rows[0]["top1"] > 90
    assert re.search("synthetic.*labels", rows[1]["error"])


@pytest.mark.full
@pytest.mark.alone
def test_the_gpt2_example_runs_and_names_its_top_operators(cli):
    example = ROOT / "examples/gpt2-sweep/sweep.toml"
    flags = ("--vary", "batch=4", "--vary", "length=128,1024", "--threads", 1, "--duration", 0.3)
    done = cli("sweep", os.path.relpath(example), *flags, "--trace-queries", 4, "--json")
    short, long = json.loads(done.out)["rows"]
    assert done.status == 0
    assert long["p50_ns"] > 3 * short["p50_ns"]
    # Which one leads depends on the machine, but it is one that does arithmetic.
    assert any(word in long["top_operator"] for word in ("attention", "mm", "mul", "tanh", "add"))
