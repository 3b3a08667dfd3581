"""The table of when each batch was issued, began and ended, which a child writes to a file."""

import io
import struct
from array import array
from collections import defaultdict
from pathlib import Path

import numpy as np

from spanbench.datasets.base import Array
from spanbench.harness.protocol.requests import ClientLog, Requests

TIMING_COLUMNS = ("issued_ns", "start_ns", "end_ns", "size", "worker")
"""A batch's issue time is its oldest query's."""

_ARRIVALS_SUFFIX = ".arrivals"
_ROW = struct.Struct(f"{len(TIMING_COLUMNS)}q")


class Timings:
    """Collects the table during a test.

    Any worker adds a row with `add(row(...))`, which is two calls of C and needs no lock.
    """

    def __init__(self, expected_batches: int) -> None:
        # The buffer is filled now, so that memory need not grow while timing. It can if it must.
        self._rows = io.BytesIO(b"\xff" * (expected_batches * _ROW.size))
        self.row, self.add = _ROW.pack, self._rows.write
        self.arrivals_ns = defaultdict[int, "array[int]"](lambda: array("q"))
        """In Server, each worker adds the issue times of a batch's queries to its own array."""
        self.requests = Requests()
        self.client: ClientLog | None = None
        """A served model has this once the test has ended. Its failures are in no batch's row."""

    def table(self) -> Array:
        """Return the rows in order of their start."""
        written = self._rows.getbuffer()[: self._rows.tell()]
        rows = np.frombuffer(written, dtype=np.int64).reshape(-1, len(TIMING_COLUMNS))
        if not (self.client or rows[:, TIMING_COLUMNS.index("worker")].any()):
            return rows
        return rows[np.argsort(rows[:, TIMING_COLUMNS.index("start_ns")], kind="stable")]


def write_timings(path: Path, timings: Timings) -> None:
    """Write the table, and in a second file any arrivals, in the order of the table's batches."""
    path.write_bytes((table := timings.table()).data)
    timings.requests.write(path)
    arrivals_ns = np.zeros(0, np.int64)
    if timings.arrivals_ns:
        workers, sizes = (table[:, TIMING_COLUMNS.index(name)] for name in ("worker", "size"))
        worker_of_query = np.repeat(workers, sizes)
        arrivals_ns = np.zeros_like(worker_of_query)
        for worker, own_ns in timings.arrivals_ns.items():
            arrivals_ns[worker_of_query == worker] = own_ns
    path.with_suffix(_ARRIVALS_SUFFIX).write_bytes(arrivals_ns.data)


def read_arrivals_ns(path: Path) -> Array:
    """Return each Server query's issue time, given the table's path. Other scenarios have none."""
    return np.fromfile(path.with_suffix(_ARRIVALS_SUFFIX), dtype=np.int64)


def read_timings(path: Path) -> dict[str, Array]:
    table = np.fromfile(path, dtype=np.int64).reshape(-1, len(TIMING_COLUMNS))
    return dict(zip(TIMING_COLUMNS, table.T, strict=True))
