"""Where spans go and how, from flags and the standard `OTEL_*` variables."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from spanbench.conf.choices import Protocol
from spanbench.errors import InputError

_PATHS = {Protocol.OTLP_HTTP: "/v1/traces", Protocol.ZIPKIN: "/api/v2/spans"}
_BY_PORT = {4317: Protocol.OTLP_GRPC, 9411: Protocol.ZIPKIN}


@dataclass(frozen=True)
class Destination:
    url: str
    protocol: Protocol


def resolve_destination(url: str | None, protocol: str | None) -> Destination:
    chosen = Protocol.parse(protocol) if protocol else _protocol_from_environment()
    if url is None:
        return _from_environment(chosen or Protocol.OTLP_HTTP)
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port
    except ValueError:
        parts, port = urlsplit(""), None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError(f"'{url}' is not an address to export to; write http://HOST:PORT")
    if chosen is None and parts.path == _PATHS[Protocol.ZIPKIN]:
        chosen = Protocol.ZIPKIN
    chosen = chosen or _BY_PORT.get(port or 0, Protocol.OTLP_HTTP)
    if parts.path in ("", "/"):
        parts = parts._replace(path=_PATHS.get(chosen, ""))
    return Destination(parts.geturl(), chosen)


def _protocol_from_environment() -> Protocol | None:
    if os.environ.get("OTEL_TRACES_EXPORTER") == "zipkin":
        return Protocol.ZIPKIN
    name = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    return Protocol.parse(name) if name else None


def _from_environment(protocol: Protocol) -> Destination:
    if protocol is Protocol.ZIPKIN:
        url = os.environ.get("OTEL_EXPORTER_ZIPKIN_ENDPOINT")
    else:
        # The specific variable is used as it is; the general one gets the path added.
        general = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
        url = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or (
            general and general.rstrip("/") + _PATHS.get(protocol, "")
        )
    if not url:
        raise InputError("say where the spans go: --to URL, or --format with --out FILE")
    return Destination(url, protocol)
