"""Reads LoadGen's `user.conf`, and reports any line that is wrong or has no effect.

LoadGen's own reader silently drops `key=7`, misspelt keys and a first line behind a byte-order
mark, and reads `0.5` as 0. LoadGen is therefore never given the file. The values are set on its
`TestSettings` instead.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal

from spanbench.conf.choices import Scenario
from spanbench.conf.text_files import read_text
from spanbench.errors import InputError, unknown_name

Value = bool | int | float
_Unit = Literal["count", "positive count", "switch", "rate", "ms as ns", "percent"]
_MAX_COUNT = 2**64 - 1
_MAX_MS = 10**12
_NUMBER = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class _Key:
    unit: _Unit
    fields: dict[Scenario, str]
    """The `TestSettings` field that the key sets, in each scenario where it has a meaning."""


def _everywhere(unit: _Unit, field: str) -> _Key:
    return _Key(unit, dict.fromkeys(Scenario, field))


_KEYS = {
    "target_qps": _Key(
        "rate", {Scenario.SERVER: "server_target_qps", Scenario.OFFLINE: "offline_expected_qps"}
    ),
    "target_latency": _Key(
        "ms as ns",
        {
            Scenario.SINGLE_STREAM: "single_stream_expected_latency_ns",
            Scenario.MULTI_STREAM: "multi_stream_expected_latency_ns",
            Scenario.SERVER: "server_target_latency_ns",
        },
    ),
    "target_latency_percentile": _Key(
        "percent",
        {
            Scenario.SINGLE_STREAM: "single_stream_target_latency_percentile",
            Scenario.MULTI_STREAM: "multi_stream_target_latency_percentile",
            Scenario.SERVER: "server_target_latency_percentile",
        },
    ),
    "samples_per_query": _Key(
        "positive count", {Scenario.MULTI_STREAM: "multi_stream_samples_per_query"}
    ),
    "coalesce_queries": _Key("switch", {Scenario.SERVER: "server_coalesce_queries"}),
    "max_async_queries": _Key("count", {Scenario.SERVER: "server_max_async_queries"}),
    "ttft_latency": _Key("ms as ns", {Scenario.SERVER: "ttft_latency"}),
    "tpot_latency": _Key("ms as ns", {Scenario.SERVER: "tpot_latency"}),
    "min_duration": _everywhere("count", "min_duration_ms"),
    "max_duration": _everywhere("count", "max_duration_ms"),
    # LoadGen never reads this key, but it is in MLCommons' mlperf.conf, which people copy.
    "target_duration": _Key("count", {}),
    **{
        name: _everywhere("count", name)
        for name in (
            "min_query_count",
            "max_query_count",
            "performance_sample_count_override",
            "accuracy_sample_count_override",
            "performance_issue_same_index",
            "qsl_rng_seed",
            "sample_index_rng_seed",
            "schedule_rng_seed",
            "test05_qsl_rng_seed",
            "test05_sample_index_rng_seed",
            "test05_schedule_rng_seed",
            "accuracy_log_rng_seed",
            "accuracy_log_sampling_target",
            "token_latency_scaling_factor",
        )
    },
    **{
        name: _everywhere("switch", name)
        for name in (
            "performance_issue_unique",
            "performance_issue_same",
            "sample_concatenate_permutation",
            "print_timestamps",
            "use_token_latencies",
            "infer_token_latencies",
        )
    },
}
_IGNORED_BY_LOADGEN = ((Scenario.OFFLINE, "max_query_count"), (Scenario.OFFLINE, "max_duration"))


@dataclass(frozen=True)
class _Line:
    number: int
    model: str
    scenario: Scenario | None
    key: str
    value: Value | None
    """None stands for a latency of 0, with which MLPerf's rules switch a bound off."""


