"""The self-test, which plants faults in models and looks for them in the views of their runs."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spanbench.agents.lookup import backends_with, get_backend
from spanbench.analysis.table import Column, Figure, Row, Table, Unit
from spanbench.analysis.trace.span_tree import ViewUnavailableError
from spanbench.analysis.views.registry import RunViews
from spanbench.conf.settings import check_settings
from spanbench.errors import RunError
from spanbench.report.units import format_cell
from spanbench.store.run_folder import Run
from spanbench.workflows import planted_tails
from spanbench.workflows.run.listeners import ProgressOnlyListener, RunListener
from spanbench.workflows.trials.policies import run_model

TOLERANCE = 0.1
_QUERIES, _TAIL_QUERIES = 25, 1000
_LEAST_SHARE = 0.6
# These thresholds are half of the smallest fault, and far above anything in the clean model.
_LEAST_NS, _LEAST_BYTES = 10e6, 100e6
_COLUMNS = (
    Column("name", "Planted"),
    Column("layer", "In layer"),
    Column("found_layer", "Found in"),
    Column("found_ns", "Time", Unit.NS),
    Column("found_bytes", "Memory", Unit.BYTES),
    Column("found_cause", "Tail"),
    Column("passed", "Passed"),
    Column("planted_ns", "Planted time", Unit.NS, optional=True),
    Column("planted_bytes", "Planted memory", Unit.BYTES, optional=True),
)


@dataclass(frozen=True)
class Fault:
    name: str
    layer: str | None
    delay_ns: int = 0
    size_bytes: int = 0


FAULTS = (
    Fault("nothing (control)", None),
    Fault("50 ms sleep", "h.1.attn", delay_ns=50_000_000),
    Fault("500 MB temporary", "h.2.mlp.act", size_bytes=500_000_000),
    Fault("20 ms with 200 MB", "h.3.ln_1", delay_ns=20_000_000, size_bytes=200_000_000),
)


@dataclass(frozen=True)
class TailFault:
    name: str
    kind: str | None
    """The kind of cause that the tail view must name."""


TAIL_FAULTS = (
    TailFault("no tail (control)", None),
    TailFault("a sleep", "blocked"),
    TailFault("extra arithmetic", "compute"),
    TailFault("fresh memory", "page_faults"),
    TailFault("a garbage collection", "gc"),
    TailFault("one slow input", "input"),
    TailFault("a process on the core", "cpu_wait"),
)


def run_selftest(listener: RunListener) -> Table:
    runs = []
    faults: list[Fault | TailFault] = [*FAULTS, *TAIL_FAULTS]
    with tempfile.TemporaryDirectory(prefix="spanbench-selftest-") as scratch:
        for number, fault in enumerate(faults, start=1):
            listener.say(f"Self-test {number} of {len(faults)}: planting {fault.name}")
            try:
                runs.append(record(fault, Path(scratch), ProgressOnlyListener(listener)))
            except RunError as error:
                raise RunError(f"the self-test could not run its model: {error}") from None
        return judge(runs[: len(FAULTS)], runs[len(FAULTS) :])


def record(fault: Fault | TailFault, scratch: Path, listener: RunListener) -> Run:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    if isinstance(fault, TailFault):
        return _record_tail(fault, folder, listener)
    backend = backends_with(lambda each: each.selftest_model)[0]
    module, _, function = str(get_backend(backend).selftest_model).partition(":")
    settings = check_settings(
        model=_factory(folder, module, function, fault.layer, fault.delay_ns, fault.size_bytes),
        backend=backend,
        inputs=["ids:16:int64:256"],
        threads=1,
        user_conf=_user_conf(folder, _QUERIES),
        trace_level="library",
        # The score is not used, so tracing the scored pass saves one pass.
        trace_scored=True,
        out=folder / "run",
    )
    return run_model(settings, listener)


def _record_tail(fault: TailFault, folder: Path, listener: RunListener) -> Run:
    samples = np.zeros((planted_tails.EVERY, 4), np.float32)
    samples[7, 0] = planted_tails.SLOW_INPUT
    np.save(data := folder / "samples.npy", samples)
    settings = check_settings(
        model=_factory(folder, planted_tails.__name__, "planted", fault.kind),
        backend=backends_with(lambda each: each.takes_plain_functions)[0],
        dataset="arrays",
        data_dir=data,
        threads=1,
        user_conf=_user_conf(folder, _TAIL_QUERIES),
        out=folder / "run",
    )
    return run_model(settings, listener)


def _factory(folder: Path, module: str, function: str, *arguments: object) -> str:
    (path := folder / "planted.py").write_text(
        f"from {module} import {function}\n\n\ndef make():\n    return {function}(*{arguments!r})\n"
    )
    return f"{path}:make"


def _user_conf(folder: Path, queries: int) -> Path:
    (path := folder / "user.conf").write_text(
        f"min_query_count = {queries}\nmax_query_count = {queries}\nmin_duration = 0\n"
    )
    return path


def judge(runs: list[Run], tail_runs: Sequence[Run] = ()) -> Table:
    """Return the self-test's table, given a run for each of `FAULTS` and of `TAIL_FAULTS`."""
    checked = [_check_fault(fault, run) for fault, run in zip(FAULTS, runs, strict=True)]
    checked += map(check_tail, TAIL_FAULTS, tail_runs)
    rows, problems = [], []
    for row, wrong in checked:
        rows.append(row)
        problems += [f"{row['name']}: {problem}." for problem in wrong]
    return Table(
        "selftest",
        "Self-test: planted faults",
        _COLUMNS,
        rows,
        f"A fault in a layer must be found there alone, within {TOLERANCE:.0%}. One in the tail "
        "must be named with no trace.",
        figures=[
            Figure("device", "Device", Unit.TEXT, str(runs[0].config["device"].value)),
            Figure("passed", "Passed", Unit.TEXT, not problems),
        ],
        notes=problems,
    )


