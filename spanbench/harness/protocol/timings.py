"""The table of when each batch was issued, began and ended, which a child writes to a file."""

import io
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spanbench.datasets.base import Array
from spanbench.harness.protocol.counters import CounterLog, integers_in, reserved
from spanbench.harness.protocol.requests import ClientLog, Requests
from spanbench.store.atomic import replacing

TIMING_COLUMNS = ("issued_ns", "start_ns", "end_ns", "size", "worker")
"""A batch's issue time is its oldest query's."""

_ARRIVALS_SUFFIX = ".arrivals"
_INTEGER_BYTES = 8
_ROW = struct.Struct(f"{len(TIMING_COLUMNS)}q")


class Timings:
    """Collects the table during a test.

    Any worker adds a row with `add(row(...))`, which is two calls of C and needs no lock.
    """

    def __init__(self, expected_queries: int, workers: int = 1, expected_readings: int = 0) -> None:
        self._rows = reserved(expected_queries * _ROW.size)
        self.row, self.add = _ROW.pack, self._rows.write
        own_bytes = _INTEGER_BYTES * min(expected_queries, 2 * expected_queries // workers)
        self.arrivals_ns = [reserved(own_bytes) for _ in range(workers)]
        """In Server, each worker writes the issue times of a batch's queries to its own buffer."""
        self.samples = [reserved(own_bytes) for _ in range(workers)]
        """Each worker writes LoadGen's indices of a batch's samples to its own buffer."""
        self.sample_sizes: dict[int, int] = {}
        """The number of input values in each loaded sample."""
        self.counters = CounterLog(expected_readings, workers)
        self.counters_path: Path | None = None
        self.requests = Requests()
        self.client: ClientLog | None = None
        """A served model has this once the test has ended. Its failures are in no batch's row."""

    def table(self) -> Array:
        """Return the rows in order of their start."""
        rows = integers_in(self._rows).reshape(-1, len(TIMING_COLUMNS))
        if not (self.client or rows[:, TIMING_COLUMNS.index("worker")].any()):
            return rows
        return rows[np.argsort(rows[:, TIMING_COLUMNS.index("start_ns")], kind="stable")]


def write_timings(path: Path, timings: Timings, drawn: Sequence[int] | None = None) -> None:
    """Write the table, and in other files any arrivals and counters.

    `drawn` is the system's, with which a view can name samples as the data set numbers them.
    """
    path.write_bytes((table := timings.table()).data)
    timings.requests.write(path)
    path.with_suffix(_ARRIVALS_SUFFIX).write_bytes(_by_batch(timings.arrivals_ns, table).data)
    if not (timings.counters_path and len(samples := _by_batch(timings.samples, table))):
        return
    sizes = np.zeros(max(timings.sample_sizes) + 1, np.int64)
    sizes[list(timings.sample_sizes)] = list(timings.sample_sizes.values())
    arrays = timings.counters.arrays(origin_ns=table[0, TIMING_COLUMNS.index("start_ns")])
    arrays |= {"samples": samples.astype(np.min_scalar_type(len(sizes))), "sample_sizes": sizes}
    if drawn is not None:
        arrays["dataset_indices"] = np.array(drawn or range(len(sizes)))
    with replacing(timings.counters_path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def _by_batch(buffers: list[io.BytesIO], table: Array) -> Array:
    """Merge the workers' values for each sample into the order of the table's batches."""
    own = [integers_in(buffer) for buffer in buffers]
    if len(own) == 1 or not any(map(len, own)):
        return own[0]
    workers, sizes = (table[:, TIMING_COLUMNS.index(name)] for name in ("worker", "size"))
    worker_of_sample = np.repeat(workers, sizes)
    merged = np.zeros_like(worker_of_sample)
    for worker, values in enumerate(own):
        merged[worker_of_sample == worker] = values
    return merged


def read_arrivals_ns(path: Path) -> Array:
    """Return each Server query's issue time, given the table's path. Other scenarios have none."""
    return np.fromfile(path.with_suffix(_ARRIVALS_SUFFIX), dtype=np.int64)


def read_timings(path: Path) -> dict[str, Array]:
    table = np.fromfile(path, dtype=np.int64).reshape(-1, len(TIMING_COLUMNS))
    return dict(zip(TIMING_COLUMNS, table.T, strict=True))
