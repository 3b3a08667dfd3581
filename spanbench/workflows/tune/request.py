"""Checks what the user asked `tune` for, before any work starts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spanbench.agents.lookup import require_installed
from spanbench.conf.choices import Mode, Rules, Scenario, TraceLevel
from spanbench.conf.settings import RunSettings, check_settings
from spanbench.conf.vary import with_scenario_for
from spanbench.errors import InputError
from spanbench.models.reference import resolve_reference
from spanbench.workflows.run.plan import plan_run

DEFAULT_BUDGET, DEFAULT_MIN_ACCURACY = "10m", "99%"
MIN_BUDGET_S, MAX_BUDGET_S = 10, 7 * 24 * 3600
_NUMBER = r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)"
_UNITS_S = {"h(?:ours?|rs?)?": 3600, "m(?:in(?:ute)?s?)?": 60, "s(?:ec(?:ond)?s?)?": 1}


@dataclass(frozen=True)
class TuneRequest:
    settings: RunSettings
    """The baseline's settings, as the user gave them."""
    backends: tuple[str, ...]
    """If there are any, only these are searched, and the first is the baseline's."""
    min_accuracy: float
    budget_s: float
    trace_level: TraceLevel
    """The level of the traces that explain the result. No trial is traced."""
    trace_queries: int | None


def read_request(
    model: str,
    backends: Sequence[str],
    min_accuracy: str | None,
    budget: str | None,
    given: Mapping[str, Any],
) -> TuneRequest:
    names = tuple(dict.fromkeys(name.lower() for name in backends))
    given = {**given, "trace_level": given.get("trace_level") or TraceLevel.LIBRARY}
    asked = check_settings("tune", model=model, backend=names[0] if names else None, **given)
    if resolve_reference(model).main_source.url:
        raise InputError(
            "tune cannot change how a server runs its model; give the model's file, "
            "or find the best load with `spanbench sweep`"
        )
    _refuse_unusable(asked)
    own = dict.fromkeys(("mode", "find_peak", "trace_level", "trace_queries"))
    settings = check_settings(**with_scenario_for(asked, ()).given() | own)
    planned = plan_run(settings).settings
    if planned.scenario is not Scenario.SERVER and (asked.find_peak or planned.qps):
        flag = "--find-peak" if asked.find_peak else "--qps"
        raise InputError(f"{flag} is for --scenario Server; use that, or drop the flag")
    for name in () if settings.python else names:
        require_installed(name)
    return TuneRequest(
        settings,
        names,
        parse_min_accuracy(min_accuracy or DEFAULT_MIN_ACCURACY),
        parse_budget(budget or DEFAULT_BUDGET),
        asked.trace_level,
        asked.trace_queries,
    )


def _refuse_unusable(settings: RunSettings) -> None:
    if settings.mode is Mode.ACCURACY:
        raise InputError("tune measures both speed and accuracy; drop --mode")
    if settings.rules is Rules.MLPERF:
        raise InputError(
            "tune needs many short trials; drop --rules, and then run its best.toml with "
            "--rules mlperf"
        )
    if settings.trace_scored:
        raise InputError("tracing would slow the trials that tune compares; drop --trace-scored")


def parse_budget(text: str) -> float:
    """Return the seconds in text such as `90s`, `10m` or `1h30m`."""
    pattern = "".join(rf"(?:{_NUMBER} *{unit} *)?" for unit in _UNITS_S)
    parts = re.fullmatch(pattern, text.strip().lower())
    if re.fullmatch(_NUMBER, text.strip()):
        raise InputError(f"--budget: give the unit too, as in {text.strip()}s or {text.strip()}m")
    if not (parts and any(parts.groups())):
        raise InputError(f"--budget: write a time, such as 90s, 10m or 1h30m, not '{text}'")
    amounts = zip(parts.groups(), _UNITS_S.values(), strict=True)
    budget_s = sum(float(amount or 0) * unit_s for amount, unit_s in amounts)
    if not MIN_BUDGET_S <= budget_s <= MAX_BUDGET_S:
        raise InputError(f"--budget: give between {MIN_BUDGET_S} seconds and 7 days, not {text}")
    return budget_s


def parse_min_accuracy(text: str) -> float:
    """Return the share in `99%`, `99` or `0.99`."""
    parts = re.fullmatch(rf"{_NUMBER} *(%?)", text.strip())
    number = float(parts[1]) if parts else 0
    share = number if parts and not parts[2] and number <= 1 else number / 100
    if not 0 < share <= 1:
        raise InputError(
            "--min-accuracy: write the share of the baseline's score to keep, up to 100%, "
            f"such as 99%, not '{text}'"
        )
    if share < 0.5:
        # `compare --fail-if-less-accurate` takes the loss, which is easy to give here instead.
        raise InputError(
            f"--min-accuracy is the share to keep, of at least 50%; to allow a loss of "
            f"{100 * share:g}%, give {100 - 100 * share:g}%"
        )
    return share
