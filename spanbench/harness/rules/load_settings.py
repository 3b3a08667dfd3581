"""LoadGen's settings before calibration. Flags override user.conf, which overrides the rules."""

import sys
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

import mlperf_loadgen as lg
from scipy.special import betainc

from spanbench.conf.choices import Rules, Scenario
from spanbench.conf.declaration import SettingSource
from spanbench.conf.settings import RunSettings
from spanbench.conf.user_conf import UserConf, field_for, loadgen_fields
from spanbench.errors import InputError
from spanbench.store.result import CHOSEN_SOURCES

QUICK_DURATION_MS = 10_000
TOKEN_BOUNDS = ("ttft_latency", "tpot_latency")
_EARLY_STOPPING_RISK = 0.01


@dataclass
class LoadGenSettings:
    """The values for the fields of LoadGen's `TestSettings`, and the source of each."""

    scenario: Scenario
    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, SettingSource] = field(default_factory=dict)

    def set(self, source: SettingSource, **values: Any) -> None:
        self.values |= values
        self.sources |= dict.fromkeys(values, source)

    def fill(self, source: SettingSource, **values: Any) -> None:
        """Set those of `values` that neither the user nor a peak search has chosen."""
        free = [
            name for name in values if self.sources.get(name) not in (*CHOSEN_SOURCES, "search")
        ]
        self.set(source, **{name: values[name] for name in free})

    def from_user(self, name: str) -> bool:
        return self.sources.get(name) in CHOSEN_SOURCES

    def copy(self) -> "LoadGenSettings":
        return LoadGenSettings(self.scenario, dict(self.values), dict(self.sources))


def early_stopping_minimum(scenario: Scenario, percentile: float, late: int = 0) -> int:
    """Return the fewest queries from which LoadGen is 99% sure of a percentile.

    Server allows for the `late` queries above the percentile. The other scenarios allow for one.
    """
    above = late if scenario is Scenario.SERVER else 1

    def is_enough(count: int) -> bool:
        # This is the binomial chance that at most `above` queries exceed the true percentile.
        return (
            count > above and betainc(count - above, above + 1, percentile) <= _EARLY_STOPPING_RISK
        )

    return bisect_left(range(sys.maxsize), True, key=is_enough)


def resolve_rules(
    settings: RunSettings, conf_name: str, user_conf: UserConf | None, generates: bool = False
) -> tuple[LoadGenSettings, list[str]]:
    """Return the settings, and notes on anything that the user gave that has no effect."""
    scenario = settings.scenario.in_loadgen
    loadgen = LoadGenSettings(scenario)
    official = settings.rules is Rules.MLPERF
    loadgen.set("rules", **built_in_rules(conf_name if official else "*", scenario))
    if not official:
        loadgen.set("rules", min_duration_ms=QUICK_DURATION_MS, min_query_count=1)
        if scenario is Scenario.SERVER:
            loadgen.set("calibration", server_target_latency_ns=None)
    if scenario is Scenario.SERVER:
        # Otherwise LoadGen hands over one query each time that it gets the interpreter lock, so a
        # model that holds the lock delays the arrivals. Each query keeps its scheduled time.
        loadgen.set("default", server_coalesce_queries=True)
    if scenario is Scenario.SERVER and not loadgen.values["use_token_latencies"]:
        # Otherwise LoadGen's 100 ms would apply. `sizing` sets these to the whole query's bound.
        loadgen.set("calibration", **dict.fromkeys(TOKEN_BOUNDS if generates else ()))
    if generates and not official:
        loadgen.set("rules", use_token_latencies=True)
    if not generates and (settings.max_ttft_ms or settings.max_tpot_ms):
        raise InputError(
            "--max-ttft-ms and --max-tpot-ms need a model that generates text; use --max-latency-ms"
        )
    notes: list[str] = []
    loadgen.set("manifest", **settings.loadgen_values("manifest"))
    if user_conf:
        loadgen.set("user.conf", **user_conf.settings(conf_name, scenario))
        notes += user_conf.notes_on_unused_lines(conf_name, scenario)
    loadgen.set("flag", **settings.loadgen_values("flag"))
    has_no_bound = loadgen.values.get("server_target_latency_ns") == 0
    if has_no_bound and not loadgen.values["use_token_latencies"]:
        loadgen.set("calibration", server_target_latency_ns=None)
        notes.append(
            "target_latency = 0 leaves only the bounds on tokens, and this run measures none, "
            "so its latency bound is calibrated"
        )
    if scenario is Scenario.SERVER:
        _apply_token_bounds(loadgen, settings)
    if scenario is not Scenario.OFFLINE:
        percentile = loadgen.values[field_for("target_latency_percentile", scenario)]
        needed = early_stopping_minimum(scenario, percentile)
        loadgen.fill("rules", min_query_count=max(needed, loadgen.values["min_query_count"]))
    if generates and not (
        loadgen.values["use_token_latencies"] or loadgen.from_user("use_token_latencies")
    ):
        notes.append(
            f"MLPerf's rules for {conf_name} measure no tokens; to measure them, set "
            "use_token_latencies = 1 in user.conf"
        )
    _refuse_what_crashes_loadgen(loadgen, generates)
    return loadgen, notes


def _apply_token_bounds(loadgen: LoadGenSettings, settings: RunSettings) -> None:
    """As in MLPerf, bounds on tokens replace the one on the whole query, unless that is given."""
    for name, bound_ms in zip(
        TOKEN_BOUNDS, (settings.max_ttft_ms, settings.max_tpot_ms), strict=True
    ):
        if bound_ms:
            loadgen.set("flag", **{name: max(1, round(bound_ms * 1e6))}, use_token_latencies=True)
            if loadgen.values["server_target_latency_ns"] is None:
                loadgen.set("default", server_target_latency_ns=0)


def built_in_rules(conf_name: str, scenario: Scenario) -> dict[str, Any]:
    """Return MLPerf's settings for a model, as this version of LoadGen has them."""
    rules = lg.TestSettings()
    # Type 0 reads the rules compiled into LoadGen, and can be called more than once.
    rules.FromConfig("", conf_name, scenario.value, 0)
    return {name: getattr(rules, name) for name in loadgen_fields(scenario)}


def _refuse_what_crashes_loadgen(loadgen: LoadGenSettings, generates: bool) -> None:
    values = loadgen.values
    if values["use_token_latencies"] and not generates:
        raise InputError(
            "use_token_latencies needs a model that generates tokens; set it to 0 in user.conf"
        )
    if values["min_query_count"] == 0:
        # With no duration either, or too short a one, LoadGen would have no query and crash.
        values["min_query_count"] = 1
    if values["performance_issue_same"] and values["performance_issue_unique"]:
        raise InputError(
            "user.conf sets both performance_issue_same and performance_issue_unique; keep only one"
        )
