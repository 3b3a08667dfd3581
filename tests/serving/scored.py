"""Reading a served run beside the log of the mock that answered it."""

import time
from pathlib import Path

import pyarrow.parquet as pq

from tests.support import result_in


def run(cli, url, flags, out="run"):
    """Return the finished command and its `result.json`."""
    done = cli("run", url, *flags.split(), "--out", out)
    assert Path(out, "result.json").exists(), done.err
    return done, result_in(out)


def request_rows(folder="run"):
    return pq.read_table(Path(folder) / "performance/requests.parquet").to_pylist()


def received_in_scored_pass(mock, folder="run"):
    """Return the mock's log from the start of the scored pass, which must be the last pass."""
    start_ns = min(row["issued_ns"] for row in request_rows(folder))
    start = start_ns / 1e9 - (time.time() - time.monotonic())
    return [entry for entry in mock.inferences() if entry["received"] >= start]
