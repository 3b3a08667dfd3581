"""Building the span table from a recording.

This adds the spans of queries and their time in the queue, finds each span's parent, and gives ids.
Each batch is one trace, rooted at its oldest query. Each of its other queries is a small trace of
its own, whose attributes name the batch.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spanbench.tracer.gpu.attribution import attribute_gpu_work
from spanbench.tracer.graph_spans import place_spans
from spanbench.tracer.recording import KEPT_AS_SLOWEST, Column, Recording, Site
from spanbench.tracer.tree import NO_PARENT, roots

SCHEMA = pa.schema(
    [
        ("trace_id", pa.string()),
        ("span_id", pa.string()),
        ("parent_id", pa.string()),
        ("name", pa.string()),
        ("kind", pa.string()),
        ("level", pa.string()),
        ("start_ns", pa.int64()),
        ("end_ns", pa.int64()),
        ("thread", pa.int64()),
        ("layer", pa.string()),
        ("attributes", pa.string()),
    ]
)
_QUERY = Site("query", "query", "application")
_QUEUE = Site("queue", "queue", "application")
_ROOT_KINDS = ("load", "query", "gc")


@dataclass(frozen=True)
class SpanTable:
    table: pa.Table
    orphans: int
    """The number of spans that belong under a batch, but ran on a thread that had none."""


def build_spans(
    recording: Recording, *, queued: bool, one_sample_queries: bool, keep_operators: bool = True
) -> SpanTable:
    """Return the table of spans, in order of start.

    `queued` says that queries can wait for their batch, so each gets a `queue` span.
    `one_sample_queries` says that no query is split over several batches.
    """
    recording, recorded_parent = attribute_gpu_work(*place_spans(recording, keep_operators))
    sites = (*recording.sites, _QUERY, _QUEUE)
    batches = np.flatnonzero(recording.is_kind("batch"))
    batch_of_query = np.repeat(batches, recording.batch_query_count)
    first_query = np.cumsum(recording.batch_query_count) - recording.batch_query_count

    # The rows are the recorded events, then the queries, then their waits.
    queries = len(recording.site) + np.arange(len(batch_of_query))
    waits = np.arange(len(queries) if queued else 0)
    issued_ns = recording.query_issued_ns
    site = np.concatenate(
        [recording.site, np.full(len(queries), len(sites) - 2), np.full(len(waits), len(sites) - 1)]
    )
    start_ns = np.concatenate([recording.start_ns, issued_ns, issued_ns[waits]])
    end_ns = np.concatenate(
        [
            recording.end_ns,
            recording.end_ns[batch_of_query],
            recording.start_ns[batch_of_query[waits]],
        ]
    )
    query_thread = recording.thread[batch_of_query]
    thread = np.concatenate([recording.thread, query_thread, query_thread[waits]])
    parent = np.concatenate([recorded_parent, np.full(len(queries), NO_PARENT), queries[waits]])
    parent[batches] = queries[first_query]

    span_ids = _random_ids(len(site), size_bytes=8)
    root = roots(parent)
    trace_of_span = (np.cumsum(parent == NO_PARENT) - 1)[root]
    trace_ids = _random_ids(int(np.sum(parent == NO_PARENT)), size_bytes=16)

    # A span takes its site's attributes, except that each batch and query has its own.
    attribute_texts = [json.dumps(dict(each.attributes)) for each in sites]
    attribute_row = site.copy()
    attribute_row[np.concatenate([batches, queries])] = len(sites) + np.arange(
        len(batches) + len(queries)
    )
    attribute_texts += _batch_attributes(recording)
    attribute_texts += _query_attributes(
        recording,
        one_sample_queries,
        batch_ids=zip(
            trace_ids.take(trace_of_span[batch_of_query]).to_pylist(),
            span_ids.take(batch_of_query).to_pylist(),
            strict=True,
        ),
        oldest=set(first_query.tolist()),
    )

    # Cutting the tree above each layer makes a span's nearest layer its root.
    is_layer = np.array([each.kind == "layer" for each in sites])[site]
    nearest_layer = roots(np.where(is_layer, NO_PARENT, parent))
    # If two spans have equal times, the later row is the outer one, and is listed first.
    order = np.lexsort((-np.arange(len(site)), -end_ns, start_ns))

    def by_site(name: str, of_span: Column = site) -> pa.Array:
        return pa.array([getattr(each, name) for each in sites], pa.string()).take(of_span[order])

    columns = [
        trace_ids.take(trace_of_span[order]),
        span_ids.take(order),
        span_ids.take(pa.array(parent[order], mask=parent[order] == NO_PARENT)),
        by_site("name"),
        by_site("kind"),
        by_site("level"),
        start_ns[order],
        end_ns[order],
        thread[order],
        by_site("layer", site[nearest_layer]),
        pa.array(attribute_texts, pa.string()).take(attribute_row[order]),
    ]
    may_be_root = np.array([each.kind in _ROOT_KINDS for each in sites])
    return SpanTable(
        pa.table(columns, schema=SCHEMA),
        orphans=int(np.count_nonzero(~may_be_root[site[root]])),
    )


def _batch_attributes(recording: Recording) -> list[str]:
    sizes = recording.batch_size.tolist()
    readings = recording.batch_readings or [{}] * len(sizes)
    return [
        json.dumps({"batch.size": size, "batch.queries": queries} | counters)
        for size, queries, counters in zip(
            sizes, recording.batch_query_count.tolist(), readings, strict=True
        )
    ]


def _query_attributes(
    recording: Recording,
    one_sample_queries: bool,
    batch_ids: Iterable[tuple[str, str]],
    oldest: set[int],
) -> list[str]:
    numbers = _query_numbers(recording, one_sample_queries).tolist()
    sampled = np.repeat(recording.batch_sampled, recording.batch_query_count).tolist()
    sample_indices = recording.query_sample_index.tolist()
    texts = []
    for position, (trace_id, span_id) in enumerate(batch_ids):
        attributes = {"query.number": numbers[position]}
        if one_sample_queries:
            attributes["sample.index"] = sample_indices[position]
        if not sampled[position]:
            attributes |= dict([KEPT_AS_SLOWEST])
        if position not in oldest:
            attributes |= {"batch.trace_id": trace_id, "batch.span_id": span_id}
        texts.append(json.dumps(attributes))
    return texts


def _query_numbers(recording: Recording, one_sample_queries: bool) -> Column:
    """Number the queries in order of issue. The parts of a split query share one number.

    The numbers skip as many queries as were answered, and left out, between those that were kept.
    """
    issued_ns, counts = recording.query_issued_ns, recording.batch_query_count
    answered = np.repeat(recording.batch_first_query, counts)
    if not one_sample_queries:
        _, first, query = np.unique(issued_ns, return_index=True, return_inverse=True)
        return np.sort(answered[first])[query]
    answered += np.arange(len(issued_ns)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.sort(answered)[np.argsort(np.argsort(issued_ns, kind="stable"))]


def _random_ids(count: int, size_bytes: int) -> pa.Array:
    digits = os.urandom(count * size_bytes).hex().encode()
    offsets = np.arange(count + 1, dtype=np.int32) * (2 * size_bytes)
    return pa.StringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(digits))
