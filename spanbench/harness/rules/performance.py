"""The result of a performance pass, from LoadGen's log and our record of the requests."""

import math

from spanbench.conf.choices import Scenario
from spanbench.conf.settings import RunSettings
from spanbench.datasets.base import Array
from spanbench.harness.protocol.jobs import TimedOutcome
from spanbench.harness.protocol.preparation import Calibration
from spanbench.harness.protocol.requests import ClientLog
from spanbench.harness.rules.distribution import distribution
from spanbench.harness.rules.load_settings import TOKEN_BOUNDS, LoadGenSettings
from spanbench.harness.rules.request_figures import Bounds, Successes
from spanbench.harness.rules.sizing import Sized
from spanbench.harness.rules.verdict import InvalidReason, invalid_reasons
from spanbench.store.detail_log import DetailLog, first_token_ns, latencies_ns, per_output_token_ns
from spanbench.store.result import Performance, Tokens

# The summary file's headline for the streams is a plain percentile, which MLPerf does not report.
_OFFICIAL_METRICS = {
    Scenario.SINGLE_STREAM: ("early_stopping_latency_ss", "ns"),
    Scenario.MULTI_STREAM: ("early_stopping_latency_ms", "ns"),
    Scenario.SERVER: ("result_completed_samples_per_sec", "samples/s"),
    Scenario.OFFLINE: ("result_samples_per_second", "samples/s"),
}
# With tokens, LoadGen's SingleStream estimate is of the first token, under the same key.
_WHOLE_QUERY_METRIC = "result_90.00_percentile_latency_ns"


def read_performance(
    log: DetailLog,
    batches: dict[str, Array],
    outcome: TimedOutcome,
    sized: Sized,
    calibration: Calibration,
    batch_delay_ms: float,
    departures: list[str],
) -> Performance:
    loadgen = sized.loadgen
    metric, unit = _OFFICIAL_METRICS[loadgen.scenario]
    has_tokens = loadgen.values["use_token_latencies"]
    if has_tokens and loadgen.scenario is Scenario.SINGLE_STREAM:
        metric = _WHOLE_QUERY_METRIC
    samples = int(batches["size"].sum())
    duration_s = float(batches["end_ns"].max() - batches["issued_ns"].min()) / 1e9
    if loadgen.scenario is Scenario.OFFLINE:
        # LoadGen's clock starts before it has listed the query's samples for us.
        duration_s = log.values["result_max_latency_ns"] / 1e9
    value = _measured(log.values.get(metric))
    rate = _measured(log.values.get("result_qps_with_loadgen_overhead")) if unit == "ns" else value
    reasons = invalid_reasons(log, loadgen, calibration, duration_s, batch_delay_ms)
    if sized.cut_reason:
        reasons = [InvalidReason("ended_early", sized.cut_reason)]
    return Performance(
        valid=not reasons,
        reasons=[reason.text for reason in reasons],
        failed_rules=[reason.rule for reason in reasons],
        departures=departures,
        metric=metric,
        value=value,
        unit=unit,
        # LoadGen logs no rate for MultiStream.
        samples_per_second=rate or samples / duration_s,
        latency_ns=latencies_ns(log, loadgen.scenario),
        queries=log.values["result_query_count"],
        samples=samples,
        duration_s=duration_s,
        mean_batch_size=samples / len(batches["size"]),
        load_s=outcome.load_s,
        peak_memory_bytes=outcome.peak_memory_bytes,
        compilations=outcome.compilations,
        traced=outcome.traced is not None,
        tokens=_tokens(log, loadgen.scenario) if has_tokens else None,
    )


