"""Whether the flight recorder's memory stays flat through a long pass.

The timings table and LoadGen's queries take memory too, so the control is the same run untraced.
"""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import spanbench
from benchmarks.rounds import Row, TargetRow
from spanbench.store import layout
from spanbench.store.tables import read_columns

MODEL = f"{__file__}:empty_blocks"
BLOCKS = 20
QPS = 1000
SETTLING_S = 10
"""The uniform sample is full long before this, and LoadGen sorts its results after the end."""
MOST_GROWTH_BYTES = 2_000_000


def empty_blocks() -> Callable[[Any], Any]:
    """Make a model that does nothing but open regions."""

    def model(x: Any) -> Any:
        for _ in range(BLOCKS):
            with spanbench.block("empty"):
                pass
        return x

    return model


def flight_memory() -> list[Row]:
    """Ten minutes of --trace-scored in Server at 1,000 queries/s: growth in resident memory"""
    return _rows(600)


def flight_memory_short() -> list[Row]:
    """One minute of --trace-scored in Server at 1,000 queries/s: growth in resident memory"""
    return _rows(60)


def _rows(duration_s: int) -> list[Row]:
    traced = {"trace_level": "model", "trace_scored": True}
    # The three run at the same time, as none's memory depends on the others.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(_serve, Path(folder) / str(number), duration_s, settings)
            for number, settings in enumerate(({}, {}, traced))
        ]
        untraced, again, ours = (_growth_bytes(each.result(), duration_s) for each in runs)
        trace = runs[-1].result().trace
    assert trace
    assert trace.batches
    return [
        Row("untraced", f"{untraced / 1e6:+.1f} MB"),
        Row("untraced, again (A/A)", f"{again / 1e6:+.1f} MB"),
        TargetRow(
            f"traced, {trace.spans:,} of {trace.batches * (BLOCKS + 5):,} spans kept",
            f"{ours / 1e6:+.1f} MB",
            target=f"at most {MOST_GROWTH_BYTES / 1e6:g} MB more",
            met=ours - untraced <= MOST_GROWTH_BYTES,
        ),
    ]


def _serve(out: Path, duration_s: int, settings: dict[str, object]) -> spanbench.Run:
    return spanbench.run(
        MODEL,
        inputs="x:64:float32",
        scenario="Server",
        qps=QPS,
        max_batch_size=1,
        duration=duration_s,
        max_latency_ms=1000,
        out=out,
        **settings,
    )


def _growth_bytes(run: spanbench.Run, duration_s: int) -> float:
    time_ns, resident = read_columns(run.folder / layout.MEMORY, "time_ns", "resident_bytes")
    time_s = (time_ns - run.batches()["start_ns"][0].as_py()) / 1e9
    steady = resident[(time_s > SETTLING_S) & (time_s < duration_s - SETTLING_S)]
    return float(steady.max() - steady[0])
