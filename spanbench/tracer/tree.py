"""Parents from times: a span's parent is the innermost span around it on its own thread."""

import numpy as np

from spanbench.tracer.recording import Column

NO_PARENT = -1


def nest(thread: Column, start_ns: Column, end_ns: Column) -> Column:
    """Each span's parent, as a position in the same arrays.

    Of two spans with equal times the later in the arrays is the outer one, because spans are
    recorded as they end.
    """
    order = np.lexsort((-np.arange(len(thread)), -end_ns, start_ns, thread))
    parents = []
    open_spans: list[tuple[int, int]] = []
    current_thread = None
    for position, span_thread, span_end_ns in zip(
        order.tolist(), thread[order].tolist(), end_ns[order].tolist(), strict=True
    ):
        if span_thread != current_thread:
            current_thread = span_thread
            open_spans.clear()
        while open_spans and open_spans[-1][1] < span_end_ns:
            open_spans.pop()
        parents.append(open_spans[-1][0] if open_spans else NO_PARENT)
        open_spans.append((position, span_end_ns))
    parent = np.empty(len(order), dtype=np.int64)
    parent[order] = parents
    return parent


def roots(parent: Column) -> Column:
    """The top of each span's tree, by pointer doubling."""
    top = np.where(parent == NO_PARENT, np.arange(len(parent)), parent)
    while not np.array_equal(higher := top[top], top):
        top = higher
    return top
