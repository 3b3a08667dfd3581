"""Options that commands share. None means "not given": `RunSettings` holds the defaults."""

from pathlib import Path
from typing import Annotated, Any

import typer

from spanbench.errors import InputError

_MODEL = "Model"
_DATA = "Data"
_LOAD = "Load"
_SERVING = "Serving"
_TRACE = "Trace"
_CONTENDERS = None
"""No panel of their own, so that help shows them first."""
_OUTPUT = "Output and limits"


def _option(panel: str | None, metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A built-in name (see `spanbench list`), a model file or folder, "
        "a .toml manifest, hf:ORG/NAME, or FILE.py:FUNCTION.",
        show_default=False,
    ),
]
Backend = Annotated[
    str | None, _option(_MODEL, "NAME", "See `spanbench list`. Default: what the model implies.")
]
Device = Annotated[str | None, _option(_MODEL, "NAME", "auto (default), cpu, cuda[:N] or xpu[:N].")]
Dtype = Annotated[
    str | None,
    _option(
        _MODEL, "TYPE", "float32, tf32, float16, bfloat16 or float64. Default: the model's own."
    ),
]
Threads = Annotated[
    int | None, _option(_MODEL, "N", "Threads for one batch. Default: cores divided by workers.")
]
Inputs = Annotated[
    list[str] | None,
    _option(
        _MODEL,
        "SPEC",
        "One sample's input: `NAME:SHAPE:DTYPE[:HIGH]`, as in `x:3x224x224:float32`. Repeatable.",
        "--input",
    ),
]
Options = Annotated[
    list[str] | None, _option(_MODEL, "KEY=VALUE", "A backend's option. Repeatable.", "--option")
]
TrustCode = Annotated[
    bool, _option(_MODEL, None, "Load a model whose loading can run code.", "--trust-code")
]
Python = Annotated[
    Path | None, _option(_MODEL, "PATH", "Run the model in this interpreter's environment.")
]
Dataset = Annotated[
    str | None,
    _option(_DATA, "NAME", "See `spanbench list`. Default: the model's, else synthetic."),
]
DataDir = Annotated[Path | None, _option(_DATA, "DIR", "Where the data set's files are.")]
Count = Annotated[int | None, _option(_DATA, "N", "Use the first N items. Never caps queries.")]
Scenario = Annotated[
    str | None, _option(_LOAD, "NAME", "SingleStream (default), MultiStream, Server or Offline.")
]
Mode = Annotated[str | None, _option(_LOAD, "NAME", "performance (default), accuracy or both.")]
Rules = Annotated[str | None, _option(_LOAD, "NAME", "quick (default, 10 s) or mlperf (600 s).")]
Duration = Annotated[float | None, _option(_LOAD, "SECONDS", "The least time to run for.")]
Qps = Annotated[
    float | None,
    _option(
        _LOAD, "RATE", "Server's arrival rate, or Offline's expected rate. Default: calibrated."
    ),
]
MaxLatencyMs = Annotated[
    float | None, _option(_LOAD, "MS", "Server's p99 latency bound. Default: calibrated.")
]
SamplesPerQuery = Annotated[
    int | None, _option(_LOAD, "N", "MultiStream's query size. Default: 8.")
]
UserConf = Annotated[Path | None, _option(_LOAD, "FILE", "LoadGen settings. Flags override it.")]
MaxBatchSize = Annotated[
    int | None, _option(_SERVING, "N", "Default: 8 in Server, 32 in Offline, else the whole query.")
]
MaxBatchDelayMs = Annotated[
    float | None, _option(_SERVING, "MS", "How long Server may wait to fill a batch. Default: 0.")
]
Workers = Annotated[int | None, _option(_SERVING, "N", "Batches that run at once. Default: 1.")]
TraceLevel = Annotated[
    str | None,
    _option(_TRACE, "LEVEL", "none (default), application, model, framework, library or full."),
]
TraceQueries = Annotated[
    int | None, _option(_TRACE, "N", "Queries in the traced pass; in Offline, samples.")
]
TraceScored = Annotated[
    bool, _option(_TRACE, None, "Trace the scored pass itself, at its cost.", "--trace-scored")
]
Export = Annotated[
    str | None, _option(_TRACE, "URL", "Send the trace to Jaeger or a collector afterwards.")
]
Protocol = Annotated[
    str | None, _option(_TRACE, "NAME", "otlp-http, otlp-grpc or zipkin. Default: by the port.")
]
Out = Annotated[
    Path | None, _option(_OUTPUT, "DIR", "A new run folder. Default: one inside `runs/`.")
]
Json = Annotated[bool, _option(_OUTPUT, None, "Print JSON, and nothing else, on stdout.", "--json")]
Timeout = Annotated[
    float | None,
    _option(_OUTPUT, "SECONDS", "Give up on a model that does not answer. Default: 300."),
]
LoadTimeout = Annotated[
    float | None,
    _option(_OUTPUT, "SECONDS", "The same for downloading, exporting and loading. Default: 1800."),
]
Repeat = Annotated[
    int | None, _option(_LOAD, "N", "Time it N times, each in a new process, for `compare`.")
]
FindPeak = Annotated[
    bool, _option(_LOAD, None, "Search for Server's highest VALID rate.", "--find-peak")
]
Backends = Annotated[
    list[str] | None, _option(_CONTENDERS, "NAME", "See `spanbench list`. Repeatable.", "--backend")
]
Contrast = Annotated[
    list[str] | None,
    _option(
        _CONTENDERS,
        "KEY=V1,V2",
        "Values of an option, as in `dtype=float32,bfloat16` or `option.compile=false,true`.",
    ),
]
Rounds = Annotated[
    int | None, _option(_CONTENDERS, "N", "Times that each is timed, for 2 s a time. Default: 6.")
]
FailIfSlower = Annotated[
    str | None,
    _option(_CONTENDERS, "PERCENT", "Exit with 3 if one is surely slower, by more than this."),
]
Markdown = Annotated[
    bool, _option(_OUTPUT, None, "Print Markdown, for a pull request.", "--markdown")
]


def parse_options(pairs: list[str] | None) -> dict[str, str] | None:
    options = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--option: write '{pair}' as KEY=VALUE")
        options[key.strip()] = value.strip()
    return options or None
