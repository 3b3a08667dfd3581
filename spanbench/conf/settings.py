"""The table of settings.

Each setting is declared here once. The commands' flags, the keywords of `spanbench.run`, the keys
of `--vary` and of sweep files, and `config` in `result.json` are all made from this table.
"""

import re
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any

from spanbench.conf.choices import Dtype, Mode, Quantize, Rules, Scenario, TraceLevel
from spanbench.conf.declaration import (
    LOADGEN_COMMANDS,
    Declared,
    Role,
    SettingSource,
    SettingValues,
    StrPath,
    only_given,
)
from spanbench.conf.inputs import InputSpec, parse_constant, parse_input
from spanbench.conf.paths import built_in_manifests
from spanbench.conf.registry import registered
from spanbench.conf.user_conf import field_for
from spanbench.errors import InputError, unknown_name

# The headings of `--help`, in their order.
MODEL, DATA, LOAD, SERVING, TRACE, OUTPUT = HELP_GROUPS = (
    "Model",
    "Data",
    "Load",
    "Serving",
    "Trace",
    "Output and timeouts",
)

DEFAULT_CALIBRATION_COUNT = 32
_POSITIVE = {"gt": 0, "le": 10**9}
_BATCHING_SCENARIOS = (
    Scenario.OFFLINE,
    Scenario.SERVER,
    Scenario.MULTI_STREAM,
    Scenario.CONCURRENT,
)
_QUEUED_SCENARIOS = (Scenario.SERVER, Scenario.CONCURRENT)


def _parse_device(text: str) -> str:
    device = text.strip().lower()
    if not re.fullmatch(r"auto|cpu|(cuda|xpu)(:[0-9]{1,3})?", device):
        raise InputError(f"unknown device '{text}'; choose from auto, cpu, cuda[:N], xpu[:N]")
    return device


