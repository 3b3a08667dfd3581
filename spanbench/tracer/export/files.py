"""Traces as files: for Perfetto, for Jaeger's upload page, and as MLHarness saves them."""

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan

_WAITING_KINDS = ("query", "queue")


def write_otlp_json(file: TextIO, batches: Iterable[Sequence[ReadableSpan]]) -> None:
    _write_list(
        file, '{"resourceSpans": [', (group for batch in batches for group in _otlp(batch)), "]}"
    )


def write_sdk_json(file: TextIO, batches: Iterable[Sequence[ReadableSpan]]) -> None:
    file.writelines(f"{span.to_json()}\n\n" for batch in batches for span in batch)


def write_chrome(file: TextIO, table: pa.Table, title: str) -> None:
    """Times count from the first span, since Unix time in µs leaves a double no room for ns."""
    origin_ns = pc.min(table["start_ns"]).as_py() or 0
    ending = f'], "displayTimeUnit": "ns", "otherData": {{"origin_unix_ns": "{origin_ns}"}}}}'
    _write_list(file, '{"traceEvents": [', _chrome_events(table, origin_ns, title), ending)


def _write_list(file: TextIO, opening: str, items: Iterable[Any], ending: str) -> None:
    file.write(opening)
    for number, item in enumerate(items):
        file.write((",\n" if number else "\n") + json.dumps(item))
    file.write(f"\n{ending}\n")


def _otlp(batch: Sequence[ReadableSpan]) -> list[dict[str, Any]]:
    """OTLP's JSON differs from protobuf's: ids are hex, and enums are numbers."""
    groups: list[dict[str, Any]] = MessageToDict(encode_spans(batch), use_integers_for_enums=True)[
        "resourceSpans"
    ]
    for span in (
        span for group in groups for scope in group["scopeSpans"] for span in scope["spans"]
    ):
        for holder in (span, *span.get("links", ())):
            for key in holder.keys() & {"traceId", "spanId", "parentSpanId"}:
                holder[key] = base64.b64decode(holder[key]).hex()
    return groups


def _chrome_events(table: pa.Table, origin_ns: int, title: str) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}
    # Spans on one track must nest, so one that overlaps another moves to a further track.
    tracks: dict[str, list[tuple[int, list[int]]]] = {}
    track_count = 0
    for part in table.to_batches(max_chunksize=4096):
        for row in part.to_pylist():
            attributes = json.loads(row["attributes"])
            name = _track_name(row, attributes)
            candidates = tracks.setdefault(name, [])
            track = next((each for each in candidates if _fits(each[1], row)), None)
            if track is None:
                track_count += 1
                candidates.append(track := (track_count, []))
                label = name if len(candidates) == 1 else f"{name} ({len(candidates)})"
                yield {
                    "ph": "M",
                    "pid": 1,
                    "tid": track[0],
                    "name": "thread_name",
                    "args": {"name": label},
                }
            track[1].append(row["end_ns"])
            yield {
                "ph": "X",
                "pid": 1,
                "tid": track[0],
                "name": row["name"],
                "cat": row["kind"],
                "ts": (row["start_ns"] - origin_ns) / 1000,
                "dur": (row["end_ns"] - row["start_ns"]) / 1000,
                "args": attributes | {key: row[key] for key in ("layer", "trace_id", "span_id")},
            }


def _track_name(row: dict[str, Any], attributes: dict[str, Any]) -> str:
    if "gpu.stream" in attributes:
        return f"GPU {attributes['gpu.device']} stream {attributes['gpu.stream']}"
    return "queries" if row["kind"] in _WAITING_KINDS else f"thread {row['thread']}"


def _fits(open_ends_ns: list[int], row: dict[str, Any]) -> bool:
    while open_ends_ns and open_ends_ns[-1] <= row["start_ns"]:
        open_ends_ns.pop()
    return not open_ends_ns or bool(row["end_ns"] <= open_ends_ns[-1])
