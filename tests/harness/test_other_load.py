import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import spanbench
from spanbench.analysis.sweep import open_sweep
from spanbench.analysis.views.registry import RunViews
from spanbench.conf.settings import check_settings
from spanbench.harness.supervisor.other_load import Usage, competing_cores, read_usage
from spanbench.report.findings.summary import headline
from spanbench.report.tables.sweep import cautions
from spanbench.report.terminal.progress import ProgressDisplay
from spanbench.workflows.mlperf.audit import audit_run
from spanbench.workflows.profile.in_child import ProfileOptions, profile_model
from tests.support import ROOT, factory
from tests.workflows.compare.stored import stored_run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("window_s", "others_s", "threads", "cores"),
    [(2, 2, 4, 1), (2, 2, 2, None), (2, 0.4, 4, None), (1, 1, 4, None), (2, 5, 2, 2.5)],
)
def test_only_work_that_leaves_too_few_cpus_counts(monkeypatch, window_s, others_s, threads, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 4)
    assert competing_cores(Usage(5, 7), Usage(5 + window_s, 7 + others_s), threads) == cores


def test_the_childs_own_work_is_not_counted_as_other_work(monkeypatch):
    """The child and the process that it starts spin, while the machine's own counts stand still."""
    standing = psutil.cpu_times(percpu=True)
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: standing)
    script = """
import os, time
input()
os.fork() and os.wait()
while time.process_time() < 0.4: pass
print(flush=True)
os.getpid() == os.getpgrp() and input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", script], bufsize=0, **pipes) as child:
        before = read_usage(child.pid)
        child.stdin.write(b"\n")
        assert [child.stdout.readline(), child.stdout.readline()] == [b"\n"] * 2
        after = read_usage(child.pid)
        child.stdin.write(b"\n")
    # Each used 0.4 s of CPU time, less what Python's start-up took before the first reading.
    assert 0.65 < before.others_s - after.others_s < 0.9


@pytest.mark.alone
def test_a_busy_neighbour_is_reported(cli):
    flags = ("--input", "x:4:float32", "--duration", 2, "--threads", len(os.sched_getaffinity(0)))
    spin = [sys.executable, "-c", "while True: pass"]
    neighbours = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        done = cli("run", factory("spins_1_ms"), *flags, "--out", "out")
    finally:
        for neighbour in neighbours:
            neighbour.kill()
    cores = spanbench.load("out").performance.competing_cores
    assert cores >= 0.8
    assert f"{cores:.1f} " in done.out


@pytest.fixture
def all_cores_taken(monkeypatch):
    """Make the parent read that other processes use every CPU, without loading the machine."""

    def read(pid):
        now_s = time.perf_counter()
        return Usage(now_s, now_s * len(os.sched_getaffinity(0)))

    for module in ("other_load", "process"):
        monkeypatch.setattr(f"spanbench.harness.supervisor.{module}.read_usage", read)
    return len(os.sched_getaffinity(0))


def test_a_profile_says_so_above_every_view(all_cores_taken):
    settings = check_settings("profile", model="digits-mlp", backend="numpy")
    with ProgressDisplay(quiet=True) as display:
        run = profile_model(settings, ProfileOptions(None, None, False), display)
    assert run.trace.competing_cores == all_cores_taken
    assert f"{all_cores_taken:.1f} cores" in RunViews(run).table("stage").source


def test_a_profile_in_the_users_process_records_it(all_cores_taken):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(2, 2)
    with spanbench.profile(model, trace_level="model") as profile:
        model(torch.ones(1, 2))
    assert profile.run.trace.competing_cores == all_cores_taken


def test_a_peak_is_doubted_if_any_probe_was_busy():
    server = {"scenario": "Server", "qps": 9, "max_latency_ms": 5}
    server["loadgen.server_target_latency_percentile"] = 0.99
    run = spanbench.load(stored_run("peak", [1, 1], performance={"peak_qps": 9}, **server))
    path = (run.folder / "repeats").rename(run.folder / "probes") / "1/result.json"
    assert "busy" not in headline(run, run.performance)[1]
    probe = json.loads(path.read_text())
    probe["performance"]["competing_cores"] = 1
    path.write_text(json.dumps(probe))
    assert "busy" in headline(run, run.performance)[1]


@pytest.mark.full
def test_an_audit_says_which_pass_was_busy(all_cores_taken):
    run = spanbench.run("digits-mlp", backend="numpy", duration=1.6)
    with ProgressDisplay(quiet=True) as display:
        (verdict,) = audit_run(run, ["TEST04"], display)
    assert re.search("cores during the run.*cores during this test", verdict.checks[0].detail)


def test_a_sweep_names_the_cell():
    folder = Path(shutil.copytree(ROOT / "tests/fixtures/sweep-format-1", "sweep"))
    (path,) = folder.glob("cells/*/result.json")
    path.write_text(path.read_text().replace('"traced":', '"competing_cores": 1.0, "traced":'))
    (caution,) = [text for text in cautions(open_sweep(folder)) if "CPU" in text]
    assert caution.startswith("batch=8 dtype=float32: ")


def test_a_comparison_says_so_beside_its_verdict(cli):
    folders = [stored_run(name, [ms, ms * 1.01, ms * 1.02]) for name, ms in (("a", 1), ("b", 9))]
    warning = r"CPU.*\b1 pass"
    assert not re.search(warning, cli("compare", *folders).out)
    path = folders[1] / "repeats/2/result.json"
    path.write_text(path.read_text().replace('"traced":', '"competing_cores": 1.0, "traced":'))
    assert re.search(warning, cli("compare", *folders).out)
    assert re.search(warning, cli("compare", *folders, "--json").err)
