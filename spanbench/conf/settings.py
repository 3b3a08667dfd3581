"""The options of a run, checked before any work starts."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from spanbench.conf.choices import Dtype, Mode, Rules, Scenario, TraceLevel
from spanbench.conf.inputs import InputSpec, parse_input
from spanbench.conf.paths import user_path
from spanbench.conf.validation import Checked, first_problem, from_text
from spanbench.errors import InputError

Count = Annotated[int, Field(gt=0, le=10**9)]
Amount = Annotated[float, Field(gt=0, le=10**9)]
Input = Annotated[InputSpec, PlainValidator(from_text(parse_input))]
UserPath = Annotated[Path, AfterValidator(from_text(user_path))]
MAX_REPEATS = 1000
_FLAGS = {"model": "MODEL", "inputs": "--input", "options": "--option"}


def _parse_device(text: str) -> str:
    device = text.strip().lower()
    if not re.fullmatch(r"auto|cpu|(cuda|xpu)(:[0-9]{1,3})?", device):
        raise InputError(f"unknown device '{text}'; choose from auto, cpu, cuda[:N], xpu[:N]")
    return device


class RunSettings(Checked):
    """None means that the model, the rules or calibration decide."""

    model: str
    backend: Annotated[str, BeforeValidator(from_text(str.lower))] | None = None
    device: Annotated[str, BeforeValidator(from_text(_parse_device))] = "auto"
    scenario: Annotated[Scenario, BeforeValidator(from_text(Scenario.parse))] = (
        Scenario.SINGLE_STREAM
    )
    mode: Annotated[Mode, BeforeValidator(from_text(Mode.parse))] = Mode.PERFORMANCE
    dataset: Annotated[str, BeforeValidator(from_text(str.lower))] | None = None
    data_dir: UserPath | None = None
    count: Count | None = None
    inputs: tuple[Input, ...] = ()
    rules: Annotated[Rules, BeforeValidator(from_text(Rules.parse))] = Rules.QUICK
    duration: Amount | None = None
    qps: Amount | None = None
    max_latency_ms: Amount | None = None
    samples_per_query: Count | None = None
    user_conf: UserPath | None = None
    max_batch_size: Count | None = None
    max_batch_delay_ms: Annotated[float, Field(ge=0, le=60_000)] = 0
    workers: Annotated[int, Field(gt=0, le=256)] = 1
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    dtype: Annotated[Dtype, BeforeValidator(from_text(Dtype.parse))] | None = None
    options: dict[str, str] = Field(default_factory=dict)
    trust_code: bool = False
    python: UserPath | None = None
    trace_level: Annotated[TraceLevel, BeforeValidator(from_text(TraceLevel.parse))] = (
        TraceLevel.NONE
    )
    trace_queries: Count | None = None
    trace_scored: bool = False
    timeout: Amount = 300
    load_timeout: Amount = 1800
    out: UserPath | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.trace_level is TraceLevel.NONE and (self.trace_scored or self.trace_queries):
            flag = "--trace-scored" if self.trace_scored else "--trace-queries"
            raise ValueError(f"{flag} needs a --trace-level, such as framework")
        if self.trace_scored and self.mode is Mode.ACCURACY:
            raise ValueError("--trace-scored traces the performance pass; use --mode both")
        if self.trace_scored and self.trace_queries:
            raise ValueError("--trace-queries bounds the separate traced pass; drop --trace-scored")
        return self


def flag_for(field: str) -> str:
    return _FLAGS.get(field, "--" + field.replace("_", "-"))


def check_settings(**given: Any) -> RunSettings:
    """Build settings from what the user gave; None or False is an option left out."""
    try:
        return RunSettings(
            **{
                name: value
                for name, value in given.items()
                if value is not None and value is not False
            }
        )
    except ValidationError as error:
        field, problem = first_problem(error, RunSettings.model_fields)
        flag = f"{flag_for(field.partition('.')[0])}: " if field else ""
        raise InputError(flag + problem) from None


def check_count(flag: str, count: object) -> int:
    """For `--repeat` and `--rounds`, which say how many runs there are and are no part of one."""
    if type(count) is not int or not 1 <= count <= MAX_REPEATS:
        raise InputError(f"{flag}: should be a whole number from 1 to {MAX_REPEATS}, not {count!r}")
    return count
