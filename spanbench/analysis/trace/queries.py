"""Find each traced query's latency, and the batches that served it."""

from dataclasses import dataclass

import numpy as np

from spanbench.analysis.trace.columns import ABSENT
from spanbench.analysis.trace.intervals import Floats, Ints, ratios, shared, sums
from spanbench.analysis.trace.span_tree import SpanTree, unavailable
from spanbench.conf.choices import TraceLevel


@dataclass(frozen=True)
class Queries:
    """The traced queries, with an entry for each query, batch or part in each array.

    A part is the piece of a query that one batch serves. A query larger than a batch has several.
    """

    batches: Ints
    """The row of each batch's span in the trace."""
    issued_ns: Ints
    latency_ns: Floats
    waited_ns: Floats
    """The part of each query's latency in which none of its batches was running."""
    longest_batch: Ints
    part_query: Ints
    part_batch: Ints
    """Each part's position in `batches`."""
    part_weight: Floats
    """The share of the batch's time that adds to the query's latency.

    It is below 1 only if several workers ran parts of the query at once. It is above 1 only if
    the batch stands for others of Offline's that the trace left out.
    """

    @property
    def count(self) -> int:
        return len(self.latency_ns)

    def batch_weights(self, chosen: Ints) -> Floats:
        """Return the weight of each batch's time in the mean latency of the chosen queries."""
        weights = self.part_weight * np.isin(self.part_query, chosen) / len(chosen)
        return sums(self.part_batch, weights, len(self.batches))

    def trace_id(self, tree: SpanTree, query: int | np.integer) -> str:
        """Return the trace id of the query's longest batch, which is where its layers are."""
        return str(tree.trace_id[self.batches[self.longest_batch[query]]])

    def by_latency(self) -> Ints:
        return np.argsort(self.latency_ns, kind="stable")


def find_queries(tree: SpanTree) -> Queries:
    parts, batches = (np.flatnonzero(tree.is_kind(kind)) for kind in ("query", "batch"))
    # A batch is in the trace of its oldest query, and its other queries name that trace.
    named, trace = tree.text_attribute("batch.trace_id"), tree.trace_id.codes[parts]
    if named.texts:
        code_of = {text: code for code, text in enumerate(tree.trace_id.texts)}
        codes = np.array([code_of.get(text, ABSENT) for text in named.texts])
        trace = np.where(named.codes[parts] == ABSENT, trace, codes[named.codes[parts]])
    batch_of_trace = np.full(len(tree.trace_id.texts) + 1, ABSENT)
    batch_of_trace[tree.trace_id.codes[batches]] = np.arange(len(batches))
    batch = batch_of_trace[trace]
    parts, batch = parts[batch != ABSENT], batch[batch != ABSENT]
    if not len(parts):
        raise unavailable(tree.result, "queries", TraceLevel.APPLICATION)
    _, first, query = np.unique(
        tree.attribute("query.number")[parts],
        return_index=True,
        return_inverse=True,
        equal_nan=False,
    )
    issued_ns, done_ns = tree.start_ns[parts[first]], tree.end_ns[parts[first]]
    np.maximum.at(done_ns, query, tree.end_ns[parts])
    spans = batches[batch]
    served_ns = tree.duration_ns[spans]
    if len(first) < len(parts):
        served_ns = shared(query, tree.start_ns[spans], tree.end_ns[spans])
    by_length = np.lexsort((tree.duration_ns[spans], query))
    latency_ns = (done_ns - issued_ns).astype(np.float64)
    if tree.result.trace and (busy_share := tree.result.trace.busy_share):
        # Offline's sampled batches stand for those that were left out, which were no wait.
        served_ns = (
            served_ns * busy_share * ratios(latency_ns, sums(query, served_ns, len(first)))[query]
        )
    return Queries(
        batches=batches,
        issued_ns=issued_ns,
        latency_ns=latency_ns,
        waited_ns=np.maximum(latency_ns - sums(query, served_ns, len(first)), 0),
        longest_batch=batch[by_length[np.cumsum(np.bincount(query)) - 1]],
        part_query=query,
        part_batch=batch,
        part_weight=np.nan_to_num(ratios(served_ns, tree.duration_ns[spans])),
    )
