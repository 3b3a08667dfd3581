"""The sizing of each pass, which turns calibration into LoadGen's rates and query counts."""

import math
from dataclasses import dataclass

import psutil

from spanbench.conf.choices import Scenario
from spanbench.conf.user_conf import field_for
from spanbench.errors import InputError
from spanbench.harness.protocol.loadgen_test import OFFLINE_SLACK, STREAM_SLACK, LoadGenTest
from spanbench.harness.protocol.preparation import Calibration
from spanbench.harness.protocol.system import Serving
from spanbench.harness.rules.load_settings import QUICK_DURATION_MS, TOKEN_BOUNDS, LoadGenSettings
from spanbench.harness.rules.server_load import round_down, round_up

QUERY_BUDGET_BYTES = 1_000_000_000
# These are measured from peak resident memory, and include the harness's id lists and timings.
_QUERY_BYTES = 480
_MULTI_STREAM_SAMPLE_BYTES = 70
_OFFLINE_SAMPLE_BYTES = 170
_OFFLINE_BATCH_BYTES = 110
OFFLINE_HEADROOM = 1.15
"""Offline is INVALID if it ends early and not if it ends late, so its rate is overestimated."""
CONCURRENT_WAVES = 3
"""Each of Concurrent's users sends at least this many requests, as the first meets no queue."""
_NOTABLE_OVERRUN_S = 5
_BACKLOG_S = 5
_BACKLOG_SHARE = 0.02
_TRACED_PASS_S = 5
_OVERRUN = {Scenario.SERVER: 1.1, Scenario.OFFLINE: OFFLINE_SLACK * OFFLINE_HEADROOM}
"""A pass needs this many times its minimum duration to end by itself. The streams need no more."""
_TRACED_QUERIES = (8, 500)
_TRACED_OVERRUN = 1.25
"""Tracing slows a model, so a traced pass may take this many times as long as the scored one."""
_LEAST_TRACED_LIMIT_S = 0.25


@dataclass(frozen=True)
class Sized:
    """A pass's final settings, its expected duration, and notes for the user."""

    loadgen: LoadGenSettings
    expected_s: float
    notes: list[str]
    cut_reason: str | None = None
    """Why the pass will be INVALID, if `--max-duration` left Offline's query too small."""


@dataclass(frozen=True)
class PassLength:
    queries: int
    """In Offline this counts samples, as LoadGen's settings do."""
    duration_s: float


def size_performance(
    base: LoadGenSettings,
    calibration: Calibration,
    serving: Serving,
    loaded_count: int,
    max_duration_s: float | None = None,
) -> Sized:
    loadgen = _with_hints(base, calibration, serving)
    limit_s = _limit_duration(loadgen, max_duration_s) if max_duration_s else math.inf
    whole_s, cut_reason = _expected_s(loadgen, calibration, loaded_count), None
    is_offline = loadgen.scenario is Scenario.OFFLINE
    if is_offline and whole_s > limit_s:
        cut_reason = _cut_offline_query(loadgen, calibration, serving, loaded_count, limit_s)
    notes = _fit_memory(loadgen, serving)
    if serving.concurrency and not cut_reason:
        # With a last wave that is not full, the rate would be that of fewer users.
        count = _required_queries(loadgen, loaded_count)
        loadgen.fill("calibration", min_query_count=count + -count % serving.concurrency)
    if loadgen.scenario is Scenario.SERVER:
        notes += _check_server_load(loadgen, calibration)
    expected_s = _expected_s(loadgen, calibration, loaded_count)
    if cut_reason or (expected_s > limit_s and not is_offline):
        notes.append(
            f"a whole pass would take about {round_up(whole_s):,g} s, so --max-duration will end "
            "it early; expect an INVALID run"
        )
    elif not max_duration_s:
        notes += _notes_on_overrun(loadgen, expected_s, loaded_count)
    if not is_offline:
        expected_s = min(expected_s, limit_s + calibration.query_ns / 1e9)
    return Sized(loadgen, expected_s, notes, cut_reason)


