"""Whether the first finding names a planted inefficiency, and whether its command helps."""

import json
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import typer

from benchmarks.inefficiencies import KINDS, planted_run
from benchmarks.rounds import Rounds, Row, TargetRow
from spanbench.cli.main import app
from spanbench.conf.settings import check_settings
from spanbench.report.terminal.progress import ProgressDisplay
from spanbench.report.units import duration_ns
from spanbench.store import layout
from spanbench.store.result import has_latencies
from spanbench.workflows.run.plan import plan_run
from spanbench.workflows.trials.runner import TrialRunner

ROUNDS = 6
PLANTED, CONTROL, FIXED = "planted", "planted again (A/A)", "its command"


def findings() -> list[Row]:
    """Findings, five planted inefficiencies: median latency, or in Offline the time per sample"""
    with tempfile.TemporaryDirectory() as folder:
        return [row for kind in KINDS for row in _rows(kind, Path(folder))]


def _rows(kind: str, folder: Path) -> list[Row]:
    arguments = [*planted_run(kind, folder), "--duration", "0.3"]
    _spanbench("run", *arguments, "--out", str(folder / kind))
    found = json.loads(_spanbench("show", str(folder / kind), "--json"))["rows"]
    first = found[0]["kind"] if found else "none"
    named = TargetRow(f"{kind}: first finding", first, target=kind, met=first == kind)
    if not (own := next((row for row in found if row["kind"] == kind), None)):
        return [named]
    planted = _prepared(arguments, folder / f"{kind}-planted")
    fixed = _prepared(shlex.split(own["command"])[2:], folder / f"{kind}-fixed")
    runners = {PLANTED: planted, CONTROL: planted, FIXED: fixed}
    rounds = Rounds({name: partial(_time_ns, each) for name, each in runners.items()}, ROUNDS)
    ratio = rounds.ratio(FIXED, PLANTED)
    figure = f"{duration_ns(rounds.median(FIXED))}; said up to {min(0.99, own['saving']):.0%} less"
    return [
        named,
        *rounds.rows(PLANTED, duration_ns, ())[:2],
        TargetRow(FIXED, figure, ratio, target="interval under 1", met=ratio.high < 1),
    ]


def _spanbench(*arguments: str) -> str:
    command = [sys.executable, "-m", "spanbench", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    # Status 3 is a run that is INVALID, which a planted fault may make it.
    if done.returncode not in (0, 3):
        raise RuntimeError(done.stderr)
    return done.stdout


def _prepared(arguments: list[str], folder: Path) -> TrialRunner:
    """Prepare what `spanbench run` would run, so that each round costs only its timed pass."""
    command = typer.main.get_command(app).commands["run"]  # type: ignore[attr-defined]
    given = command.make_context("run", list(arguments)).params
    given = {name: value for name, value in given.items() if value}
    given["options"] = dict(text.split("=", 1) for text in given.get("options", ()))
    runner = TrialRunner(plan_run(check_settings(**given, out=folder)), ProgressDisplay(quiet=True))
    runner.prepare()
    runner.size()
    return runner


def _time_ns(runner: TrialRunner) -> float:
    trial = runner.time(layout.REPEATS)
    assert trial.performance
    if has_latencies(trial):
        return trial.performance.latency_ns["p50"]
    return 1e9 / trial.performance.samples_per_second