def with_request_figures(
    performance: Performance,
    requests: Successes,
    client: ClientLog | None,
    settings: RunSettings,
    loadgen: LoadGenSettings,
) -> Performance:
    """Add the figures that LoadGen lacks, and replace those that it cannot get right."""
    performance, scenario = performance.model_copy(deep=True), settings.scenario
    late_ns = performance.latency_ns["mean"] - float(requests.latency_ns.mean())
    if client and client.failures:
        _leave_out_failures(performance, requests, client, scenario)
    elif scenario is Scenario.CONCURRENT:
        performance.latency_ns = distribution(requests.latency_ns) or {}
        performance.queries = performance.samples
    if requests.has_tokens and (logged := performance.tokens):
        is_timed = scenario is not Scenario.OFFLINE
        own = requests.tokens(performance.samples_per_second, client, is_timed)
        if not (client or scenario is Scenario.CONCURRENT):
            own = own.model_copy(update=logged.model_dump(exclude_unset=True))
        elif scenario is Scenario.SERVER and not performance.errors and not requests.empty_count:
            # Only LoadGen knows when each query was due.
            own.first_token_ns = logged.first_token_ns
        performance.tokens = own
    if scenario.is_queued:
        bounds = _bounds(settings, loadgen)
        performance.goodput_per_second = (
            requests.share_within(bounds) * performance.samples_per_second
        )
        if scenario is Scenario.CONCURRENT:
            _add_reasons(performance, list(requests.broken_bounds(bounds, "--concurrency")))
        elif client and performance.valid and settings.max_tpot_ms:
            # LoadGen takes the first chunk for one token, so its time per token can be too low.
            per_token = Bounds(per_token_ns=bounds.per_token_ns)
            _add_reasons(performance, list(requests.broken_bounds(per_token, "--qps")))
    if client:
        performance.client = requests.client(
            client,
            performance.duration_s,
            is_serial=scenario is Scenario.SINGLE_STREAM or settings.concurrency == 1,
            late_ns=late_ns if scenario is Scenario.SERVER and not performance.errors else 0,
        )
    return performance


def _leave_out_failures(
    performance: Performance, requests: Successes, client: ClientLog, scenario: Scenario
) -> None:
    """LoadGen took each failure for an answer, so its figures and its verdict are replaced."""
    performance.errors = {each.cause: each.count for each in client.failures}
    failed, succeeded = sum(performance.errors.values()), len(requests.latency_ns)
    performance.latency_ns = distribution(requests.latency_ns) or {}
    performance.duration_s = requests.duration_s
    performance.samples_per_second = performance.samples / performance.duration_s
    performance.value = None if performance.unit == "ns" else performance.samples_per_second
    if scenario is not Scenario.OFFLINE and scenario is not Scenario.MULTI_STREAM:
        performance.queries = succeeded
    performance.reasons, performance.failed_rules = [], []
    text = f"{failed:,} of {failed + succeeded:,} requests failed: {client.describe_failures()}"
    _add_reasons(performance, [InvalidReason("failed_requests", text)])


def _add_reasons(performance: Performance, reasons: list[InvalidReason]) -> None:
    performance.reasons += [reason.text for reason in reasons]
    performance.failed_rules += [reason.rule for reason in reasons]
    performance.valid = not performance.reasons


def _bounds(settings: RunSettings, loadgen: LoadGenSettings) -> Bounds:
    if settings.scenario is Scenario.CONCURRENT:
        given_ms = settings.max_latency_ms, settings.max_ttft_ms, settings.max_tpot_ms
        return Bounds(*(1e6 * (bound_ms or 0) for bound_ms in given_ms))
    values = loadgen.values
    on_tokens = [values[name] for name in TOKEN_BOUNDS if values["use_token_latencies"]]
    return Bounds(values["server_target_latency_ns"], *on_tokens)


def _tokens(log: DetailLog, scenario: Scenario) -> Tokens:
    if scenario is Scenario.OFFLINE:
        return Tokens(per_second=log.values["result_tokens_per_second"])
    return Tokens(
        per_second=log.values["result_completed_tokens_per_second"],
        first_token_ns=first_token_ns(log),
        per_output_token_ns=per_output_token_ns(log),
    )


def _measured(value: float | None) -> float | None:
    """Return None for the 0 or `inf` that LoadGen logs when it had too few queries."""
    return value if value and math.isfinite(value) else None
