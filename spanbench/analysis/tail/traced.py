"""Split the latency of the traced queries between layers, blocks and stages."""

import math
from dataclasses import dataclass

import numpy as np

from spanbench.analysis.table import Column, Figure, Table, Unit, rows_from
from spanbench.analysis.tail.expected import STALL, usual_for_size
from spanbench.analysis.tail.scored import LEAST_QUERIES, SLOW_SHARE, slow_and_middle
from spanbench.analysis.trace.columns import ABSENT, Labels
from spanbench.analysis.trace.grouping import Rows, layer_paths
from spanbench.analysis.trace.intervals import Cover, Floats, Ints, ratios, sums
from spanbench.analysis.trace.queries import Queries, find_queries
from spanbench.analysis.trace.span_tree import SpanTree, ViewUnavailableError
from spanbench.analysis.trace.stage_names import GC, STAGE_KINDS, stage_names, wait_name
from spanbench.store.result import setting
from spanbench.tracer.tree import NO_PARENT

BATCH_SIZE = "batch size"
_OTHER = "(other)"
_MOST_CELLS = 5_000_000
_TRACE_IDS = 3
COLUMNS = (
    Column("cause", "Cause"),
    Column("kind", "Kind"),
    Column("extra_ns", "Extra", Unit.NS),
    Column("share", "Share", Unit.SHARE),
    Column("slow_ns", "Slowest", Unit.NS),
    Column("median_ns", "Median", Unit.NS),
    Column("behind_ns", "Behind", Unit.NS, optional=True),
    Column("queries", "Queries", Unit.COUNT, optional=True),
    Column("trace_ids", "Trace ids", optional=True, is_list=True),
    Column("name", "Name"),
)


class TailTable(Table):
    """JSON and CSV have each cause under the key `name` too, like the rows of every other view."""

    def measured_columns(self) -> list[Column]:
        return [column for column in super().measured_columns() if column.key != "name"]


@dataclass(frozen=True)
class _Costs:
    names: list[str]
    kinds: list[str]
    spent_ns: Floats
    """The time spent, with a row for each batch and a column for each cause."""


class TracedBatches:
    """The time that each batch of a trace spent in each place, beyond what is usual there."""

    def __init__(self, tree: SpanTree) -> None:
        self.tree, self.queries = tree, find_queries(tree)
        batches, trace = self.queries.batches, tree.result.trace
        costs = _costs(tree, self.queries)
        self.names, self.kinds, self.spent_ns = costs.names, costs.kinds, costs.spent_ns
        marked = tree.trace_id.codes[tree.text_attribute("query.kept").codes != ABSENT]
        self.is_uniform = ~np.isin(tree.trace_id.codes[batches], marked)
        """Whether each batch is in the uniform sample, and not only kept for being slow."""
        self.sizes = np.nan_to_num(tree.attribute("batch.size")[batches], nan=1)
        self.usual_ns = usual_for_size(self.spent_ns, self.sizes, self.is_uniform)
        self.beyond_ns = self.spent_ns - self.usual_ns
        self.batches_run = (trace and trace.batches) or len(batches)
        self.is_scored = bool(trace and trace.scored)
        self.has_layers = bool(tree.is_kind("layer", "block").any())

    def is_place(self, column: int) -> bool:
        return self.names[column] not in (_OTHER, GC)

    def trace_ids(self, batches: Ints) -> list[str]:
        return [
            str(self.tree.trace_id[span]) for span in self.queries.batches[batches[:_TRACE_IDS]]
        ]


