"""Options that commands share. None means "not given": `RunSettings` holds the defaults."""

from pathlib import Path
from typing import Annotated, Any

import typer

from spanbench.cli import completion
from spanbench.errors import InputError

_MODEL = "Model"
_DATA = "Data"
_LOAD = "Load"
_SERVING = "Serving"
_TRACE = "Trace"
_CONTENDERS = None
"""No panel of their own, so that help shows them first."""
_OUTPUT = "Output and limits"


def option(
    panel: str | None,
    metavar: str | None,
    text: str,
    *names: str,
    values: completion.Completer | None = None,
) -> Any:
    return typer.Option(
        *names,
        help=text,
        metavar=metavar,
        rich_help_panel=panel,
        show_default=False,
        autocompletion=values,
    )


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A built-in name (see `spanbench list`), a model file or folder, "
        "a .toml manifest, hf:ORG/NAME, or FILE.py:FUNCTION.",
        show_default=False,
        autocompletion=completion.models,
    ),
]
Backend = Annotated[
    str | None,
    option(
        _MODEL,
        "NAME",
        "See `spanbench list`. Default: what the model implies.",
        values=completion.backends,
    ),
]
Device = Annotated[
    str | None,
    option(_MODEL, "NAME", "auto (default), cpu, cuda[:N] or xpu[:N].", values=completion.devices),
]
Dtype = Annotated[
    str | None,
    option(
        _MODEL,
        "TYPE",
        "float32, tf32, float16, bfloat16 or float64. Default: the model's own.",
        values=completion.dtypes,
    ),
]
Threads = Annotated[
    int | None, option(_MODEL, "N", "Threads for one batch. Default: cores divided by workers.")
]
Inputs = Annotated[
    list[str] | None,
    option(
        _MODEL,
        "SPEC",
        "One sample's input: `NAME:SHAPE:DTYPE[:HIGH]`, as in `x:3x224x224:float32`. Repeatable.",
        "--input",
    ),
]
Options = Annotated[
    list[str] | None, option(_MODEL, "KEY=VALUE", "A backend's option. Repeatable.", "--option")
]
TrustCode = Annotated[
    bool, option(_MODEL, None, "Load a model whose loading can run code.", "--trust-code")
]
Python = Annotated[
    Path | None, option(_MODEL, "PATH", "Run the model in this interpreter's environment.")
]
Dataset = Annotated[
    str | None,
    option(
        _DATA,
        "NAME",
        "See `spanbench list`. Default: the model's, else synthetic.",
        values=completion.datasets,
    ),
]
DataDir = Annotated[Path | None, option(_DATA, "DIR", "Where the data set's files are.")]
Count = Annotated[int | None, option(_DATA, "N", "Use the first N items. Never caps queries.")]
Scenario = Annotated[
    str | None,
    option(
        _LOAD,
        "NAME",
        "SingleStream (default), MultiStream, Server or Offline.",
        values=completion.scenarios,
    ),
]
Mode = Annotated[
    str | None,
    option(_LOAD, "NAME", "performance (default), accuracy or both.", values=completion.modes),
]
Rules = Annotated[
    str | None,
    option(_LOAD, "NAME", "quick (default, 10 s) or mlperf (600 s).", values=completion.rules),
]
Duration = Annotated[float | None, option(_LOAD, "SECONDS", "The least time to run for.")]
Qps = Annotated[
    float | None,
    option(
        _LOAD, "RATE", "Server's arrival rate, or Offline's expected rate. Default: calibrated."
    ),
]
MaxLatencyMs = Annotated[
    float | None, option(_LOAD, "MS", "Server's p99 latency bound. Default: calibrated.")
]
SamplesPerQuery = Annotated[int | None, option(_LOAD, "N", "MultiStream's query size. Default: 8.")]
UserConf = Annotated[Path | None, option(_LOAD, "FILE", "LoadGen settings. Flags override it.")]
MaxBatchSize = Annotated[
    int | None, option(_SERVING, "N", "Default: 8 in Server, 32 in Offline, else the whole query.")
]
MaxBatchDelayMs = Annotated[
    float | None, option(_SERVING, "MS", "How long Server may wait to fill a batch. Default: 0.")
]
Workers = Annotated[int | None, option(_SERVING, "N", "Batches that run at once. Default: 1.")]
TraceLevel = Annotated[
    str | None,
    option(
        _TRACE,
        "LEVEL",
        "none (default), application, model, framework, library, system, hardware or full.",
        values=completion.levels,
    ),
]
TraceQueries = Annotated[
    int | None, option(_TRACE, "N", "Queries in the traced pass; in Offline, samples.")
]
TraceScored = Annotated[
    bool, option(_TRACE, None, "Trace the scored pass itself, at its cost.", "--trace-scored")
]
Export = Annotated[
    str | None, option(_TRACE, "URL", "Send the trace to Jaeger or a collector afterwards.")
]
Protocol = Annotated[
    str | None,
    option(
        _TRACE,
        "NAME",
        "otlp-http, otlp-grpc or zipkin. Default: by the port.",
        values=completion.protocols,
    ),
]
Out = Annotated[
    Path | None, option(_OUTPUT, "DIR", "A new run folder. Default: one inside `runs/`.")
]
Json = Annotated[bool, option(_OUTPUT, None, "Print JSON, and nothing else, on stdout.", "--json")]
Timeout = Annotated[
    float | None,
    option(_OUTPUT, "SECONDS", "Give up on a model that does not answer. Default: 300."),
]
LoadTimeout = Annotated[
    float | None,
    option(_OUTPUT, "SECONDS", "The same for downloading, exporting and loading. Default: 1800."),
]
Repeat = Annotated[
    int | None, option(_LOAD, "N", "Time it N times, each in a new process, for `compare`.")
]
FindPeak = Annotated[
    bool, option(_LOAD, None, "Search for Server's highest VALID rate.", "--find-peak")
]
Backends = Annotated[
    list[str] | None,
    option(
        _CONTENDERS,
        "NAME",
        "See `spanbench list`. Repeatable.",
        "--backend",
        values=completion.backends,
    ),
]
Contrast = Annotated[
    list[str] | None,
    option(
        _CONTENDERS,
        "KEY=V1,V2",
        "Values of an option, as in `dtype=float32,bfloat16` or `option.compile=false,true`.",
    ),
]
Rounds = Annotated[
    int | None, option(_CONTENDERS, "N", "Times that each is timed, for 2 s a time. Default: 6.")
]
FailIfSlower = Annotated[
    str | None,
    option(_CONTENDERS, "PERCENT", "Exit with 3 if one is surely slower, by more than this."),
]
FailIfDifferent = Annotated[
    bool,
    option(_CONTENDERS, None, "Exit with 3 if one gives other answers.", "--fail-if-different"),
]
Markdown = Annotated[
    bool, option(_OUTPUT, None, "Print Markdown, for a pull request.", "--markdown")
]


def parse_options(pairs: list[str] | None) -> dict[str, str] | None:
    options = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--option: write '{pair}' as KEY=VALUE")
        options[key.strip()] = value.strip()
    return options or None
