"""Rows of the span table as the OpenTelemetry SDK's finished spans, in requests of bounded size.

No tracer or span processor is involved: those sample, truncate, and drop spans when a queue fills.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, TraceFlags

MAX_REQUEST_SPANS = 512
"""Older Jaeger drops spans, silently, from a request larger than its queue."""
MAX_REQUEST_BYTES = 1_000_000
"""gRPC servers refuse 4 MiB by default."""
_SPAN_BYTES = 1000
"""Generous, for what every span has: Zipkin repeats the resource on each."""
_SCOPE = InstrumentationScope("spanbench")
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


def make_resource(attributes: Mapping[str, str]) -> Resource:
    """`OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES` have the last word."""
    return Resource({"service.name": "spanbench", **attributes}).merge(
        OTELResourceDetector().detect()
    )


def requests_of(table: pa.Table, resource: Resource) -> Iterator[list[ReadableSpan]]:
    request: list[ReadableSpan] = []
    request_bytes = 0
    for part in table.to_batches(max_chunksize=4096):
        for row in part.to_pylist():
            text = row["name"] + row["attributes"] + (row["layer"] or "")
            size_bytes = _SPAN_BYTES + len(text.encode())
            is_full = (
                len(request) == MAX_REQUEST_SPANS or request_bytes + size_bytes > MAX_REQUEST_BYTES
            )
            if request and is_full:
                yield request
                request, request_bytes = [], 0
            request.append(_span(row, resource))
            request_bytes += size_bytes
    if request:
        yield request


def _span(row: dict[str, Any], resource: Resource) -> ReadableSpan:
    attributes = json.loads(row["attributes"]) | {
        "spanbench.kind": row["kind"],
        "spanbench.level": row["level"],
        # Zipkin and Jaeger round times to µs.
        "spanbench.start_ns": row["start_ns"],
        "spanbench.end_ns": row["end_ns"],
        "thread.id": row["thread"],
    }
    if row["layer"] is not None:
        attributes["spanbench.layer"] = row["layer"]
    links = []
    if row["kind"] == "query" and "batch.span_id" in attributes:
        links.append(Link(_context(attributes["batch.trace_id"], attributes["batch.span_id"])))
    return ReadableSpan(
        row["name"],
        _context(row["trace_id"], row["span_id"]),
        _context(row["trace_id"], row["parent_id"]) if row["parent_id"] else None,
        resource,
        attributes,
        links=links,
        start_time=row["start_ns"],
        end_time=row["end_ns"],
        instrumentation_scope=_SCOPE,
    )


def _context(trace_id: str, span_id: str) -> SpanContext:
    return SpanContext(int(trace_id, 16), int(span_id, 16), False, _SAMPLED)