def traced_table(tree: SpanTree) -> Table:
    """Return the trace's own tail, given the tree that holds its slowest queries too."""
    traced = TracedBatches(tree)
    queries, trace = traced.queries, tree.result.trace
    if queries.count < LEAST_QUERIES:
        fix = "raise --trace-queries"
        if setting(tree.result, "scenario") == "Offline":
            fix = "Offline is a single query, so use another --scenario"
        raise ViewUnavailableError(
            f"a tail needs {LEAST_QUERIES} queries, and this trace has {queries.count}; {fix}"
        )
    count, slowest = queries.count, queries.count
    if trace and trace.is_sampled:
        count, slowest = trace.queries or count, trace.slowest_queries or slowest
    slow = queries.by_latency()[::-1][: min(math.ceil(count * SLOW_SHARE), slowest)]
    uniform = np.flatnonzero(traced.is_uniform[queries.longest_batch])
    middle = uniform[slow_and_middle(queries.latency_ns[uniform])[1]]
    causes = _Causes(traced, middle)
    # The slowest queries are split one by one, in order to list trace ids for each cause.
    each_ns, behind_ns = causes.of_each(slow)
    slow_ns, median_ns = each_ns.mean(axis=0), causes.of_mean(middle)
    extra_ns, culprit = slow_ns - median_ns, np.argmax(each_ns - median_ns, axis=1)
    ids = [
        dict.fromkeys(queries.trace_id(tree, query) for query in slow[culprit == cause])
        for cause in range(len(causes.names))
    ]
    rows = rows_from(
        cause=causes.names,
        name=causes.names,
        kind=causes.kinds,
        extra_ns=extra_ns,
        share=ratios(extra_ns, float(extra_ns.sum())),
        slow_ns=slow_ns,
        median_ns=median_ns,
        behind_ns=np.where(behind_ns > 0, behind_ns, np.nan),
        queries=np.bincount(culprit, minlength=len(causes.names)),
        trace_ids=[" ".join(list(found)[:_TRACE_IDS]) or None for found in ids],
    )
    notes = ["Times are means. Queries counts the slow queries that had this as largest cause."]
    if behind_ns.any():
        notes.append(
            "Behind is the part of Slowest spent queueing while another query stalled there."
        )
    if len(slow) < count * SLOW_SHARE:
        notes.append(f"The trace keeps only the slowest {len(slow):,} queries, which are under 1%.")
    elif count * SLOW_SHARE < 3:
        notes.append("With so few slow queries, this may be chance. Raise --trace-queries.")
    if not tree.is_kind("layer").any():
        notes.append("The trace has no layers. Use --trace-level framework to find the slow one.")
    return TailTable(
        "tail",
        "The slowest 1% of queries against the median one",
        COLUMNS,
        [row for row in rows if row["slow_ns"] or row["median_ns"]],
        figures=[
            Figure("queries", "Queries", Unit.COUNT, count),
            *_figures(tree, queries, slow, middle),
        ],
        notes=notes,
    ).sorted_by("extra_ns")


