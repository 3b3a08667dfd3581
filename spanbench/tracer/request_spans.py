"""Building the span table of a served model from the record of its requests.

Each request is one trace. Its `request` span has the id that the server was sent in `traceparent`,
so a server that exports spans of its own hangs them below that one.
"""

import heapq
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from spanbench.tracer.flight import SLOWEST_SPANS, Retention
from spanbench.tracer.recording import KEPT_AS_SLOWEST, Column
from spanbench.tracer.spans import SCHEMA

_TOKEN_ATTRIBUTES = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
}
_SPANS_PER_REQUEST = 8
Request = dict[str, int]


@dataclass(frozen=True)
class KeptRequests:
    """The requests for a trace, and the counts that `Trace` describes. Failures are in no count."""

    requests: dict[str, Column]
    """They are in order of sending, with the further columns `query` and `sampled`."""
    queries: int
    batches: int
    sampled_batches: int
    slowest_queries: int


def choose_requests(
    requests: Mapping[str, Column], retention: Retention, one_sample_queries: bool
) -> KeptRequests:
    """Keep a uniform sample of the queries, the slowest ones, and the first that failed."""
    order = np.argsort(requests["sent_ns"], kind="stable")
    table = {name: column[order] for name, column in requests.items()}
    each = np.arange(len(order))
    query = each if one_sample_queries else np.unique(table["issued_ns"], return_inverse=True)[1]
    is_offline, succeeded = retention.samples_per_query is None, table["failure"] == 0
    group = each if is_offline else query
    count = int(group.max()) + 1
    spans = _SPANS_PER_REQUEST * int(np.bincount(group).max())
    size = min(count, retention.sample_size, max(1, retention.sample_spans // spans))
    sampled = np.isin(group, np.random.default_rng().choice(count, size, replace=False))
    latency_ns = np.full(count, -1)
    np.maximum.at(latency_ns, group[succeeded], (table["end_ns"] - table["issued_ns"])[succeeded])
    most = 0 if is_offline else min(retention.slowest, max(1, SLOWEST_SPANS // spans))
    slowest = np.argsort(-latency_ns)[: min(most, np.count_nonzero(latency_ns >= 0))]
    kept = sampled | np.isin(group, slowest)
    kept[np.flatnonzero(~succeeded)[: retention.slowest]] = True
    table |= {"query": query, "sampled": sampled.astype(np.int64)}
    queries = len(np.unique(query[succeeded]))
    return KeptRequests(
        {name: column[kept] for name, column in table.items()},
        queries,
        batches=int(succeeded.sum()),
        sampled_batches=int((sampled & succeeded).sum()),
        slowest_queries=queries if size == count else len(slowest),
    )


def build_request_spans(
    requests: Mapping[str, Column], causes: list[str], one_sample_queries: bool
) -> pa.Table:
    """Return the kept requests' spans in order of start. `causes` names failure 1, 2 and so on."""
    rows: list[Request] = pa.table(dict(requests)).to_pylist()
    spans = []
    for request, lane in zip(rows, _lanes(rows), strict=True):
        query = {"query.number": request["query"]}
        if one_sample_queries:
            query["sample.index"] = request["sample"]
        trace_id = f"{request['trace_high']:016x}{request['trace_low']:016x}"
        shared = {"trace_id": trace_id, "thread": lane, "layer": None}
        cause = causes[request["failure"] - 1] if request["failure"] else None
        spans += [span | shared for span in _spans(request, query, cause)]
    return pa.Table.from_pylist(spans, SCHEMA).sort_by("start_ns")


def _spans(request: Request, of_query: dict[str, int], cause: str | None) -> list[dict[str, Any]]:
    spans: list[dict[str, Any]] = []

    def add(
        name: str, kind: str, parent: str | None, start: str, end: str, attributes: object = None
    ) -> str:
        span_id = f"{request['span_id']:016x}" if name == "request" else os.urandom(8).hex()
        spans.append(
            {
                "span_id": span_id,
                "parent_id": parent,
                "name": name,
                "kind": kind,
                "level": "model" if kind in ("predict", "step") else "application",
                "start_ns": request[start],
                "end_ns": request[end],
                "attributes": json.dumps(attributes or {}),
            }
        )
        return span_id

    mark = {} if request["sampled"] else dict([KEPT_AS_SLOWEST])
    if cause:
        # It is of a kind of its own, so that no view takes it for a quick query.
        add("request", "failure", None, "sent_ns", "answered_ns", {"error.type": cause} | mark)
        return spans
    query = add("query", "query", None, "issued_ns", "end_ns", of_query | mark)
    add("waiting to send", "queue", query, "issued_ns", "sent_ns")
    size = {"batch.size": request["size"], "batch.queries": 1}
    batch = add("batch", "batch", query, "sent_ns", "end_ns", size)
    tokens = {key: request[name] for name, key in _TOKEN_ATTRIBUTES.items() if request[name] >= 0}
    call = add("request", "predict", batch, "sent_ns", "answered_ns", tokens)
    start = "sent_ns"
    for name, end in _steps(request):
        add(name, "step", call, start, end)
        start = end
    add("postprocess", "postprocess", batch, "answered_ns", "end_ns")
    return spans


def _steps(request: Request) -> Iterator[tuple[str, str]]:
    """Yield the name of each part of a request, and the column that says when it ended."""
    if request["connected_ns"]:
        yield "connecting", "connected_ns"
    if request["first_token_ns"]:
        yield "first token", "first_token_ns"
        yield "decoding", "answered_ns"
    else:
        yield "waiting for the answer", "answered_ns"


def _lanes(requests: list[Request]) -> Iterator[int]:
    """Number the requests as if each ran on a thread, so that a timeline shows them apart."""
    busy: list[tuple[int, int]] = []
    for request in requests:
        is_free = busy and busy[0][0] <= request["issued_ns"]
        lane = heapq.heappop(busy)[1] if is_free else len(busy) + 1
        heapq.heappush(busy, (request["end_ns"], lane))
        yield lane