def check_tail(fault: TailFault, run: Run) -> tuple[Row, list[str]]:
    """Return the fault's row of the table, and what is wrong with the run's tail view."""
    named = [row for row in RunViews(run).table("tail").rows if row["kind"] != "unexplained"]
    found = ", ".join(f"{row['cause']} {row['share']:.0%}" for row in named)
    share = sum(row["share"] for row in named if row["kind"] == fault.kind)
    problems = []
    if share < _LEAST_SHARE if fault.kind else named:
        planted = f"{fault.kind} was" if fault.kind else "none was"
        problems.append(f"the tail names {found or 'no cause'}, where {planted} planted")
        if any(row["kind"] == "cpu_wait" for row in named):
            problems[0] += "; run the self-test again on an idle machine"
    return {"name": fault.name, "found_cause": found or None, "passed": not problems}, problems


def _check_fault(fault: Fault, run: Run) -> tuple[Row, list[str]]:
    slow: dict[str, float] = {}
    large: dict[str, float] = {}
    try:
        slow, large = _outlier_layers(RunViews(run))
    except ViewUnavailableError as error:
        problems = [str(error)]
    else:
        problems = _mismatches(fault.layer, fault.delay_ns, slow, Unit.NS)
        problems += _mismatches(fault.layer, fault.size_bytes, large, Unit.BYTES)
    row = {
        "name": fault.name,
        "layer": fault.layer,
        "planted_ns": fault.delay_ns or None,
        "planted_bytes": fault.size_bytes or None,
        "found_layer": ", ".join(slow | large) or None,
        "found_ns": max(slow.values(), default=None),
        "found_bytes": max(large.values(), default=None),
        "passed": not problems,
    }
    return row, problems


def _outlier_layers(views: RunViews) -> tuple[dict[str, float], dict[str, float]]:
    """Return the slow layers and the layers that allocate much, without knowing the fault."""
    slow = {
        row["name"]: row["median_self_ns"]
        for row in views.table("layer").rows
        if row["median_self_ns"] >= _LEAST_NS
    }
    large = {
        row["name"]: row["peak_bytes"] or 0
        for row in views.table("memory").rows
        if row["allocated_bytes"] >= _LEAST_BYTES
    }
    return slow, large


def _mismatches(layer: str | None, planted: int, found: dict[str, float], unit: Unit) -> list[str]:
    problems = [
        f"found {format_cell(size, unit)} in {name}, where none was planted"
        for name, size in found.items()
        if name != layer or not planted
    ]
    if layer and planted:
        if layer not in found:
            problems.append(f"did not find {format_cell(planted, unit)} in {layer}")
        elif abs(found[layer] - planted) > TOLERANCE * planted:
            measured = format_cell(found[layer], unit)
            problems.append(f"measured {format_cell(planted, unit)} as {measured}")
    return problems
