"""The operating system's counters, as the workers read them in a pass."""

import io
import struct
from array import array

import numpy as np

from spanbench.datasets.base import Array
from spanbench.store.layout import COUNTER_NAMES

NOT_MEASURED = -1
_COLUMNS = ("end_ns", "worker", *COUNTER_NAMES)
_ROW = struct.Struct(f"{len(_COLUMNS)}q")


def reserved(size_bytes: int) -> io.BytesIO:
    """Return a buffer that is filled now, so that it need not grow while timing. It still can."""
    return io.BytesIO(b"\xff" * size_bytes)


def integers_in(buffer: io.BytesIO) -> Array:
    return np.frombuffer(buffer.getbuffer()[: buffer.tell()], dtype=np.int64)


class CounterLog:
    """Collects running totals. Any worker adds a reading with `add(row(...))`."""

    def __init__(self, expected_readings: int, workers: int) -> None:
        self.workers = workers
        self._rows = reserved(expected_readings * _ROW.size)
        self.row, self.add = _ROW.pack, self._rows.write
        self.collections_ns = array("q")
        """The start and then the end of each garbage collection."""
        self.fault_ns = 0

    def arrays(self, origin_ns: int) -> dict[str, Array]:
        """Return the readings with times from `origin_ns`, and without what was not measured."""
        table = integers_in(self._rows).reshape(-1, len(_COLUMNS))
        columns = dict(zip(_COLUMNS, table.T, strict=True))
        return {name: each for name, each in columns.items() if (each != NOT_MEASURED).all()} | {
            "end_ns": columns["end_ns"] - origin_ns,
            "collections_ns": np.array(self.collections_ns, np.int64).reshape(-1, 2) - origin_ns,
            "fault_ns": np.array(self.fault_ns),
        }
