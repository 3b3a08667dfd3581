"""Building the span table of a served model from the record of its requests.

Each request is one trace. Its `request` span has the id that the server was sent in `traceparent`,
so a server that exports spans of its own hangs them below that one.
"""

import heapq
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from spanbench.tracer.recording import Column
from spanbench.tracer.spans import SCHEMA

_TOKEN_ATTRIBUTES = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
}
Request = dict[str, int]


def build_request_spans(
    requests: Mapping[str, Column], causes: list[str], one_sample_queries: bool
) -> pa.Table:
    """Return the spans in order of start. `causes` names the failures, which count from 1."""
    order = np.argsort(requests["sent_ns"], kind="stable")
    rows: list[Request] = pa.table(dict(requests)).take(order).to_pylist()
    numbers = np.unique(requests["issued_ns"][order], return_inverse=True)[1]
    spans = []
    for position, (request, lane) in enumerate(zip(rows, _lanes(rows), strict=True)):
        query = {"query.number": position if one_sample_queries else int(numbers[position])}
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

    if cause:
        # It is of a kind of its own, so that no view takes it for a quick query.
        add("request", "failure", None, "sent_ns", "answered_ns", {"error.type": cause})
        return spans
    query = add("query", "query", None, "issued_ns", "end_ns", of_query)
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
