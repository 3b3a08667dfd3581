"""The reasons why a run is INVALID. Each says what happened, and which flag and value to try."""

from collections.abc import Iterator
from typing import NamedTuple

from spanbench.conf.choices import Scenario
from spanbench.conf.user_conf import field_for
from spanbench.harness.protocol.preparation import Calibration
from spanbench.harness.rules.load_settings import LoadGenSettings, early_stopping_minimum
from spanbench.harness.rules.server_load import round_down, round_up
from spanbench.harness.rules.sizing import OFFLINE_HEADROOM
from spanbench.store.detail_log import DetailLog
from spanbench.store.result import ValidityRule

# LoadGen logs all of these errors under one key, so only their words tell them apart.
_OVERLOADED = "Too many outstanding queries"
_RAN_OUT = "Ran out of generated queries"
_MAXIMUMS = {"Max query count": "max_query_count", "Max test duration": "max_duration"}
_KEEPING_UP = 0.9
"""The model kept up if it completed queries at this share of the rate at which they came."""


class InvalidReason(NamedTuple):
    rule: ValidityRule
    text: str


def invalid_reasons(
    log: DetailLog,
    loadgen: LoadGenSettings,
    calibration: Calibration,
    duration_s: float,
    batch_delay_ms: float,
) -> list[InvalidReason]:
    """Return the rules that the run broke, which are none if it is valid.

    An error in LoadGen's log makes the run invalid, although LoadGen's own verdict ignores it.
    """
    explainer = _Explainer(log, loadgen, calibration, duration_s, batch_delay_ms)
    if log.values["result_validity"] == "VALID" and not log.errors:
        return list(explainer.whole_queries_with_tokens())
    loadgens_reason = log.values.get("result_invalid_reason") or "it gave no reason"
    return list(explainer.reasons()) or [
        InvalidReason("loadgen_error", f"LoadGen judged the run INVALID: {loadgens_reason}")
    ]


def finished_too_soon(log: DetailLog, loadgen: LoadGenSettings) -> bool:
    """Return whether the only fault is that the pass ran faster than calibration predicted."""
    if loadgen.scenario is Scenario.SERVER or log.values["result_min_duration_met"]:
        return False
    key = "target_qps" if loadgen.scenario is Scenario.OFFLINE else "target_latency"
    return (
        not loadgen.from_user(field_for(key, loadgen.scenario))
        and not loadgen.values["performance_issue_unique"]
        and all(_RAN_OUT in error for error in log.errors)
    )