class RunSettings(SettingValues):
    """The settings of a run. A value of None is left to the model, the rules or calibration.

    The order is that of `spanbench.run`'s keywords, which is public, so a new setting goes last.
    """

    model: Declared[str, StrPath | Callable[..., Any]] = Declared(
        help="A built-in name (see `spanbench list`), a model file or folder, a .toml manifest, "
        "hf:ORG/NAME, FILE.py:FUNCTION, or a server's URL.",
        flag="MODEL",
        completions=built_in_manifests,
        roles=Role.CHANGES_WORKLOAD,
    )
    _: KW_ONLY
    backend: Declared[str | None, str] = Declared(
        default=None,
        help="The framework that runs the model; see `spanbench list`.",
        default_help="the one that the model implies",
        group=MODEL,
        metavar="NAME",
        completions=lambda: registered("backend"),
        parse=str.lower,
        roles=Role.IN_MANIFEST | Role.HEADLINE | Role.REPLAYED_AS_RESOLVED,
    )
    device: Declared[str, str] = Declared(
        default="auto",
        help="Where the model runs: auto, cpu, cuda[:N] or xpu[:N].",
        group=MODEL,
        metavar="NAME",
        completions=lambda: ("auto", "cpu", "cuda", "xpu"),
        parse=_parse_device,
        unfair_if_unequal="they ran on different devices, {}",
        roles=Role.IN_MANIFEST | Role.HEADLINE | Role.REPLAYED_AS_RESOLVED,
    )
    dtype: Declared[Dtype | None, str] = Declared(
        default=None,
        help="The precision to compute in.",
        default_help="the model's own",
        group=MODEL,
        metavar="TYPE",
        default_depends_on=("quantize",),
        unfair_if_unequal="they computed in different precisions, {}",
        roles=Role.IN_MANIFEST | Role.HEADLINE,
    )
    threads: Declared[int | None, int] = Declared(
        default=None,
        help="The number of threads that work on one batch.",
        default_help="the cores divided by the workers",
        group=MODEL,
        metavar="N",
        limits={"gt": 0, "le": 1024},
        default_depends_on=("workers",),
        unfair_if_unequal="they had different numbers of threads, {}",
        roles=Role.IN_MANIFEST | Role.HEADLINE | Role.REPLAYED_AS_RESOLVED,
    )
    inputs: Declared[tuple[InputSpec, ...], str | Sequence[str]] = Declared(
        default=(),
        help="One input of one sample, as `NAME:SHAPE:DTYPE[:HIGH|:=VALUE]`; for example "
        "`x:3x224x224:float32`. `B` marks a batch axis that is not first, as in `10xBx8`.",
        group=MODEL,
        metavar="SPEC",
        flag="--input",
        parse=parse_input,
        roles=Role.IN_MANIFEST | Role.NOT_VARIED,
    )
    options: Declared[dict[str, str], Mapping[str, object]] = Declared(
        default={},
        help="An option of the backend or the model.",
        group=MODEL,
        metavar="KEY=VALUE",
        flag="--option",
        roles=Role.IN_MANIFEST | Role.NOT_VARIED,
    )
    trust_code: Declared[bool, bool] = Declared(
        default=False,
        help="Load a model even if loading it can run code.",
        group=MODEL,
        roles=Role.NOT_VARIED | Role.NO_EFFECT_ON_RESULTS | Role.NOT_COMPARED,
    )
    python: Declared[Path | None, StrPath] = Declared(
        default=None,
        help="Run the model in the environment of this Python interpreter.",
        group=MODEL,
        metavar="PATH",
    )
    dataset: Declared[str | None, str | Sized] = Declared(
        default=None,
        help="The data set; see `spanbench list`.",
        default_help="the model's own, or else synthetic",
        group=DATA,
        metavar="NAME",
        completions=lambda: registered("dataset"),
        parse=str.lower,
        roles=Role.IN_MANIFEST
        | Role.CHANGES_SAMPLES
        | Role.CHANGES_WORKLOAD
        | Role.HEADLINE
        | Role.REPLAYED_AS_RESOLVED,
    )
    data_dir: Declared[Path | None, StrPath] = Declared(
        default=None,
        help="Where the data set's files are.",
        group=DATA,
        metavar="DIR",
        roles=Role.IN_MANIFEST
        | Role.INPUT_PATH
        | Role.CHANGES_SAMPLES
        | Role.CHANGES_WORKLOAD
        | Role.NOT_COMPARED,
    )
    count: Declared[int | None, int] = Declared(
        default=None,
        help="Use only the first N items of the data set. This does not limit the queries.",
        group=DATA,
        metavar="N",
        limits=_POSITIVE,
        roles=Role.IN_MANIFEST | Role.CHANGES_SAMPLES | Role.CHANGES_WORKLOAD,
    )
    scenario: Declared[Scenario, str] = Declared(
        default=Scenario.SINGLE_STREAM,
        help="How LoadGen sends queries.",
        group=LOAD,
        metavar="NAME",
        commands=LOADGEN_COMMANDS,
        roles=Role.IN_MANIFEST | Role.SAME_FOR_CONTENDERS | Role.CHANGES_WORKLOAD | Role.HEADLINE,
    )
    mode: Declared[Mode, str] = Declared(
        default=Mode.PERFORMANCE,
        help="What to measure.",
        group=LOAD,
        metavar="NAME",
        commands=LOADGEN_COMMANDS,
        roles=Role.SAME_FOR_CONTENDERS,
    )
    rules: Declared[Rules, str] = Declared(
        default=Rules.QUICK,
        help="The rules to run under: quick takes 10 seconds, and mlperf takes 600.",
        group=LOAD,
        metavar="NAME",
        commands=LOADGEN_COMMANDS,
    )
    duration: Declared[float | None, float] = Declared(
        default=None,
        help="Run for at least this long.",
        default_help="what the rules say",
        group=LOAD,
        metavar="SECONDS",
        commands=LOADGEN_COMMANDS,
        limits=_POSITIVE,
        loadgen_key="min_duration",
        loadgen_scale=1000,
    )
    qps: Declared[float | None, float] = Declared(
        default=None,
        help="Queries a second: the arrival rate in Server, or the expected rate in Offline.",
        default_help="calibrated",
        group=LOAD,
        metavar="RATE",
        commands=LOADGEN_COMMANDS,
        limits=_POSITIVE,
        scenarios=(Scenario.SERVER, Scenario.OFFLINE),
        loadgen_key="target_qps",
        vary_aliases=("rate",),
        roles=Role.IN_MANIFEST | Role.IMPLIES_SCENARIO | Role.HEADLINE,
    )
    max_latency_ms: Declared[float | None, float] = Declared(
        default=None,
        help="The bound on the p99 latency in Server or Concurrent.",
        default_help="calibrated in Server",
        group=LOAD,
        metavar="MS",
        commands=LOADGEN_COMMANDS,
        limits=_POSITIVE,
        scenarios=_QUEUED_SCENARIOS,
        loadgen_key="target_latency",
        loadgen_scale=1_000_000,
        roles=Role.IN_MANIFEST | Role.HEADLINE,
    )
    samples_per_query: Declared[int | None, int] = Declared(
        default=None,
        help="The number of samples in a MultiStream query.",
        default_help="8",
        group=LOAD,
        metavar="N",
        commands=LOADGEN_COMMANDS,
        limits=_POSITIVE,
        scenarios=(Scenario.MULTI_STREAM,),
        loadgen_key="samples_per_query",
        roles=Role.IN_MANIFEST | Role.REPLAYED_AS_RESOLVED,
    )
    user_conf: Declared[Path | None, StrPath] = Declared(
        default=None,
        help="A file of LoadGen settings. Flags override it.",
        group=LOAD,
        metavar="FILE",
        commands=LOADGEN_COMMANDS,
        roles=Role.INPUT_PATH | Role.NOT_COMPARED | Role.NOT_REPLAYED,
    )
    repeat: Declared[int | None, int] = Declared(
        default=None,
        help="Time the model N times, each in a new process, so that `compare` can judge the run.",
        group=LOAD,
        metavar="N",
        commands=("run",),
        limits={"gt": 0, "le": 1000},
        roles=Role.NOT_STORED | Role.NOT_COMPARED | Role.NOT_REPLAYED,
    )
    find_peak: Declared[bool, bool] = Declared(
        default=False,
        help="Search for the highest rate that is VALID in Server.",
        group=LOAD,
        commands=LOADGEN_COMMANDS,
        roles=Role.NOT_STORED | Role.NOT_VARIED | Role.NOT_REPLAYED | Role.HEADLINE,
    )
    max_batch_size: Declared[int | None, int] = Declared(
        default=None,
        help="The most samples that the model is given in one call.",
        default_help="8 in Server and Concurrent, 32 in Offline, and in MultiStream one worker's "
        "share of a query",
        group=SERVING,
        metavar="N",
        commands=LOADGEN_COMMANDS,
        limits=_POSITIVE,
        scenarios=_BATCHING_SCENARIOS,
        default_depends_on=("workers", "samples_per_query"),
        unfair_if_unequal="their largest batches differ, {}",
        roles=Role.IN_MANIFEST | Role.REPLAYED_AS_RESOLVED,
    )
    max_batch_delay_ms: Declared[float, float] = Declared(
        default=0,
        help="How long Server may hold a query to fill its batch.",
        group=SERVING,
        metavar="MS",
        commands=LOADGEN_COMMANDS,
        limits={"ge": 0, "le": 60_000},
        scenarios=_QUEUED_SCENARIOS,
        roles=Role.IN_MANIFEST | Role.IMPLIES_SCENARIO,
    )
    workers: Declared[int, int] = Declared(
        default=1,
        help="The number of batches that run at once.",
        group=SERVING,
        metavar="N",
        commands=LOADGEN_COMMANDS,
        limits={"gt": 0, "le": 256},
        scenarios=_BATCHING_SCENARIOS,
        roles=Role.IN_MANIFEST,
    )
    trace_level: Declared[TraceLevel, str] = Declared(
        default=TraceLevel.NONE,
        help="How much to trace. Each level includes those before it.",
        group=TRACE,
        metavar="LEVEL",
        roles=Role.NOT_COMPARED | Role.NOT_REPLAYED,
    )
    trace_queries: Declared[int | None, int] = Declared(
        default=None,
        help="The number of queries in the traced pass, or of samples in Offline.",
        group=TRACE,
        metavar="N",
        commands=LOADGEN_COMMANDS,
        limits=_POSITIVE,
        roles=Role.NOT_COMPARED | Role.NOT_REPLAYED,
    )
    trace_scored: Declared[bool, bool] = Declared(
        default=False,
        help="Trace the scored pass itself. Its score then includes the overhead of tracing.",
        group=TRACE,
        commands=LOADGEN_COMMANDS,
        roles=Role.NOT_REPLAYED,
    )
    out: Declared[Path | None, StrPath] = Declared(
        default=None,
        help="The folder to write, which must be new or empty.",
        default_help="a new one inside `runs/`",
        group=OUTPUT,
        metavar="DIR",
        roles=Role.NOT_VARIED | Role.NOT_COMPARED | Role.NOT_REPLAYED,
    )
    timeout: Declared[float, float] = Declared(
        default=300,
        help="Give up if the model takes this long to answer one batch, or a server one request.",
        group=OUTPUT,
        metavar="SECONDS",
        limits=_POSITIVE,
        roles=Role.NO_EFFECT_ON_RESULTS | Role.NOT_COMPARED,
    )
    load_timeout: Declared[float, float] = Declared(
        default=1800,
        help="Give up if downloading, exporting or loading makes no progress for this long.",
        group=OUTPUT,
        metavar="SECONDS",
        limits=_POSITIVE,
        roles=Role.NO_EFFECT_ON_RESULTS | Role.NOT_COMPARED,
    )
    progress: Declared[bool, bool] = Declared(
        default=False,
        help="Show progress on stderr, as the commands always do.",
        commands=(),
        roles=Role.NOT_STORED,
    )
    constants: Declared[dict[str, str], Mapping[str, object]] = Declared(
        default={},
        help="An input with no batch axis, which every call gets as it is. The value is JSON or a "
        ".npy file.",
        group=MODEL,
        metavar="NAME=VALUE",
        flag="--constant",
        parse=parse_constant,
        roles=Role.IN_MANIFEST | Role.NOT_VARIED | Role.CHANGES_WORKLOAD,
    )
    unbatched: Declared[bool, bool] = Declared(
        default=False,
        help="The model takes one sample, with no batch axis on any input.",
        group=MODEL,
        roles=Role.IN_MANIFEST | Role.NOT_VARIED,
    )
    max_duration: Declared[float | None, float] = Declared(
        default=None,
        help="End each pass after about this long. If that is too little, the run is INVALID.",
        group=LOAD,
        metavar="SECONDS",
        commands=LOADGEN_COMMANDS,
        limits=_POSITIVE,
        roles=Role.NOT_COMPARED,
    )
    concurrency: Declared[int | None, int] = Declared(
        default=None,
        help="The number of requests that Concurrent keeps in flight.",
        default_help="1",
        group=LOAD,
        metavar="N",
        commands=LOADGEN_COMMANDS,
        limits={"gt": 0, "le": 20_000},
        scenarios=(Scenario.CONCURRENT,),
        vary_aliases=("users",),
        roles=Role.IN_MANIFEST | Role.IMPLIES_SCENARIO | Role.HEADLINE | Role.CHANGES_WORKLOAD,
    )
    max_ttft_ms: Declared[float | None, float] = Declared(
        default=None,
        help="The bound on the p99 time to the first token.",
        group=LOAD,
        metavar="MS",
        commands=LOADGEN_COMMANDS,
        limits=_POSITIVE,
        scenarios=_QUEUED_SCENARIOS,
        roles=Role.HEADLINE,
    )
    max_tpot_ms: Declared[float | None, float] = Declared(
        default=None,
        help="The bound on the p99 time for each token after the first.",
        group=LOAD,
        metavar="MS",
        commands=LOADGEN_COMMANDS,
        limits=_POSITIVE,
        scenarios=_QUEUED_SCENARIOS,
        roles=Role.HEADLINE,
    )
    input_tokens: Declared[int | None, int] = Declared(
        default=None,
        help="The length of each synthetic prompt.",
        default_help="128",
        group=DATA,
        metavar="N",
        limits={"gt": 0, "le": 2_000_000},
        roles=Role.CHANGES_SAMPLES | Role.CHANGES_WORKLOAD,
    )
    output_tokens: Declared[int | None, int] = Declared(
        default=None,
        help="Generate exactly this many tokens for each prompt, even past an end token.",
        group=DATA,
        metavar="N",
        limits={"ge": 2, "le": 1_000_000},
        roles=Role.CHANGES_WORKLOAD,
    )
    shared_prefix_tokens: Declared[int | None, int] = Declared(
        default=None,
        help="Start every synthetic prompt with the same N tokens, which a server may cache.",
        group=DATA,
        metavar="N",
        limits={"ge": 0, "le": 2_000_000},
        roles=Role.CHANGES_SAMPLES | Role.CHANGES_WORKLOAD,
    )
    tokenizer: Declared[str | None, StrPath] = Declared(
        default=None,
        help="The model's tokenizer: a hub repository, a folder or a `tokenizer.json`.",
        default_help="the model's own",
        group=DATA,
        metavar="NAME",
        roles=Role.CHANGES_SAMPLES | Role.NOT_COMPARED,
    )
    quantize: Declared[Quantize, str] = Declared(
        default=Quantize.NONE,
        help="Convert the model to 8-bit integers first.",
        group=MODEL,
        metavar="MODE",
        roles=Role.IN_MANIFEST | Role.HEADLINE,
    )
    calibration_dir: Declared[Path | None, StrPath] = Declared(
        default=None,
        help="Other data, in the format of `--data-dir`, that calibrates int8-static.",
        default_help="items that are held out of the data set",
        group=DATA,
        metavar="DIR",
        roles=Role.IN_MANIFEST | Role.INPUT_PATH | Role.NOT_COMPARED,
    )
    calibration_count: Declared[int | None, int] = Declared(
        default=None,
        help="The number of items that calibrate int8-static. With no `--calibration-dir` they are "
        "held out of the data set, whatever `--quantize` is.",
        default_help=f"{DEFAULT_CALIBRATION_COUNT} for int8-static",
        group=DATA,
        metavar="N",
        limits=_POSITIVE,
        roles=Role.IN_MANIFEST | Role.CHANGES_SAMPLES | Role.REPLAYED_AS_RESOLVED,
    )

    def loadgen_fields(self) -> dict[str, str]:
        """Map each setting that LoadGen heeds in this scenario to its field of `TestSettings`."""
        scenario = self.scenario.in_loadgen
        return {
            name: field_for(declared.loadgen_key, scenario)
            for name, declared in SETTINGS.items()
            if declared.loadgen_key and {self.scenario, scenario} <= set(declared.scenarios)
        }

    def loadgen_values(self, source: SettingSource) -> dict[str, Any]:
        """Return the fields of `TestSettings` that the values from `source` set, in its units."""
        values = {}
        for name, field in self.loadgen_fields().items():
            if self.source_of(name) == source:
                value, scale = getattr(self, name), SETTINGS[name].loadgen_scale
                values[field] = max(1, round(value * scale)) if scale else value
        return values


