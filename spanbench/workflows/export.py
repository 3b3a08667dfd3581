"""Exporting a run's stored trace to a collector or a file. The run itself is never changed."""

import math
import os
import shlex
from contextlib import suppress
from pathlib import Path

from opentelemetry.sdk.resources import Resource

from spanbench.conf.choices import TraceFormat, TraceLevel
from spanbench.errors import InputError
from spanbench.report.terminal.exported import Exported, print_warning
from spanbench.store.atomic import replacing
from spanbench.store.run_folder import Run
from spanbench.tracer.export.destination import PROTOCOL_BY_PORT, Destination
from spanbench.tracer.export.files import write_chrome, write_otlp_json, write_sdk_json
from spanbench.tracer.export.otel_spans import make_resource, requests_of
from spanbench.tracer.export.selection import DEFAULT_SPAN_CAP, select_traces
from spanbench.tracer.export.sending import send
from spanbench.tracer.export.thinning import Thinning

JAEGER_UI_VARIABLE = "SPANBENCH_JAEGER_UI"
_JAEGER_UI_PORT = 16686
_SKIPPABLE_LEVELS = ("model", "framework", "library", "system")
_RUN_FILES = ("result.json", "trace.parquet")


def parse_thinning(levels: list[str], min_span_us: float | None) -> Thinning:
    """Return the spans that `--skip-level` and `--min-span-us` leave out."""
    choices = f"choose from {', '.join(_SKIPPABLE_LEVELS)}"
    parsed: dict[str, None] = {}
    for given in (each for option in levels for each in option.split(",")):
        name = given.strip()
        with suppress(InputError):
            name = TraceLevel.parse(name).value
        if name not in _SKIPPABLE_LEVELS:
            raise InputError(f"--skip-level: cannot leave out '{name}'; {choices}")
        parsed[name] = None
    if not 0 <= (min_span_us or 0) < math.inf:
        raise InputError("--min-span-us: give a number of microseconds that is 0 or more")
    return Thinning(tuple(parsed), min_span_us or 0)


def export_to_collector(
    run: Run,
    destination: Destination,
    everything: bool = False,
    jaeger_ui: str | None = None,
    thinning: Thinning | None = None,
) -> Exported:
    selection = select_traces(run.spans(), None if everything else DEFAULT_SPAN_CAP, thinning)
    for warning in destination.warnings:
        print_warning(warning)
    delivery = send(destination, requests_of(selection.spans, _resource(run)), print_warning)
    retry = ["spanbench", "export", str(run.folder)]
    if not destination.is_from_environment:
        retry += ["--to", destination.shown_url]
    retry += ["--protocol", destination.protocol]
    retry += selection.thinning.flags()
    if everything:
        retry.append("--all")
    ui = jaeger_ui or os.environ.get(JAEGER_UI_VARIABLE) or _local_jaeger_ui(destination)
    return Exported(destination.shown_url, selection, delivery, shlex.join(retry), ui)


def export_to_file(
    run: Run,
    trace_format: TraceFormat,
    path: Path,
    everything: bool,
    thinning: Thinning | None = None,
) -> Exported:
    # Perfetto can read millions of spans, so only the file for Jaeger is capped.
    is_capped = trace_format is TraceFormat.OTLP_JSON and not everything
    selection = select_traces(run.spans(), DEFAULT_SPAN_CAP if is_capped else None, thinning)
    if path.is_dir():
        raise InputError(f"--out: {path} is a folder; give a file name, such as trace.json")
    if path.resolve().is_relative_to(run.folder.resolve()) and path.name in _RUN_FILES:
        raise InputError(f"--out: {path} is part of the run; choose another name")
    try:
        with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
            if trace_format is TraceFormat.CHROME:
                title = f"{run.config['model_name'].value} on {run.config['backend'].value}"
                write_chrome(file, selection.spans, title)
            else:
                write = write_sdk_json if trace_format is TraceFormat.SDK_JSON else write_otlp_json
                write(file, requests_of(selection.spans, _resource(run)))
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}") from None
    return Exported(str(path), selection)


def _resource(run: Run) -> Resource:
    environment = run.environment
    attributes = {
        # With one host name on every span, Jaeger never shifts a child to fit its parent.
        "host.name": environment.host,
        "host.cpu.model.name": environment.cpu,
        "spanbench.gpu": environment.gpu,
        "spanbench.model": run.config["model_name"].value,
        **{
            f"spanbench.{key}": run.config[key].value
            for key in ("backend", "device", "dtype", "scenario")
            if key in run.config
        },
        "spanbench.run": run.folder.name,
        "spanbench.pass": "scored" if run.trace and run.trace.scored else "traced",
    }
    return make_resource({key: str(value) for key, value in attributes.items() if value})


def _local_jaeger_ui(destination: Destination) -> str | None:
    """Return the default address of Jaeger's UI, if the collector has a default local address."""
    host, port = destination.address.hostname, destination.address.port
    if host in ("localhost", "127.0.0.1") and port in PROTOCOL_BY_PORT:
        return f"http://{host}:{_JAEGER_UI_PORT}"
    return None