def size_accuracy(
    base: LoadGenSettings, calibration: Calibration, serving: Serving, sample_count: int
) -> Sized:
    """Size an accuracy pass. LoadGen ignores its counts and durations, but still paces Server."""
    loadgen, rate = _with_hints(base, calibration, serving), calibration.samples_per_second
    loadgen.set("default", performance_issue_same=False, performance_issue_unique=False)
    if loadgen.scenario is Scenario.SERVER:
        loadgen.fill("calibration", server_target_qps=rate)
        rate = min(rate, loadgen.values["server_target_qps"])
    return Sized(loadgen, sample_count / rate, [])


def planned_length(sized: Sized, calibration: Calibration) -> PassLength:
    per_second = _queries_per_s(sized.loadgen, calibration)
    return PassLength(round(per_second * sized.expected_s), sized.expected_s)


def traced_limit_s(scored: PassLength, calibration: Calibration) -> float:
    """Return the time after which a traced pass ends, even if it has run fewer queries."""
    fewest_s = _TRACED_QUERIES[0] * calibration.query_ns / 1e9
    return max(_TRACED_OVERRUN * max(scored.duration_s, fewest_s), _LEAST_TRACED_LIMIT_S)


def size_traced(
    base: LoadGenSettings,
    calibration: Calibration,
    serving: Serving,
    queries: int | None,
    max_duration_s: float | None = None,
    scored: PassLength | None = None,
) -> Sized:
    """Size a traced pass. In Offline `queries` counts samples, as it does in LoadGen.

    By default it has as many queries as the scored pass, because a fault can depend on the number
    of calls. If nothing was scored, it is short.
    """
    loadgen = _with_hints(base, calibration, serving)
    fewest, most = _TRACED_QUERIES
    if queries is None and scored:
        queries = max(scored.queries, fewest)
    elif queries is None:
        per_second = loadgen.values.get("server_target_qps", 1e9 / calibration.query_ns)
        queries = round(min(most, max(fewest, _TRACED_PASS_S * per_second)))
        if loadgen.scenario is Scenario.OFFLINE:
            queries = queries // 2 * serving.samples_at_once
    if max_duration_s:
        queries = min(queries, math.ceil(max_duration_s * _queries_per_s(loadgen, calibration)))
    loadgen.set(
        "default",
        min_query_count=queries,
        min_duration_ms=0,
        max_query_count=0,
        max_duration_ms=0,
        sample_concatenate_permutation=False,
        performance_issue_unique=False,
    )
    return Sized(loadgen, _expected_s(loadgen, calibration, 1), _fit_memory(loadgen, serving))


def _with_hints(
    base: LoadGenSettings, calibration: Calibration, serving: Serving
) -> LoadGenSettings:
    """Return a copy of the settings, with calibration's values where the user gave none."""
    loadgen, scenario = base.copy(), base.scenario
    if scenario is Scenario.OFFLINE:
        rate = calibration.samples_per_second * OFFLINE_HEADROOM
        loadgen.fill("calibration", offline_expected_qps=float(f"{rate:.4g}"))
        at_once = serving.samples_at_once * (CONCURRENT_WAVES if serving.concurrency else 1)
        if loadgen.values["min_query_count"] < at_once:
            loadgen.fill("calibration", min_query_count=at_once)
    elif scenario is Scenario.SERVER:
        loadgen.fill("calibration", server_target_qps=calibration.server_qps)
        # A bound of 0 stays. MLPerf's rules use it for models that have only token bounds.
        if loadgen.values["server_target_latency_ns"] is None:
            loadgen.set("calibration", server_target_latency_ns=calibration.server_bound_ns)
        unset = [name for name in TOKEN_BOUNDS if loadgen.values[name] is None]
        bound_ns = loadgen.values["server_target_latency_ns"] or calibration.server_bound_ns
        loadgen.set("calibration", **dict.fromkeys(unset, bound_ns))
    else:
        hint = {field_for("target_latency", scenario): max(1, round(calibration.query_ns))}
        loadgen.fill("calibration", **hint)
    return loadgen


