"""`--vary KEY=V1,V2`: a setting that takes several values, and the settings for one of them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spanbench.conf.choices import Scenario
from spanbench.conf.inputs import InputSpec, format_shape, parse_input
from spanbench.conf.settings import RunSettings, check_settings
from spanbench.errors import InputError, unknown_name

BATCH = "batch"
"""`max_batch_size`, and in MultiStream the query's size too, unless that is given."""
LENGTH = "length"
"""The first axis of the first input, and of each other input whose first axis matches it."""
OPTION = "option."
INPUT = "input."

_ALIASES = {
    "batch_size": BATCH,
    "rate": "qps",
    "seq_len": LENGTH,
    "seq_length": LENGTH,
    "sequence_length": LENGTH,
}
_NOT_VARIED = ("inputs", "options", "out", "trust_code")
# The scenarios in which a key has an effect. The first is the one that it implies.
_BATCHING = (Scenario.OFFLINE, Scenario.SERVER, Scenario.MULTI_STREAM)
_SCENARIOS_FOR = {
    "qps": (Scenario.SERVER, Scenario.OFFLINE),
    "max_latency_ms": (Scenario.SERVER,),
    "max_batch_delay_ms": (Scenario.SERVER,),
    "samples_per_query": (Scenario.MULTI_STREAM,),
    BATCH: _BATCHING,
    "max_batch_size": _BATCHING,
    "workers": _BATCHING,
}


@dataclass(frozen=True)
class Varied:
    key: str
    """A field of `RunSettings`, `batch`, `length`, `option.NAME` or `input.NAME`."""
    values: tuple[str, ...]


def parse_vary(text: str) -> Varied:
    key, equals, listed = text.partition("=")
    values = tuple(value.strip() for value in listed.split(","))
    if not (equals and key.strip() and all(values)):
        raise InputError(f"--vary: write '{text}' as KEY=V1,V2, for example threads=1,2")
    return Varied(parse_key(key), values)


def parse_key(text: str) -> str:
    """The one spelling of a key, which may be written as its flag is."""
    text = text.strip().removeprefix("--")
    if prefixed := re.fullmatch(r"(option|input)s?\.(.+)", text, re.IGNORECASE):
        return f"{prefixed[1].lower()}.{prefixed[2]}"
    key = text.lower().replace("-", "_")
    key = _ALIASES.get(key, key)
    keys = [BATCH, LENGTH, *(name for name in RunSettings.model_fields if name not in _NOT_VARIED)]
    if key not in keys:
        raise InputError(
            f"--vary: {unknown_name('key', text, keys)} "
            "(a backend's option is option.NAME, and an input's shape is input.NAME)"
        )
    return key


def with_scenario_for(settings: RunSettings, keys: Collection[str]) -> RunSettings:
    """Settings whose scenario heeds every key, as one that ignores a key would vary only noise.

    If the user named no scenario, the keys choose it, and a fixed rate means Server.
    """
    limited = [key for key in _SCENARIOS_FOR if key in keys]
    if not limited or "scenario" in keys:
        return settings
    if "scenario" not in settings.model_fields_set:
        hints = {*keys, *settings.model_fields_set & {"qps", "max_batch_delay_ms"}}
        implied = next(scenarios[0] for key, scenarios in _SCENARIOS_FOR.items() if key in hints)
        settings = apply_values(settings, {"scenario": implied})
    for key in limited:
        if settings.scenario not in _SCENARIOS_FOR[key]:
            raise InputError(
                f"--vary: {key} has no effect in {settings.scenario}; "
                f"use --scenario {' or '.join(_SCENARIOS_FOR[key])}"
            )
    return settings


def apply_values(settings: RunSettings, values: Mapping[str, str]) -> RunSettings:
    """`settings` with each key at its value, checked as if they had been given as flags."""
    given = given_fields(settings)
    try:
        for key, value in values.items():
            given |= _changes(given, key, value)
        varied = check_settings(**given)
        if BATCH in values and varied.scenario is Scenario.MULTI_STREAM:
            varied = check_settings(**{"samples_per_query": values[BATCH]} | given)
    except InputError as problem:
        raise InputError(f"--vary {describe_values(values)}: {problem}") from None
    return varied


def given_fields(settings: RunSettings) -> dict[str, Any]:
    """Those that the user gave, so that a copy still tells a flag from a default."""
    return {name: value for name, value in settings if name in settings.model_fields_set}


def value_of(settings: RunSettings, key: str) -> str:
    """The one spelling of a value that has been applied: `float32` for `fp32`, `10` for `10.0`."""
    if key.startswith(OPTION):
        return settings.options[key.removeprefix(OPTION)]
    if key.startswith(INPUT):
        return format_shape(_named(settings.inputs, key).shape)
    if key == LENGTH:
        return format_shape(_first_axis(settings.inputs))
    value = getattr(settings, "max_batch_size" if key == BATCH else key)
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def describe_values(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _changes(given: Mapping[str, Any], key: str, value: str) -> dict[str, Any]:
    inputs: Sequence[InputSpec] = given.get("inputs", ())
    if key.startswith(OPTION):
        return {"options": given.get("options", {}) | {key.removeprefix(OPTION): value}}
    if key.startswith(INPUT):
        chosen = _named(inputs, key)
        shape = _reshaped(chosen, value).shape
        return {"inputs": [replace(s, shape=shape) if s is chosen else s for s in inputs]}
    if key == LENGTH:
        if not re.fullmatch(r"[0-9]+(-[0-9]+)?", value):
            raise InputError("a length is a whole number or a range, such as 128 or 8-32")
        first = _first_axis(inputs)
        return {
            "inputs": [
                _reshaped(spec, format_shape((value, *spec.shape[1:])))
                if spec.shape[:1] == first
                else spec
                for spec in inputs
            ]
        }
    return {"max_batch_size" if key == BATCH else key: value}


def _reshaped(spec: InputSpec, shape: str) -> InputSpec:
    return parse_input(str(replace(spec, shape=(shape,))))


def _named(inputs: Sequence[InputSpec], key: str) -> InputSpec:
    name, by_name = key.removeprefix(INPUT), {spec.name: spec for spec in inputs}
    if not inputs:
        raise InputError(f"describe the input with --input, for example --input {name}:8:float32")
    if name not in by_name:
        raise InputError(unknown_name("input", name, by_name))
    return by_name[name]


def _first_axis(inputs: Sequence[InputSpec]) -> tuple[Any, ...]:
    for spec in inputs:
        if spec.shape:
            return spec.shape[:1]
    raise InputError("say which input it is with --input, for example --input input_ids:128:int64")
