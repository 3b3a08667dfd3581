"""Parses `--vary KEY=V1,V2`, and applies one of the values to a run's settings."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spanbench.conf.choices import Scenario
from spanbench.conf.declaration import Declared, Role
from spanbench.conf.inputs import InputSpec, format_shape, parse_input
from spanbench.conf.settings import SETTINGS, RunSettings, check_settings, names_with, settings_of
from spanbench.errors import InputError, unknown_name

BATCH = "batch"
"""This key sets `max_batch_size`. In MultiStream it also sets `samples_per_query`, if not given."""
LENGTH = "length"
"""This key sets the first axis of the first input, and of each input whose first axis matches.

If no input is described, it sets `input_tokens`.
"""
NO_INPUT_FOR_LENGTH = "say which input it is with --input, for example --input input_ids:128:int64"
OPTION = "option."
INPUT = "input."
BOUNDS = ("max_latency_ms", "max_ttft_ms", "max_tpot_ms")

_ALIASES = {
    "batch_size": BATCH,
    "seq_len": LENGTH,
    "seq_length": LENGTH,
    "sequence_length": LENGTH,
}
_IMPLIED_FIRST = (
    Scenario.CONCURRENT,
    Scenario.SERVER,
    Scenario.MULTI_STREAM,
    Scenario.OFFLINE,
    Scenario.SINGLE_STREAM,
)
"""If settings imply different scenarios, the earliest of these is chosen."""


@dataclass(frozen=True)
class Varied:
    """A key and the values that it takes."""

    key: str
    """The name of a setting, or `batch`, `length`, `option.NAME` or `input.NAME`."""
    values: tuple[str, ...]


def parse_vary(text: str) -> Varied:
    key, equals, listed = text.partition("=")
    values = tuple(value.strip() for value in listed.split(","))
    if not (equals and key.strip() and all(values)):
        raise InputError(f"--vary: write '{text}' as KEY=V1,V2, for example threads=1,2")
    return Varied(parse_key(key), values)


def parse_key(text: str) -> str:
    """Return the standard spelling of a key, which may be written as an alias or as its flag."""
    text = text.strip().removeprefix("--")
    if prefixed := re.fullmatch(r"(option|input)s?\.(.+)", text, re.IGNORECASE):
        return f"{prefixed[1].lower()}.{prefixed[2]}"
    names = [name for name in settings_of("sweep") if name not in names_with(Role.NOT_VARIED)]
    aliases = _ALIASES | {alias: name for name in names for alias in SETTINGS[name].vary_aliases}
    key = text.lower().replace("-", "_")
    key = aliases.get(key, key)
    if key not in (keys := [BATCH, LENGTH, *names]):
        raise InputError(
            f"--vary: {unknown_name('key', text, keys)} "
            "(a backend's option is option.NAME, and an input's shape is input.NAME)"
        )
    return key


def setting_of(key: str) -> str:
    """Return the name of the setting that a key sets. A key that is not one is returned as is."""
    return "max_batch_size" if key == BATCH else key


def with_scenario_for(
    settings: RunSettings, keys: Collection[str], declared: Scenario | None = None
) -> RunSettings:
    """Return settings in whose scenario every key has an effect, or raise `InputError`.

    Varying a key that the scenario ignores would measure only noise. If the user named no scenario,
    it is the one that the manifest has `declared`, if the keys have an effect there. Otherwise the
    keys choose it, together with any fixed setting that implies one, such as `--qps`.
    """
    if settings.find_peak:
        if "qps" in keys or "scenario" in keys:
            raise InputError("--find-peak chooses Server's rate, so qps and scenario cannot vary")
        if not settings.is_given("scenario"):
            settings = apply_values(settings, {"scenario": Scenario.SERVER})
    limited = {key: each.scenarios for key in keys if (each := _limited_to_scenarios(key))}
    is_open = not (settings.is_given("scenario") or "scenario" in keys)
    if declared and is_open and all(declared in scenarios for scenarios in limited.values()):
        return apply_values(settings, {"scenario": declared})
    if not limited or "scenario" in keys:
        return settings
    if is_open:
        fixed = filter(settings.is_given, names_with(Role.IMPLIES_SCENARIO))
        hints = [*limited.values(), *(SETTINGS[name].scenarios for name in fixed)]
        implied = min((scenarios[0] for scenarios in hints), key=_IMPLIED_FIRST.index)
        settings = apply_values(settings, {"scenario": implied})
    for key, scenarios in limited.items():
        if settings.scenario not in scenarios:
            raise InputError(
                f"--vary: {key} has no effect in {settings.scenario}; "
                f"use --scenario {' or '.join(scenarios)}"
            )
    return settings


def _limited_to_scenarios(key: str) -> Declared[Any, Any] | None:
    """Return the declaration behind a key, if some scenario ignores that setting."""
    declared = SETTINGS.get(setting_of(key))
    return declared if declared and len(declared.scenarios) < len(Scenario) else None


def apply_values(settings: RunSettings, values: Mapping[str, str]) -> RunSettings:
    """Return `settings` with each key at its value, checked as if it were given as a flag."""
    given = settings.given()
    try:
        for key, value in values.items():
            given |= _changes(given, key, value)
        varied = check_settings(**given)
        if BATCH in values and varied.scenario is Scenario.MULTI_STREAM:
            varied = check_settings(**{"samples_per_query": values[BATCH]} | given)
    except InputError as problem:
        raise InputError(f"--vary {describe_values(values)}: {problem}") from None
    return varied


def value_of(settings: RunSettings, key: str) -> str:
    """Return the standard spelling of a key's value: `float32` for `fp32`, or `10` for `10.0`."""
    if key.startswith(OPTION):
        return settings.options[key.removeprefix(OPTION)]
    if key.startswith(INPUT):
        return format_shape(_named(settings.inputs, key).shape)
    if key == LENGTH:
        inputs = settings.inputs if settings.is_given("inputs") else ()
        return format_shape(_first_axis(inputs)) if inputs else str(settings.input_tokens)
    value = getattr(settings, setting_of(key))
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
        return {"inputs": [_reshaped(s, value) if s is chosen else s for s in inputs]}
    if key == LENGTH and not inputs:
        return {"input_tokens": value}
    if key == LENGTH:
        if not re.fullmatch(r"0*[1-9][0-9]*(-[0-9]+)?", value):
            raise InputError("a length is a positive number or a range, such as 128 or 8-32")
        first = _first_axis(inputs)
        return {
            "inputs": [
                _reshaped(spec, format_shape((value, *spec.shape[1:])))
                if spec.shape[:1] == first
                else spec
                for spec in inputs
            ]
        }
    return {setting_of(key): value}


def _reshaped(spec: InputSpec, shape: str) -> InputSpec:
    """Return the input with one sample's shape replaced. Its batch axis stays where it is."""
    written = parse_input(f"{spec.name}:{shape}:{spec.dtype}")
    if written.is_batch_stated or len(written.shape) < (spec.batch_axis or 0):
        raise InputError(f"give one sample's shape for {spec}, with no B and every other axis")
    return replace(spec, shape=written.shape)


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
    raise InputError(NO_INPUT_FOR_LENGTH)
