"""What the harness adds to a model that does nothing, through `run`'s ordinary path."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import spanbench
from benchmarks.rounds import Rounds, Row

ROUNDS = 11
DO_NOTHING = f"{Path(__file__).with_name('models.py')}:do_nothing"
BARE, CONTROL = "bare callback", "bare callback again (A/A)"


def single_stream() -> list[Row]:
    """SingleStream, a model that does nothing: median latency"""
    ours = {
        "64 floats": _ours("SingleStream", inputs="x:64:float32"),
        "3x224x224": _ours("SingleStream", inputs="x:3x224x224:float32"),
        "64 floats, with an arg-max": _ours("SingleStream", dataset="digits"),
    }
    rounds = Rounds({BARE: _bare("SingleStream"), CONTROL: _bare("SingleStream")} | ours, ROUNDS)
    return [
        Row(
            name,
            f"{rounds.median(name) / 1000:.2f} µs",
            None if name == BARE else rounds.ratio(name, BARE),
            at_most=3 if name in ours else None,
        )
        for name in rounds.readings
    ]


def offline() -> list[Row]:
    """Offline, batch 32, a model that does nothing: samples per second"""
    ours = {
        "64 floats": _ours("Offline", inputs="x:64:float32", max_batch_size=32),
        "64 floats, with an arg-max": _ours("Offline", dataset="digits", max_batch_size=32),
    }
    rounds = Rounds({BARE: _bare("Offline"), CONTROL: _bare("Offline")} | ours, ROUNDS)
    return [
        Row(
            name,
            f"{rounds.median(name):,.0f} /s",
            None if name == BARE else rounds.ratio(name, BARE),
            at_least=0.8 if name in ours else None,
        )
        for name in rounds.readings
    ]


def _bare(scenario: str) -> Callable[[], float]:
    command = [sys.executable, "-m", "benchmarks.bare_loadgen", scenario]
    return lambda: float(subprocess.check_output(command))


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