class _Explainer:
    """Works out from a detail log which rules a run broke, and what would fix it."""

    def __init__(
        self,
        log: DetailLog,
        loadgen: LoadGenSettings,
        calibration: Calibration,
        duration_s: float,
        batch_delay_ms: float,
    ) -> None:
        self._results, self._errors = log.values, log.errors
        self._loadgen, self._settings = loadgen, loadgen.values
        self._calibration = calibration
        self._duration_s, self._batch_delay_ms = duration_s, batch_delay_ms

    def reasons(self) -> Iterator[InvalidReason]:
        explained = (_OVERLOADED, _RAN_OUT, *_MAXIMUMS)
        for error in dict.fromkeys(self._errors):
            if not any(text in error for text in explained):
                yield InvalidReason("loadgen_error", f"LoadGen logged an error: {error}")
        cap = next((key for text, key in _MAXIMUMS.items() if self._logged(text)), None)
        if cap == "max_duration" and self._loadgen.sources["max_duration_ms"] == "flag":
            yield self._out_of_time()
        elif cap:
            text = f"The pass ended early because it reached {cap}. Remove that from user.conf"
            yield InvalidReason("ended_early", text)
        elif self._logged(_OVERLOADED):
            yield self._overload()
        elif self._settings["performance_issue_unique"]:
            yield InvalidReason(
                "minimum_duration",
                "The pass was too short because each sample was sent only once. "
                "Remove performance_issue_unique from user.conf",
            )
        elif not self._results["result_min_duration_met"] or self._logged(_RAN_OUT):
            yield self._too_short()
        elif self._judged_on_tokens:
            yield from list(self.whole_queries_with_tokens()) or self._token_bounds()
        elif not self._results.get("result_perf_constraints_met", True):
            yield self._over_the_bound()
        elif not self._results.get("early_stopping_met", True):
            yield self._too_few_queries()

    @property
    def _judged_on_tokens(self) -> bool:
        return self._loadgen.scenario is Scenario.SERVER and self._settings["use_token_latencies"]

    def whole_queries_with_tokens(self) -> Iterator[InvalidReason]:
        """Apply `--max-latency-ms` to a run with tokens, where LoadGen checks only their bounds."""
        if not (self._judged_on_tokens and self._bound_ms):
            return
        count = self._results["result_query_count"]
        late = self._results["result_overlatency_query_count"]
        percentile = self._settings["server_target_latency_percentile"]
        if late > count * (1 - percentile):
            yield self._over_the_bound()
        elif count < early_stopping_minimum(Scenario.SERVER, percentile, late):
            yield self._too_few_queries()

    def _token_bounds(self) -> Iterator[InvalidReason]:
        for key, flag, name, slowest in (
            (
                "ttft_latency",
                "--max-ttft-ms",
                "time to first token",
                "result_first_token_max_latency_ns",
            ),
            (
                "tpot_latency",
                "--max-tpot-ms",
                "time per output token",
                "result_time_to_output_token_max",
            ),
        ):
            bound_ms, slowest_ms = self._settings[key] / 1e6, self._results[slowest] / 1e6
            if slowest_ms > bound_ms:
                yield InvalidReason(
                    "token_bound",
                    f"Too many queries exceeded the {_plain(bound_ms)} ms bound on the {name}. "
                    f"Try {self._lower_rate()} or {flag} {_plain(round_up(1.5 * slowest_ms))}",
                )

    def _logged(self, text: str) -> bool:
        return any(text in error for error in self._errors)

    def _out_of_time(self) -> InvalidReason:
        count = self._results["result_query_count"]
        is_server = self._loadgen.scenario is Scenario.SERVER
        needed = self._results[
            "generated_query_count" if is_server else "effective_min_query_count"
        ]
        duration_s = self._settings["min_duration_ms"] / 1000
        whole_s = max(duration_s, self._duration_s * needed / count)
        needs = f"{needed:,} queries" if needed > count else f"{duration_s:g} s"
        return InvalidReason(
            "ended_early",
            f"The pass reached --max-duration after {count:,} queries in {self._duration_s:.3g} s, "
            f"but it needs {needs}. Try --max-duration {_plain(round_up(1.2 * whole_s))}",
        )

    def _too_short(self) -> InvalidReason:
        if self._loadgen.scenario is Scenario.OFFLINE:
            # A run that was over in a moment understates the rate.
            fastest = max(
                self._results["result_samples_per_second"], self._calibration.samples_per_second
            )
            rate = round_up(fastest * OFFLINE_HEADROOM**2)
            advice = f"The expected rate was too low. Try --qps {_plain(rate)}"
        else:
            latency_ms = round_down(self._duration_s * 1000 / self._results["result_query_count"])
            advice = (
                "The expected latency was too high. Give --user-conf a file with the line "
                f"*.{self._loadgen.scenario}.target_latency = {_plain(latency_ms)}"
            )
        return InvalidReason(
            "minimum_duration",
            f"The queries ran out after {self._duration_s:.3g} s, but the minimum duration is "
            f"{self._settings['min_duration_ms'] / 1000:g} s. {advice}",
        )

    def _overload(self) -> InvalidReason:
        limit = self._settings["server_max_async_queries"]
        if self._loadgen.from_user("server_max_async_queries"):
            advice = f"Remove max_async_queries from user.conf, or try {self._lower_rate()}"
        else:
            advice = self._server_advice(keeping_up=False)
        return InvalidReason(
            "latency_bound",
            f"The pass was stopped because more than {limit:,} queries were waiting. {advice}",
        )

    def _over_the_bound(self) -> InvalidReason:
        results = self._results
        allowed_percent = 100 - 100 * self._settings["server_target_latency_percentile"]
        keeping_up = results["result_completed_samples_per_sec"] > (
            _KEEPING_UP * results["result_scheduled_samples_per_sec"]
        )
        return InvalidReason(
            "latency_bound",
            f"{results['result_overlatency_query_count']:,} of {results['result_query_count']:,} "
            f"queries exceeded the {_plain(self._bound_ms)} ms latency bound "
            f"(at most {allowed_percent:.3g}% are allowed to). {self._server_advice(keeping_up)}",
        )

    def _too_few_queries(self) -> InvalidReason:
        scenario, count = self._loadgen.scenario, self._results["result_query_count"]
        late = self._results.get("result_overlatency_query_count", 0)
        percentile = self._settings[field_for("target_latency_percentile", scenario)]
        needed = early_stopping_minimum(scenario, percentile, late)
        ran = "1 query" if count == 1 else f"{count:,} queries"
        text = f"The pass ran {ran}, but MLPerf's early stopping rule needs {needed:,}"
        if late:
            advice = self._server_advice(keeping_up=True)
            text += f" when {late:,} of them exceeded the latency bound. {advice}"
        else:
            longer_s = _plain(round_up(1.2 * self._duration_s * needed / count))
            text += f". Try --duration {longer_s}, or set min_query_count = {needed} in user.conf"
        return InvalidReason("early_stopping", text)

    @property
    def _bound_ms(self) -> float:
        return float(self._settings["server_target_latency_ns"] / 1e6)

    def _server_advice(self, keeping_up: bool) -> str:
        """Return the likely cause of late queries, if one is known, and the flags to try."""
        slowest_ms = self._results["result_max_latency_ns"] / 1e6
        looser = f"--max-latency-ms {_plain(round_up(1.5 * slowest_ms))}"
        alone_ms = self._calibration.query_ns / 1e6
        fastest_ms = max(self._results["result_min_latency_ns"] / 1e6, alone_ms)
        if keeping_up and alone_ms < self._bound_ms < 2 * self._batch_delay_ms + alone_ms:
            delay_ms = _plain(round_down((self._bound_ms - alone_ms) / 4))
            return f"Queries wait too long for a batch to fill. Try --max-batch-delay-ms {delay_ms}"
        if not self._bound_ms:
            return f"Try {self._lower_rate()}"
        if fastest_ms < self._bound_ms:
            return f"Try {self._lower_rate()}" + (f" or {looser}" if keeping_up else "")
        if not keeping_up:
            looser = f"{self._lower_rate()} --max-latency-ms {_plain(round_up(20 * fastest_ms))}"
        return f"A single query takes {fastest_ms:.3g} ms. Try {looser}"

    def _lower_rate(self) -> str:
        served = min(
            self._settings["server_target_qps"], self._results["result_completed_samples_per_sec"]
        )
        rate = min(served / 2, self._calibration.server_qps or served)
        return f"--qps {_plain(round_down(rate))}"


def _plain(value: float) -> str:
    """Format a number with no exponent or comma, so that it can be given to a flag."""
    return f"{value:f}".rstrip("0").rstrip(".")
