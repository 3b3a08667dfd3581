"""The `spanbench export` command."""

from pathlib import Path
from typing import Annotated

import typer

from spanbench.cli import options as opt
from spanbench.conf.choices import TraceFormat
from spanbench.errors import InputError, RunError

_COLLECTOR, _FILE, _FEWER = "To a collector", "To a file", "Fewer spans"

_To = Annotated[
    str | None, opt.option(_COLLECTOR, "URL", "The collector. Default: the OTEL_* variables.")
]
_Format = Annotated[
    str | None,
    opt.option(
        _FILE,
        "NAME",
        "The file's format: chrome, otlp-json or sdk-json.",
        "--format",
        values=lambda: TraceFormat,
    ),
]
_JaegerUi = Annotated[
    str | None, opt.option(_COLLECTOR, "URL", "Print links to the Jaeger UI at this URL.")
]
_SkipLevel = Annotated[
    list[str] | None,
    opt.option(
        _FEWER,
        "LEVEL",
        "Leave out a level's spans: model, framework, library or system. It can be repeated.",
    ),
]
_MinSpan = Annotated[
    float | None, opt.option(_FEWER, "US", "Leave out spans shorter than this many microseconds.")
]


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder with a trace.")],
    to: _To = None,
    protocol: Annotated[str | None, opt.protocol_option(_COLLECTOR)] = None,
    trace_format: _Format = None,
    out: Annotated[Path | None, opt.option(_FILE, "FILE", "The file to write.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Export every trace, however many spans that is.")
    ] = False,
    jaeger_ui: _JaegerUi = None,
    skip_level: _SkipLevel = None,
    min_span_us: _MinSpan = None,
) -> None:
    """Send a run's trace to Jaeger or any collector, or write it to a file."""
    from spanbench.store.run_folder import load
    from spanbench.tracer.export.destination import resolve_destination
    from spanbench.workflows.export import export_to_collector, export_to_file, parse_thinning

    thinning = parse_thinning(skip_level or [], min_span_us)
    if (trace_format or out) and (to or protocol):
        raise InputError("give either --to for a collector, or --format and --out for a file")
    if trace_format and out:
        exported = export_to_file(
            load(run), TraceFormat.parse(trace_format), out, everything, thinning
        )
    elif trace_format or out:
        raise InputError(
            "a file needs both --format (chrome, otlp-json or sdk-json) and --out FILE"
        )
    else:
        destination = resolve_destination(to, protocol)
        exported = export_to_collector(load(run), destination, everything, jaeger_ui, thinning)
    for line in exported.lines():
        print(line)
    if thinning:
        left_out, flags = exported.selection.left_out, " ".join(thinning.flags())
        stored = left_out + exported.selection.total_spans
        print(f"{flags} left out {left_out:,} of the trace's {stored:,} spans.")
    if problem := exported.problem():
        raise RunError(problem)