def _query_rate_and_bytes(loadgen: LoadGenSettings, serving: Serving) -> tuple[float, float]:
    """Return how many queries LoadGen builds for each second of the run, and each one's bytes."""
    values, scenario = loadgen.values, loadgen.scenario
    if scenario is Scenario.OFFLINE:
        sample_bytes = _OFFLINE_SAMPLE_BYTES + _OFFLINE_BATCH_BYTES / serving.max_batch_size
        return OFFLINE_SLACK * values["offline_expected_qps"], sample_bytes
    if scenario is Scenario.SERVER:
        return values["server_target_qps"], _QUERY_BYTES
    extra_samples = values.get("multi_stream_samples_per_query", 1) - 1
    return (
        STREAM_SLACK * 1e9 / values[field_for("target_latency", scenario)],
        _QUERY_BYTES + extra_samples * _MULTI_STREAM_SAMPLE_BYTES,
    )


def _fit_memory(loadgen: LoadGenSettings, serving: Serving) -> list[str]:
    """Shorten or refuse a pass whose queries take too much memory, and return notes on it.

    LoadGen builds every query before it starts, and aborts if they do not fit.
    """
    rate, query_bytes = _query_rate_and_bytes(loadgen, serving)
    duration_s, min_queries = (
        loadgen.values["min_duration_ms"] / 1000,
        loadgen.values["min_query_count"],
    )
    needed_bytes = max(rate * duration_s, min_queries) * query_bytes
    if needed_bytes <= QUERY_BUDGET_BYTES:
        return []
    needs = f"LoadGen's pre-built queries would take {needed_bytes / 1e9:,.1f} GB"
    fitting_s = max(0.001, round_down(QUERY_BUDGET_BYTES / query_bytes / rate))
    count_fits = min_queries * query_bytes <= QUERY_BUDGET_BYTES
    is_quick = duration_s * 1000 == QUICK_DURATION_MS and not loadgen.from_user("min_duration_ms")
    if is_quick and count_fits:
        loadgen.set("calibration", min_duration_ms=round(fitting_s * 1000))
        return [f"the run is shortened to {fitting_s:g} s, because for {duration_s:g} s {needs}"]
    fix = f"use --duration {fitting_s:g}" if count_fits else "ask for fewer or smaller queries"
    available_bytes = psutil.virtual_memory().available
    if needed_bytes > 0.8 * available_bytes:
        raise InputError(f"{needs}, and {available_bytes / 1e9:,.1f} GB is free; {fix}")
    return [f"{needs}; to stay within 1 GB, {fix}"]


def _check_server_load(loadgen: LoadGenSettings, calibration: Calibration) -> list[str]:
    """Limit the queries that may wait, and return a warning if the load cannot be met."""
    values, capacity = loadgen.values, calibration.samples_per_second
    qps, bound_s = values["server_target_qps"], values["server_target_latency_ns"] / 1e9
    # A backlog this deep is INVALID for sure, and working it off could take hours.
    backlog = max(
        capacity * max(_BACKLOG_S, 2 * (bound_s or values["ttft_latency"] / 1e9)),
        _BACKLOG_SHARE * min(qps, capacity) * values["min_duration_ms"] / 1000,
        10,
    )
    loadgen.fill("calibration", server_max_async_queries=math.ceil(backlog))
    if calibration.query_ns / 1e9 > bound_s > 0:
        return [
            f"a single query takes {calibration.query_ns / 1e6:.3g} ms, which is over the "
            f"{bound_s * 1000:g} ms latency bound, so expect an INVALID run"
        ]
    if qps > capacity:
        return [
            f"{qps:g} queries/s is more than the {capacity:.3g} that the model served in "
            "calibration, so expect an INVALID run"
        ]
    return []


