"""Which traces to send, and which ones a person will want to open first."""

import json
import random
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

DEFAULT_SPAN_CAP = 50_000


@dataclass(frozen=True)
class Landmark:
    """A query, and the trace of the batch that answered it."""

    label: str
    trace_id: str
    duration_ns: int


@dataclass(frozen=True)
class Selection:
    spans: pa.Table
    total_spans: int
    landmarks: list[Landmark]

    @property
    def is_capped(self) -> bool:
        return bool(self.spans.num_rows < self.total_spans)


def select_traces(table: pa.Table, span_cap: int | None = DEFAULT_SPAN_CAP) -> Selection:
    """Whole batches with all their queries. Over the cap, half are the slowest, half at random."""
    batch_trace, parts = {}, []
    for query in table.filter(pc.equal(table["kind"], "query")).to_pylist():
        attributes = json.loads(query["attributes"])
        trace_id = batch_trace[query["trace_id"]] = attributes.get(
            "batch.trace_id", query["trace_id"]
        )
        parts.append((query["end_ns"] - query["start_ns"], trace_id, attributes["query.number"]))
    # A query that spans several batches ends with the last of them.
    queries = sorted({part[2]: part for part in sorted(parts)}.values(), reverse=True)
    landmarks = [
        Landmark(label, queries[place][1], queries[place][0])
        for label, place in (("median", len(queries) // 2), ("slowest", 0))
        if queries
    ]
    if span_cap is None or table.num_rows <= span_cap:
        return Selection(table, table.num_rows, landmarks)

    counts = table["trace_id"].value_counts().to_pylist()
    sizes: dict[str, int] = {}
    for count in counts:
        group = batch_trace.get(count["values"], count["values"])
        sizes[group] = sizes.get(group, 0) + count["counts"]
    chosen = {landmark.trace_id for landmark in landmarks}
    used = sum(sizes[group] for group in chosen)
    slowest_first = [group for _, group, _ in queries]
    shuffled = random.Random(0).sample(list(sizes), len(sizes))
    for groups, budget in ((slowest_first, span_cap // 2), (shuffled, span_cap)):
        for group in groups:
            if group not in chosen and used + sizes[group] <= budget:
                chosen.add(group)
                used += sizes[group]
    kept = [c["values"] for c in counts if batch_trace.get(c["values"], c["values"]) in chosen]
    spans = table.filter(pc.is_in(table["trace_id"], pa.array(kept, pa.string())))
    return Selection(spans, table.num_rows, landmarks)
