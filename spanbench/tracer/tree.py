"""Parents from times: a span's parent is the innermost span around it on its own thread."""

import numpy as np

from spanbench.tracer.recording import Column

NO_PARENT = -1


def nest(thread: Column, start_ns: Column, end_ns: Column) -> Column:
    """Each span's parent, as a position in the same arrays.

    Of two spans with equal times the later in the arrays is the outer one, because spans are
    recorded as they end.
    """
    parent = np.empty(len(thread), dtype=np.int64)
    for each in np.unique(thread):
        # Reversed, so that the stable sort puts the later of two equal spans first.
        spans = np.flatnonzero(thread == each)[::-1]
        spans = spans[np.lexsort((-end_ns[spans], start_ns[spans]))]
        parent[spans] = np.append(spans, NO_PARENT)[_enclosing(end_ns[spans].tolist())]
    return parent


def _enclosing(ends_ns: list[int]) -> list[int]:
    """For spans in order of start: the nearest one before each that ends no sooner."""
    enclosing: list[int] = []
    for above, end_ns in enumerate(ends_ns, start=-1):
        while above != NO_PARENT and ends_ns[above] < end_ns:
            above = enclosing[above]
        enclosing.append(above)
    return enclosing


def roots(parent: Column) -> Column:
    """The top of each span's tree, by pointer doubling."""
    top = np.where(parent == NO_PARENT, np.arange(len(parent)), parent)
    while not np.array_equal(higher := top[top], top):
        top = higher
    return top
