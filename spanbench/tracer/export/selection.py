"""Choosing which traces to export, and which ones a person will want to open first."""

import json
import random
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from spanbench.tracer.export.thinning import Thinning, thinned
from spanbench.tracer.recording import KEPT_AS_SLOWEST

DEFAULT_SPAN_CAP = 50_000


class Query(NamedTuple):
    duration_ns: int
    trace_id: str
    """The trace of the batch that answered the query."""
    is_sampled: bool = True
    """Whether it is in the uniform sample, and not kept only for being slow."""


@dataclass(frozen=True)
class ExportSelection:
    spans: pa.Table
    total_spans: int
    """The number of spans to choose from, without those that were left out on request."""
    notable_queries: dict[str, Query]
    """The `median` and the `slowest` query, if the trace has queries."""
    thinning: Thinning
    left_out: int

    @property
    def is_capped(self) -> bool:
        return bool(self.spans.num_rows < self.total_spans)


def select_traces(
    table: pa.Table, span_cap: int | None = DEFAULT_SPAN_CAP, thinning: Thinning | None = None
) -> ExportSelection:
    """Select whole batches, each with all its queries.

    If the table exceeds the cap, half of the cap goes to the slowest, and half to a random sample.
    """
    queries, batch_trace_of = _queries_slowest_first(table)
    sample = [query for query in queries if query.is_sampled]
    notable = {"median": sample[len(sample) // 2], "slowest": queries[0]} if sample else {}
    stored, thinning = table.num_rows, thinning or Thinning()
    table = thinned(table, thinning)
    whole = ExportSelection(table, table.num_rows, notable, thinning, stored - table.num_rows)
    if span_cap is None or table.num_rows <= span_cap:
        return whole

    batch_of: dict[str, str] = {}
    span_counts: Counter[str] = Counter()
    for entry in table["trace_id"].value_counts().to_pylist():
        trace_id = entry["values"]
        batch_of[trace_id] = batch_trace_of.get(trace_id, trace_id)
        span_counts[batch_of[trace_id]] += entry["counts"]
    chosen = {query.trace_id for query in notable.values()}
    used = sum(span_counts[batch] for batch in chosen)
    slowest_first = [query.trace_id for query in queries]
    only_slow = {query.trace_id for query in queries if not query.is_sampled}
    shuffled = [batch for batch in span_counts if batch not in only_slow]
    random.Random(0).shuffle(shuffled)
    for batches, budget in ((slowest_first, span_cap // 2), (shuffled, span_cap)):
        for batch in batches:
            if batch not in chosen and used + span_counts[batch] <= budget:
                chosen.add(batch)
                used += span_counts[batch]
    kept = [trace_id for trace_id, batch in batch_of.items() if batch in chosen]
    spans = table.filter(pc.is_in(table["trace_id"], pa.array(kept, pa.string())))
    return replace(whole, spans=spans)


def _queries_slowest_first(table: pa.Table) -> tuple[list[Query], dict[str, str]]:
    """Return the queries, and a map from each query's own trace id to its batch's."""
    by_number: dict[int, Query] = {}
    batch_trace_of = {}
    for row in table.filter(pc.equal(table["kind"], "query")).to_pylist():
        attributes = json.loads(row["attributes"])
        batch_trace_of[row["trace_id"]] = attributes.get("batch.trace_id", row["trace_id"])
        query = Query(
            row["end_ns"] - row["start_ns"],
            batch_trace_of[row["trace_id"]],
            KEPT_AS_SLOWEST[0] not in attributes,
        )
        # A query that is split over several batches ends with the last of them.
        number = attributes["query.number"]
        by_number[number] = max(query, by_number.get(number, query))
    return sorted(by_number.values(), reverse=True), batch_trace_of
