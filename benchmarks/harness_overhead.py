"""What the harness adds to a model that does nothing, through `run`'s ordinary path."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import spanbench
from benchmarks.bare_loadgen import run_bare
from benchmarks.rounds import Rounds, Row

ROUNDS = 11
DO_NOTHING = f"{Path(__file__).with_name('models.py')}:do_nothing"
BARE, CONTROL = "bare callback", "bare callback again (A/A)"
_BARE_TESTS = {
    "SingleStream": (200_000, "result_50.00_percentile_latency_ns"),
    "Offline": (500_000, "result_samples_per_second"),
}


def single_stream() -> list[Row]:
    """SingleStream, a model that does nothing: median latency"""
    plain = {
        "64 floats": _ours("SingleStream", inputs="x:64:float32"),
        "3x224x224": _ours("SingleStream", inputs="x:3x224x224:float32"),
    }
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "labelled.npz")
        np.savez(data, x=np.zeros((1024, 64), np.float32), labels=np.arange(1024) % 10)
        classifying = {
            "an arg-max on arrays": _ours("SingleStream", dataset="arrays", data_dir=data),
            "an arg-max on digits": _ours("SingleStream", dataset="digits"),
        }
        rounds = _beside_bare("SingleStream", plain | classifying)
    rows = rounds.rows(BARE, lambda ns: f"{ns / 1000:.2f} µs", plain | classifying, at_most=1.5)
    return [replace(row, at_most=2) if row.name in classifying else row for row in rows]


def offline() -> list[Row]:
    """Offline, batch 32, a model that does nothing: samples per second"""
    ours = {
        "64 floats": _ours("Offline", inputs="x:64:float32", max_batch_size=32),
        "64 floats, with an arg-max": _ours("Offline", dataset="digits", max_batch_size=32),
    }
    rounds = _beside_bare("Offline", ours)
    return rounds.rows(BARE, lambda rate: f"{rate:,.0f} /s", ours, at_least=0.8)


def _beside_bare(scenario: str, ours: dict[str, Callable[[], float]]) -> Rounds:
    return Rounds({BARE: _bare(scenario), CONTROL: _bare(scenario)} | ours, ROUNDS)


def _bare(scenario: str) -> Callable[[], float]:
    count, key = _BARE_TESTS[scenario]
    return lambda: run_bare(scenario, min_duration_ms=0, min_query_count=count)[key]


def _ours(scenario: str, **settings: Any) -> Callable[[], float]:
    def measure() -> float:
        with tempfile.TemporaryDirectory() as folder:
            run = spanbench.run(DO_NOTHING, scenario=scenario, duration=0.7, out=folder, **settings)
        if run.performance is None or not run.performance.valid:
            raise RuntimeError(f"the run is not VALID: {run.error}")
        if scenario == "Offline":
            return run.performance.samples_per_second
        return run.performance.latency_ns["p50"]

    return measure
