"""Server with a model that does nothing: its highest rate, and its memory over ten minutes."""

import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil

import spanbench
from benchmarks.bare_loadgen import bare_command, run_bare
from benchmarks.harness_overhead import BARE, CONTROL, DO_NOTHING
from benchmarks.rounds import Rounds, Row, TargetRow
from spanbench.analysis.tail.recorded import read_recorded
from spanbench.store import layout
from spanbench.store.tables import read_columns

ROUNDS = 6
BOUND_MS = 10
PROBE_S = 1
SEARCHED_QPS = (50_000, 1_600_000)
PRECISION = 1.06
OURS, ONE_BY_ONE = "spanbench", "bare callback, without coalescing"
TARGET_SHARE = 0.5

STEADY_S, STEADY_QPS = 600, 2000
SETTLING_S = 10
MOST_GROWTH_BYTES = 2e6


def server_peak() -> list[Row]:
    """Server at a 10 ms bound, a model that does nothing: the highest VALID rate"""
    probes = {BARE: _bare_is_valid, CONTROL: _bare_is_valid, OURS: _ours_is_valid}
    probes[ONE_BY_ONE] = partial(_bare_is_valid, coalesces=False)
    rounds = Rounds({name: partial(_peak_qps, each) for name, each in probes.items()}, ROUNDS)
    rows = rounds.rows(BARE, lambda qps: f"{qps:,.0f} /s", [OURS], at_least=TARGET_SHARE)
    return [*rows, *profile(round(TARGET_SHARE * rounds.median(BARE)))]


def profile(qps: int) -> list[Row]:
    """Return where the time goes at this rate, from the counters that the run itself records."""
    with tempfile.TemporaryDirectory() as folder:
        run = _serve(folder, qps, PROBE_S, BOUND_MS)
        recorded, times = read_recorded(run), run.latencies()
    queries, scored_ns = len(times["latency_ns"]), run.performance.latency_ns["mean"]
    each = {name: np.ptp(total) / queries for name, total in recorded.counters.totals.items()}
    figures = {
        "time between arrivals": f"{1e6 / qps:.1f} µs",
        "mean batch size": f"{recorded.size.mean():.1f}",
        "worker's CPU time a query": f"{each['cpu_ns'] / 1000:.1f} µs",
        "worker's wait for a CPU a query": f"{each['cpu_wait_ns'] / 1000:.1f} µs",
        "worker's sleeps a query": f"{each['voluntary_switches']:.2f}",
        "share of latency before hand-over": f"{1 - times['latency_ns'].mean() / scored_ns:.0%}",
    }
    return [Row(f"at {qps:,} /s, {name}", figure) for name, figure in figures.items()]


def server_memory() -> list[Row]:
    """Server for ten minutes at 2,000 queries/s: growth in resident memory"""
    # The two run at the same time, as neither's memory depends on the other.
    bare = subprocess.Popen(
        bare_command("Server", **_settings(STEADY_QPS, STEADY_S)), stdout=subprocess.DEVNULL
    )
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        watching = pool.submit(_watch, bare)
        run = _serve(folder, STEADY_QPS, STEADY_S, bound_ms=1000)
        time_ns, resident = read_columns(run.folder / layout.MEMORY, "time_ns", "resident_bytes")
        first_ns = run.batches()["start_ns"][0].as_py()
        ours = _growth_bytes((time_ns - first_ns) / 1e9, resident)
        loadgens = _growth_bytes(*watching.result())
    return [
        Row("LoadGen with the bare callback", f"{loadgens / 1e6:+.1f} MB"),
        TargetRow(
            OURS,
            f"{ours / 1e6:+.1f} MB, {'VALID' if run.status == 'ok' else 'INVALID'}",
            target=f"at most {MOST_GROWTH_BYTES / 1e6:g} MB more",
            met=ours - loadgens <= MOST_GROWTH_BYTES and run.status == "ok",
        ),
    ]


def _peak_qps(is_valid: Callable[[float], bool]) -> float:
    low, high = SEARCHED_QPS
    while high / low > PRECISION:
        qps = round(math.sqrt(low * high))
        # One stall of a virtual machine fails a probe at any rate, so each gets a second try.
        low, high = (qps, high) if is_valid(qps) or is_valid(qps) else (low, qps)
    if low == SEARCHED_QPS[0]:
        raise RuntimeError("no rate was VALID; is the machine busy?")
    return low


def _settings(qps: float, duration_s: int) -> dict[str, float]:
    return {
        "server_target_qps": qps,
        "min_duration_ms": 1000 * duration_s,
        "server_target_latency_ns": BOUND_MS * 1_000_000,
    }


def _bare_is_valid(qps: float, coalesces: bool = True) -> bool:
    """By default, the baseline gets the same setting of LoadGen as spanbench uses."""
    log = run_bare("Server", server_coalesce_queries=coalesces, **_settings(qps, PROBE_S))
    return log["result_validity"] == "VALID"


def _ours_is_valid(qps: float) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        return _serve(folder, qps, PROBE_S, BOUND_MS).status == "ok"


def _serve(folder: str, qps: float, duration_s: int, bound_ms: int) -> spanbench.Run:
    return spanbench.run(
        DO_NOTHING,
        inputs="x:64:float32",
        scenario="Server",
        qps=qps,
        duration=duration_s,
        max_latency_ms=bound_ms,
        out=folder,
    )


def _watch(process: subprocess.Popen) -> tuple[np.ndarray, np.ndarray]:
    start_s, readings = time.monotonic(), []
    while process.poll() is None:
        readings.append((time.monotonic() - start_s, psutil.Process(process.pid).memory_info().rss))
        time.sleep(0.5)
    return tuple(np.array(readings).T)


def _growth_bytes(time_s: np.ndarray, resident: np.ndarray) -> float:
    """Return the growth from after the queries are built to before the results are computed."""
    steady = resident[(time_s > SETTLING_S) & (time_s < STEADY_S - SETTLING_S)]
    return float(steady.max() - steady[0])
