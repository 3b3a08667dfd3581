"""Sending through the SDK's exporters, and reading the replies that they ignore."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import requests
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from spanbench.conf.choices import Protocol
from spanbench.tracer.export.destination import Destination

TIMEOUT_S = 6
"""For one request with its retries, which is also all that a dead endpoint costs."""
_MAX_TAG_LENGTH = 1_000_000


@dataclass
class Delivery:
    sent: int = 0
    """In requests that the server took, including the spans that it then rejected."""
    rejected: int = 0
    server_message: str = ""
    failure: str | None = None
    """Why sending stopped."""

    def note_reply(self, reply: ExportTraceServiceResponse) -> None:
        self.failure = None
        self.rejected += reply.partial_success.rejected_spans
        self.server_message = reply.partial_success.error_message or self.server_message


def send(destination: Destination, batches: Iterable[Sequence[ReadableSpan]]) -> Delivery:
    """One request after another, stopping at the first that fails."""
    delivery = Delivery()
    # Its failures are reported in `delivery`, once.
    logger = logging.getLogger("opentelemetry")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    exporter = _exporter(destination, delivery)
    try:
        for batch in batches:
            result = SpanExportResult.FAILURE
            with suppress(requests.RequestException):
                result = exporter.export(batch)
            if result is not SpanExportResult.SUCCESS or delivery.failure:
                delivery.failure = delivery.failure or "the exporter gave up"
                break
            delivery.sent += len(batch)
    finally:
        exporter.shutdown()
        logger.setLevel(level)
    return delivery


def _exporter(destination: Destination, delivery: Delivery) -> SpanExporter:
    has_own_timeout = any(
        name.startswith("OTEL_EXPORTER_") and name.endswith("TIMEOUT") for name in os.environ
    )
    timeout_s = None if has_own_timeout else TIMEOUT_S
    if destination.protocol is Protocol.OTLP_GRPC:
        return _grpc_exporter(destination.url, timeout_s, delivery)
    session = _ReplyReadingSession(delivery)
    if destination.protocol is Protocol.ZIPKIN:
        from opentelemetry.exporter.zipkin.json import ZipkinExporter

        return ZipkinExporter(
            endpoint=destination.url,
            timeout=timeout_s,
            session=session,
            max_tag_value_length=_MAX_TAG_LENGTH,
        )
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter(destination.url, timeout=timeout_s, session=session)


class _ReplyReadingSession(requests.Session):
    def __init__(self, delivery: Delivery) -> None:
        super().__init__()
        self._delivery = delivery

    def request(self, *args: Any, **kwargs: Any) -> requests.Response:
        try:
            response = super().request(*args, **kwargs)
        except requests.RequestException as error:
            self._delivery.failure = _describe(error)
            raise
        content_type = response.headers.get("Content-Type", "")
        if response.status_code >= 300:
            self._delivery.failure = f"it answered {response.status_code} {response.reason}"
        elif "html" in content_type:
            # Jaeger's UI answers 200 to anything.
            self._delivery.failure = (
                "it answered with a web page, so it is not the collector's port"
            )
        else:
            reply = ExportTraceServiceResponse()
            with suppress(DecodeError, json_format.ParseError):
                if "json" in content_type:
                    json_format.Parse(response.text, reply, ignore_unknown_fields=True)
                else:
                    reply.ParseFromString(response.content)
            self._delivery.note_reply(reply)
        return response


def _describe(error: requests.RequestException) -> str:
    if isinstance(error, requests.Timeout):
        return "it did not answer in time"
    cause: BaseException = error
    while (deeper := cause.__cause__ or cause.__context__) is not None:
        cause = deeper
    return getattr(cause, "strerror", None) or str(cause)[:200]


def _grpc_exporter(url: str, timeout_s: int | None, delivery: Delivery) -> SpanExporter:
    import grpc
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    class ReplyReadingExporter(OTLPSpanExporter):
        def _initialize_channel_and_stub(self) -> None:
            super()._initialize_channel_and_stub()  # type: ignore[no-untyped-call]
            stub: Any = self._client

            def export(*args: Any, **kwargs: Any) -> Any:
                try:
                    reply = stub.Export(*args, **kwargs)
                except grpc.RpcError as error:
                    delivery.failure = f"{error.code().name}: {(error.details() or '')[:200]}"
                    raise
                delivery.note_reply(reply)
                return reply

            vars(self)["_client"] = SimpleNamespace(Export=export)

    return ReplyReadingExporter(url, timeout=timeout_s)