@dataclass(frozen=True)
class UserConf:
    path: Path
    lines: tuple[_Line, ...]

    def settings(self, model: str, scenario: Scenario) -> dict[str, Value]:
        """Return the `TestSettings` fields that the file sets for this run."""
        matching = [line for line in self.lines if _applies(line, model, scenario)]
        # As in LoadGen, naming the scenario outranks naming the model, and a later line wins a tie.
        matching.sort(key=lambda line: (line.scenario is not None, line.model != "*"))
        settings = {}
        for line in {line.key: line for line in matching}.values():
            if line.value is None and line.key != "target_latency":
                raise InputError(f"{self.path}, line {line.number}: {line.key} must be above 0")
            # Outside Server the latency is only an estimate, and with 0 calibration makes one.
            if line.value is not None or scenario is Scenario.SERVER:
                settings[_KEYS[line.key].fields[scenario]] = 0 if line.value is None else line.value
        return settings

    def notes_on_unused_lines(self, model: str, scenario: Scenario) -> list[str]:
        """Return a note for each kind of line that this run does not use.

        Lines for other models are normal, but are reported because the name may be misspelt.
        """
        notes = [
            f"{self.path}, line {line.number}: {line.key} has no effect in {scenario}"
            for line in self.lines
            if line.model in ("*", model.lower())
            and line.scenario is scenario
            and line.value
            and (not _applies(line, model, scenario) or (scenario, line.key) in _IGNORED_BY_LOADGEN)
        ]
        if others := sorted({line.model for line in self.lines} - {"*", model.lower()}):
            shown = ", ".join(others[:3]) + (" and others" if len(others) > 3 else "")
            notes.append(
                f"{self.path}: lines for {shown} are skipped; this model's name is {model}"
            )
        if not notes and not any(_applies(line, model, scenario) for line in self.lines):
            notes.append(f"{self.path}: no line applies to {model}.{scenario}")
        return notes


def loadgen_fields(scenario: Scenario) -> list[str]:
    """Return every `TestSettings` field that a conf file can set in this scenario."""
    return [key.fields[scenario] for key in _KEYS.values() if scenario in key.fields]


def field_for(key: str, scenario: Scenario) -> str:
    """Return the `TestSettings` field that a key of the file sets in this scenario."""
    return _KEYS[key].fields[scenario]


def conf_text(fields: Mapping[str, Value], scenario: Scenario) -> str:
    """Return lines that set these `TestSettings` fields, in a form that LoadGen can also read."""
    scales = {"ms as ns": Decimal("1e-6"), "percent": Decimal(100)}
    lines = []
    for key, known in _KEYS.items():
        if (value := fields.get(known.fields.get(scenario, ""))) is not None:
            number = Decimal(str(+value)) * scales.get(known.unit, 1)
            lines.append(f"*.{scenario}.{key} = {number.normalize():f}\n")
    return "".join(lines)


def read_user_conf(path: Path) -> UserConf:
    lines = []
    for number, text in enumerate(read_text(path).split("\n"), start=1):
        if setting := text.partition("#")[0].strip():
            try:
                lines.append(_parse_line(number, setting))
            except InputError as problem:
                raise InputError(f"{path}, line {number}: {problem}") from None
    return UserConf(path, tuple(lines))


def _applies(line: _Line, model: str, scenario: Scenario) -> bool:
    return (
        line.model in ("*", model.lower())
        and line.scenario in (None, scenario)
        and scenario in _KEYS[line.key].fields
    )


def _parse_line(number: int, text: str) -> _Line:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"expected MODEL.SCENARIO.KEY = VALUE, found '{text[:60]}'")
    # The name is split from the right, because a model's name may hold dots.
    parts = [part.strip() for part in name.rsplit(".", 2)]
    model, scenario_name, key = ["*"] * (3 - len(parts)) + parts
    key = key.lower()
    if key == "mode":
        raise InputError("the mode is not set in user.conf; remove the line and use --mode")
    if key not in _KEYS:
        raise InputError(unknown_name("key", key, _KEYS))
    scenario = None if scenario_name == "*" else Scenario.parse(scenario_name)
    if scenario and scenario.in_loadgen is not scenario:
        raise InputError(f"LoadGen has no {scenario}; it reads the lines for {scenario.in_loadgen}")
    return _Line(number, model.lower(), scenario, key, _parse_value(key, value.strip()))


def _parse_value(key: str, text: str) -> Value | None:
    unit = _KEYS[key].unit
    if unit == "switch":
        if text.lower() not in ("0", "1", "false", "true"):
            raise InputError(f"{key} takes 0 or 1, not '{text[:60]}'")
        return text.lower() in ("1", "true")
    if len(text) > 60 or not _NUMBER.fullmatch(text):
        raise InputError(
            f"{key} takes one plain number, 0 or more, with no unit or comma, not '{text[:60]}'"
        )
    number = Decimal(text)
    if unit == "percent":
        if not 1 <= number <= Decimal("99.999"):
            raise InputError(f"{key} takes a percentage from 1 to 99.999, such as 99, not {text}")
        return float(number / 100)
    if number > (_MAX_COUNT if key.endswith("seed") else _MAX_MS):
        raise InputError(f"{key} = {text} is too large")
    if unit == "ms as ns":
        return round(number * 1_000_000) or None
    if number == 0 and unit != "count":
        raise InputError(f"{key} must be above 0")
    if unit == "rate":
        return float(number)
    if number != int(number):
        raise InputError(f"{key} takes a whole number, not {text}")
    return int(number)