def _figures(tree: SpanTree, queries: Queries, slow: Ints, middle: Ints) -> list[Figure]:
    sizes = tree.attribute("batch.size")[queries.batches][queries.longest_batch]
    figures = [Figure("slow_queries", "Slowest 1%", Unit.COUNT, len(slow))]
    for key, title, chosen in (("slow", "Slow", slow), ("median", "Median", middle)):
        latency_ns, size = float(queries.latency_ns[chosen].mean()), float(sizes[chosen].mean())
        figures.append(Figure(f"{key}_latency_ns", f"{title} latency", Unit.NS, latency_ns))
        figures.append(Figure(f"{key}_batch_size", f"{title} batch size", Unit.NUMBER, size))
    for key, query in (("median", middle[len(middle) // 2]), ("slowest", slow[0])):
        title = f"{key.title()} trace"
        figures.append(Figure(f"{key}_trace_id", title, Unit.TEXT, queries.trace_id(tree, query)))
    return figures


class _Causes:
    """Splits the latency of queries into causes.

    Each vector has an entry for every cause inside a batch, then one for batch size, and last one
    for waiting.
    """

    def __init__(self, traced: TracedBatches, middle: Ints) -> None:
        self._tree, self._queries = tree, queries = traced.tree, traced.queries
        self.names = [*traced.names, BATCH_SIZE, wait_name(tree)]
        self.kinds = [*traced.kinds, "batch", "wait"]
        sizes, usual_ns, beyond_ns = traced.sizes, traced.usual_ns, traced.beyond_ns
        self._batch_ns = np.column_stack([traced.spent_ns, np.zeros((len(sizes), 2))])
        if queries.count == len(queries.part_query):
            # The time that a larger batch usually adds is blamed on its size, not on its layers.
            typical = queries.longest_batch[middle]
            reference = typical[np.argsort(sizes[typical])[len(typical) // 2]]
            self._batch_ns[:, :-2] = beyond_ns + usual_ns[reference]
            self._batch_ns[:, -2] = usual_ns.sum(axis=1) - usual_ns[reference].sum()
        stalled = traced.spent_ns.sum(axis=1) > STALL * usual_ns.sum(axis=1)
        self._stalls = queries.batches[stalled]
        # Find the share of each stalled batch's time that each cause added. A stalled worker holds
        # up only its own share of the queue, so divide by the number of workers.
        excess_ns = np.maximum(beyond_ns[stalled], 0)
        whole_ns = np.maximum(tree.duration_ns[self._stalls], excess_ns.sum(axis=1))
        self._delay = excess_ns / whole_ns[:, None] / int(setting(tree.result, "workers") or 1)

    def of_mean(self, chosen: Ints) -> Floats:
        queries = self._queries
        behind_ns = self._behind_ns(chosen)
        spent_ns: Floats = queries.batch_weights(chosen) @ self._batch_ns + behind_ns
        spent_ns[-1] = queries.waited_ns[chosen].mean() - behind_ns.sum()
        return spent_ns

    def of_each(self, chosen: Ints) -> tuple[Floats, Floats]:
        """Return a vector for each query, and their mean time spent waiting behind stalls."""
        queries = self._queries
        place = np.full(queries.count, -1)
        place[chosen] = np.arange(len(chosen))
        parts = np.flatnonzero(place[queries.part_query] >= 0)
        behind_ns = np.array([self._behind_ns(chosen[[n]]) for n in range(len(chosen))])
        each_ns = behind_ns.copy()
        served_ns = self._batch_ns[queries.part_batch[parts]] * queries.part_weight[parts, None]
        np.add.at(each_ns, place[queries.part_query[parts]], served_ns)
        each_ns[:, -1] = queries.waited_ns[chosen] - behind_ns.sum(axis=1)
        return each_ns, behind_ns.mean(axis=0)

    def _behind_ns(self, chosen: Ints) -> Floats:
        """Return these queries' mean time spent waiting for other batches that had stalled."""
        start, end = self._tree.start_ns[self._stalls], self._tree.end_ns[self._stalls]
        issued_ns = self._queries.issued_ns[chosen]
        served_ns = issued_ns + self._queries.waited_ns[chosen].astype(np.int64)
        waited_ns = _waiting_until(end, issued_ns, served_ns)
        waited_ns -= _waiting_until(start, issued_ns, served_ns)
        return np.append(np.maximum(waited_ns, 0) @ self._delay / len(chosen), [0, 0])


def _waiting_until(moments_ns: Ints, issued_ns: Ints, served_ns: Ints) -> Ints:
    """Return the total time that these queries had waited by each moment."""
    origin_ns = issued_ns.min()

    def time_since(events_ns: Ints) -> Ints:
        passed = np.searchsorted(events_ns := np.sort(events_ns), moments_ns)
        before_ns = np.concatenate([[0], np.cumsum(events_ns - origin_ns)])
        since_ns: Ints = passed * (moments_ns - origin_ns) - before_ns[passed]
        return since_ns

    return time_since(issued_ns) - time_since(served_ns)


def _costs(tree: SpanTree, queries: Queries) -> _Costs:
    batch = tree.nearest(tree.is_kind("batch"))
    chosen = tree.is_kind(*STAGE_KINDS, "layer", "block") & (batch != NO_PARENT)
    # Garbage collection pauses Python code on every thread, not only on its own.
    collections = tree.is_kind("gc")
    collecting = Cover(tree.start_ns[collections], tree.end_ns[collections])
    held_ns = tree.without_children(collecting.within(tree.start_ns, tree.end_ns).astype(float))
    held_ns = np.clip(held_ns, 0, tree.self_ns) * ~tree.is_kind("op", "launch")
    chosen &= ~collections
    own_ns = tree.gathered(tree.self_ns - held_ns, tree.nearest(chosen))
    names = _cause_names(tree)
    rows = Rows(tree, chosen, tree.kind.codes, names.codes)
    # If there are very many causes, the smallest are merged to limit memory use.
    kept = np.argsort(-rows.sum(own_ns))[: max(20, _MOST_CELLS // len(queries.batches))]
    column = np.full(rows.count, len(kept))
    column[kept] = np.arange(len(kept))
    width = len(kept) + 2
    cell = np.searchsorted(queries.batches, batch[rows.spans]) * width + column[rows.row]
    spent_ns = sums(cell, own_ns[rows.spans], len(queries.batches) * width).reshape(-1, width)
    spent_ns[:, -1] = tree.gathered(held_ns, batch)[queries.batches]
    first = rows.first[kept]
    kinds = [kind if kind in ("layer", "block") else "stage" for kind in tree.kind.at(first)]
    return _Costs([*map(str, names.at(first)), _OTHER, GC], [*kinds, "stage", "gc"], spent_ns)


def _cause_names(tree: SpanTree) -> Labels:
    codes = np.zeros(tree.count, dtype=np.int64)
    texts: list[str] = []
    for kinds, labels in (
        (STAGE_KINDS, stage_names(tree)),
        (("layer",), layer_paths(tree)),
        (("block",), tree.name),
    ):
        codes = np.where(tree.is_kind(*kinds), len(texts) + labels.codes, codes)
        texts += labels.texts
    return Labels(codes, texts)
