"""Finding the batch that each of a profiler's events belongs to, to keep or leave it with that."""

from collections.abc import Sequence

import numpy as np

from spanbench.tracer.flight import Batch
from spanbench.tracer.gpu_records import LAUNCH, GpuRecord
from spanbench.tracer.recording import Column

NO_BATCH = -1
Moment = tuple[int, int]
"""A thread, and a time on it."""


def launch_moments(records: Sequence[GpuRecord]) -> list[Moment]:
    """Return where and when each GPU record was asked for. Work runs long after its launch."""
    launches = {
        record.correlation: (record.thread, (record.start_ns + record.end_ns) // 2)
        for record in records
        if record.kind == LAUNCH and record.correlation
    }
    return [launches.get(each.correlation, (each.thread, each.start_ns)) for each in records]


def running_batches(
    batches: Sequence[Batch], moments: Sequence[Moment], offset_ns: int, one_worker: bool
) -> Column:
    """Return the index of the batch that was running at each moment, or `NO_BATCH`.

    `batches` are in order of end, and `offset_ns` moves their times to the moments' clock. With
    `one_worker`, a moment on any thread counts. Otherwise only one on the batch's own thread does,
    because a batch that was left out may have been running too.
    """
    thread, moment_ns = np.array(moments, dtype=np.int64).reshape(-1, 2).T
    rows = [(each.thread, each.start_ns + offset_ns, each.end_ns + offset_ns) for each in batches]
    worker, start_ns, end_ns = np.array(rows, dtype=np.int64).reshape(-1, 3).T
    found = np.full(len(moment_ns), NO_BATCH)
    for each in np.unique(worker):
        own, asked = np.flatnonzero(worker == each), np.flatnonzero((thread == each) | one_worker)
        batch = own[np.searchsorted(start_ns[own], moment_ns[asked], side="right") - 1]
        inside = (start_ns[batch] <= moment_ns[asked]) & (moment_ns[asked] <= end_ns[batch])
        found[asked] = np.where(inside, batch, NO_BATCH)
    return found
