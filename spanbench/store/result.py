"""Define the schema of `result.json`. A part that did not run, or was not measured, is null."""

import re
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, JsonValue, model_validator

from spanbench.store.output_checks import OutputChecks
from spanbench.store.roof import Roof
from spanbench.store.trace_result import Trace
from spanbench.tracer.operators import TraceTraits

FORMAT_VERSION = 1
USER_SOURCES = ("flag", "user.conf")
CHOSEN_SOURCES = (*USER_SOURCES, "manifest")

Status = Literal["ok", "invalid", "failed", "interrupted"]
ValidityRule = Literal[
    "minimum_duration",
    "ended_early",
    "latency_bound",
    "token_bound",
    "early_stopping",
    "loadgen_error",
    "failed_requests",
]
_RULE_OF_OLD_REASON: dict[str, ValidityRule] = {
    "minimum duration": "minimum_duration",
    "too short": "minimum_duration",
    "ended early": "ended_early",
    "latency bound": "latency_bound",
    "time to first token": "token_bound",
    "time per output token": "token_bound",
    "early stopping": "early_stopping",
}
"""Before results had `failed_rules`, each reason began with one of these and a colon."""


class Setting(BaseModel):
    value: JsonValue
    source: str
    """The value came from: flag, user.conf, manifest, model, rules, calibration, search or
    default."""

    @property
    def by_user(self) -> bool:
        return self.source in USER_SOURCES

    @property
    def is_chosen(self) -> bool:
        """The user or the model's manifest gave the value."""
        return self.source in CHOSEN_SOURCES


class Environment(BaseModel):
    host: str
    os: str
    cpu: str
    cpu_count: int | None
    """The CPU count and the memory are unknown for an imported trace."""
    memory_bytes: int | None
    gpu: str | None = None
    gpu_driver: str | None = None
    """This is the version of the GPU's driver, such as `580.65.06 (CUDA 13.0)`."""
    threads: int | None = None
    versions: dict[str, str]
    model_fingerprint: str | None = None
    data_fingerprint: str | None = None
    node: str | None = None
    """This names the Ray node that made the run, if one did."""


class Tokens(BaseModel):
    """These are the figures of a model that generates text. Offline has no times."""

    per_second: float
    first_token_ns: dict[str, int] | None = None
    per_output_token_ns: dict[str, int] | None = None
    chunk_gap_ns: dict[str, int] | None = None
    """This is the time between two chunks of a streamed answer. A chunk can hold several tokens."""
    counted_by: Literal["model", "server", "tokenizer", "chunks"] = "model"
    mean_input: float | None = None
    mean_output: float | None = None
    mean_cached: float | None = None
    """The server took this many of a prompt's tokens from its cache. None if it does not say."""


class Client(BaseModel):
    """This says how well our HTTP client kept up with the load on a served model."""

    lag_ns: dict[str, int]
    """This is how long the client took to get to work that was due."""
    busy_share: float
    """This is the share of the pass for which the client's thread was computing."""
    was_the_limit: bool


class Performance(BaseModel):
    valid: bool
    reasons: list[str]
    failed_rules: list[ValidityRule] = Field(default_factory=list)
    """This names the rule behind each of the reasons, for programs to read."""
    departures: list[str]
    """These are the ways in which the run departed from MLPerf's rules."""
    metric: str
    """This is the key, in LoadGen's detail log, of the figure that MLPerf reports."""
    value: float | None
    unit: str
    samples_per_second: float
    latency_ns: dict[str, int]
    peak_qps: float | None = None
    queries: int
    samples: int
    duration_s: float
    mean_batch_size: float
    load_s: float
    peak_memory_bytes: int
    planned_memory_bytes: int | None = None
    """This much was reserved for activations, if the backend plans its memory at export."""
    compilations: int | None = None
    """This counts compilations inside the timed window. It is None if there is no compiler."""
    competing_cores: float | None = None
    """Other processes used this many cores. It is None unless that could slow the pass."""
    traced: bool
    tokens: Tokens | None = None
    errors: dict[str, int] = Field(default_factory=dict)
    """This counts a served model's failed requests by cause. No other figure includes them."""
    goodput_per_second: float | None = None
    """This is the rate of requests that succeeded within every bound, or None in a scenario
    that has no bounds."""
    client: Client | None = None

    @model_validator(mode="after")
    def _name_the_rules_of_an_old_result(self) -> Self:
        if "failed_rules" not in self.model_fields_set:
            openings = (reason.partition(":")[0] for reason in self.reasons)
            self.failed_rules = [_RULE_OF_OLD_REASON.get(o, "loadgen_error") for o in openings]
        return self


class Target(BaseModel):
    metric: str
    minimum: float
    met: bool


def lower_is_better(metric: str) -> bool:
    """Return whether a metric's name shows that it counts errors."""
    return bool(re.search(r"(^|_)(errors?|loss|[wc]er|mae|r?mse|perplexity)($|_)", metric, re.I))


class Accuracy(BaseModel):
    samples: int
    metrics: dict[str, float]
    subset: bool
    target: Target | None = None


class Result(BaseModel):
    format_version: int = FORMAT_VERSION
    status: Status
    error: str | None = None
    started_at: str
    notes: list[str] = Field(default_factory=list)
    config: dict[str, Setting]
    environment: Environment
    performance: Performance | None = None
    accuracy: Accuracy | None = None
    trace: Trace | None = None
    output_checks: OutputChecks | None = None
    trace_traits: TraceTraits | None = None
    """The backend declared this about its traces. Read it with `store.traits.trace_traits`."""
    roof: Roof | None = None
    """These are the machine's limits. Only a run whose trace has operators' costs has them."""


def setting(result: Result, name: str) -> Any:
    """Return a setting's value, or None if the run lacks it, as an imported trace may."""
    return result.config[name].value if name in result.config else None


def has_latencies(result: Result) -> bool:
    """Return whether the run measured latencies that mean something.

    In Offline, a sample's latency only reflects its position in the single query.
    """
    return result.performance is not None and setting(result, "scenario") != "Offline"


def is_served(result: Result) -> bool:
    """Return whether the model was behind a server, so that the run measured only our client."""
    return "url" in (setting(result, "source") or {})