def _limit_duration(loadgen: LoadGenSettings, max_duration_s: float) -> float:
    """Apply `--max-duration`, shortening a default duration to fit, and return the limit used."""
    duration_ms, overrun = loadgen.values["min_duration_ms"], _OVERRUN.get(loadgen.scenario, 1)
    limit_ms = math.ceil(max_duration_s * 1000)
    if duration_ms <= QUICK_DURATION_MS and not loadgen.from_user("min_duration_ms"):
        if duration_ms * overrun > limit_ms:
            loadgen.set("default", min_duration_ms=int(limit_ms / overrun))
    elif duration_ms <= limit_ms:
        # A limit that equals the duration is not meant to make every run INVALID.
        limit_ms = max(limit_ms, math.ceil(duration_ms * overrun))
    loadgen.set("flag", max_duration_ms=limit_ms)
    return limit_ms / 1000


def _cut_offline_query(
    loadgen: LoadGenSettings,
    calibration: Calibration,
    serving: Serving,
    loaded_count: int,
    limit_s: float,
) -> str | None:
    """Shrink Offline's one query to fit the limit, because LoadGen cannot end it early.

    Return why the pass will be INVALID, or None if it still meets every minimum.
    """
    values, rate = loadgen.values, calibration.samples_per_second
    at_once = serving.samples_at_once
    fitting = at_once * math.ceil(limit_s * rate / at_once)
    if (whole := _required_queries(loadgen, loaded_count)) <= fitting:
        return None
    duration_s = values["min_duration_ms"] / 1000
    is_enough = (
        duration_s <= limit_s
        and values["min_query_count"] <= fitting
        and not values["sample_concatenate_permutation"]
    )
    loadgen.set("calibration", min_query_count=fitting, sample_concatenate_permutation=False)
    if duration_s:
        fitting_qps = fitting / (OFFLINE_SLACK * duration_s)
        loadgen.set("calibration", offline_expected_qps=round_down(fitting_qps))
    if is_enough:
        return None
    return (
        f"Only {fitting:,} of the {whole:,} samples of a whole pass fit in --max-duration. "
        f"Try --max-duration {math.ceil(round_up(1.2 * whole / rate))}"
    )


def _notes_on_overrun(loadgen: LoadGenSettings, expected_s: float, loaded_count: int) -> list[str]:
    """Say why a pass will take much longer than its duration, if it will."""
    duration_s = loadgen.values["min_duration_ms"] / 1000
    if expected_s < 1.5 * duration_s + _NOTABLE_OVERRUN_S:
        return []
    count = _required_queries(loadgen, loaded_count)
    needs = f"{count:,} {'samples' if loadgen.scenario is Scenario.OFFLINE else 'queries'}"
    if loadgen.values["sample_concatenate_permutation"] and count % loaded_count == 0:
        needs += f", to send each of the {loaded_count:,} loaded samples equally often"
    return [
        f"the performance pass will take much longer than {duration_s:g} s, because it needs "
        f"{needs}; --max-duration ends it sooner"
    ]


def _required_queries(loadgen: LoadGenSettings, loaded_count: int) -> int:
    test = LoadGenTest(loadgen.scenario, loadgen.values, loaded_count, loaded_count, log_dir="")
    return test.required_queries()


def _queries_per_s(loadgen: LoadGenSettings, calibration: Calibration) -> float:
    """Return the rate at which queries will be answered, or in Offline the rate of samples."""
    values = loadgen.values
    unpaced = calibration.samples_per_second / values.get("multi_stream_samples_per_query", 1)
    return float(values.get("server_target_qps", unpaced))


def _expected_s(loadgen: LoadGenSettings, calibration: Calibration, loaded_count: int) -> float:
    required_s = _required_queries(loadgen, loaded_count) / _queries_per_s(loadgen, calibration)
    if loadgen.scenario is Scenario.OFFLINE:
        return required_s
    return max(float(loadgen.values["min_duration_ms"]) / 1000, required_s)