SETTINGS = RunSettings.declarations
"""Each setting's declaration, by name."""
LOADGEN_FIELDS_WITH_FLAGS = {
    field_for(declared.loadgen_key, scenario)
    for declared in SETTINGS.values()
    if declared.loadgen_key
    for scenario in declared.scenarios
    if scenario is not Scenario.CONCURRENT
}
"""The fields of LoadGen's `TestSettings` that `config` also stores under a setting's name."""


def names_with(role: Role) -> list[str]:
    return [name for name, declared in SETTINGS.items() if role in declared.roles]


def settings_of(command: str) -> dict[str, Declared[Any, Any]]:
    """Return the declarations of the settings that a command takes."""
    return {name: each for name, each in SETTINGS.items() if command in each.commands}


def flag_for(name: str) -> str:
    """Return the flag of a setting, or of any other option of a command."""
    return SETTINGS[name].flag if name in SETTINGS else "--" + name.replace("_", "-")


def check_settings(command: str = "run", /, **given: Any) -> RunSettings:
    """Check what the user gave to a command. None or False stands for a flag that was left out."""
    given, known = only_given(given), settings_of(command)
    for name in given:
        if name in SETTINGS and name not in known:
            raise InputError(f"{flag_for(name)} is not an option of {command}")
        if name not in known:
            raise InputError(unknown_name("setting", name, known))
    settings = RunSettings(**given)
    _check_tracing(settings)
    if settings.concurrency and not settings.is_given("scenario"):
        settings = settings.resolved("flag", scenario=Scenario.CONCURRENT)
    if settings.max_duration and settings.max_duration < (settings.duration or 0):
        raise InputError("--max-duration is under --duration; raise it, or leave --duration out")
    return settings


def _check_tracing(settings: RunSettings) -> None:
    scored, queries = settings.trace_scored, settings.trace_queries
    if settings.trace_level is TraceLevel.NONE and (scored or queries):
        flag = "--trace-scored" if scored else "--trace-queries"
        raise InputError(f"{flag} needs a --trace-level, such as framework")
    if scored and settings.mode is Mode.ACCURACY:
        raise InputError("--trace-scored traces the performance pass; use --mode both")
    if scored and queries:
        raise InputError("--trace-queries limits the separate traced pass; drop --trace-scored")
