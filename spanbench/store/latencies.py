"""Work out each query's times from the scored pass's tables."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spanbench.errors import InputError
from spanbench.store import layout
from spanbench.store.tables import read_columns


def query_times(folder: Path, is_server: bool) -> dict[str, NDArray[Any]]:
    """Return when each query was issued, began and ended, and its latency, in order of issue."""
    names = ("issued_ns", "start_ns", "end_ns", "size")
    issued_ns, start_ns, end_ns, sizes = read_columns(folder / layout.BATCHES, *names)
    if not is_server:
        # The batches of one query all have its issue time.
        order = np.argsort(issued_ns, kind="stable")
        issued_ns, firsts = np.unique(issued_ns[order], return_index=True)
        start_ns = np.minimum.reduceat(start_ns[order], firsts)
        end_ns = np.maximum.reduceat(end_ns[order], firsts)
    elif (sizes > 1).any():
        issued_ns = arrivals_ns(folder, int(sizes.sum()))
        start_ns, end_ns = np.repeat(start_ns, sizes), np.repeat(end_ns, sizes)
    order = np.argsort(issued_ns, kind="stable")
    return {
        "issued_ns": issued_ns[order],
        "start_ns": start_ns[order],
        "end_ns": end_ns[order],
        "latency_ns": (end_ns - issued_ns)[order],
    }


def arrivals_ns(folder: Path, count: int) -> NDArray[Any]:
    """Return each queued query's issue time, in the order of the batches."""
    if not (path := folder / layout.ARRIVALS).is_file():
        raise InputError(
            f"{folder} has the issue time of only each batch's oldest query; "
            "use batches(), or make the run again"
        )
    (issued_ns,) = read_columns(path, "issued_ns")
    if len(issued_ns) != count:
        raise InputError(f"{path} is damaged: it has {len(issued_ns):,} of {count:,} queries")
    return issued_ns
