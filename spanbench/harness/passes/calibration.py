"""A few short LoadGen tests that find how fast the system is, before the real one is sized."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from spanbench.conf.choices import Scenario
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.loadgen_test import LoadGenTest
from spanbench.harness.protocol.preparation import Calibration, CalibrationRequest
from spanbench.harness.protocol.timings import TIMING_COLUMNS
from spanbench.harness.rules.drawing import draw_evenly
from spanbench.harness.rules.server_load import default_bound_ns, round_down, sustainable_qps
from spanbench.harness.sut.executor import Pipeline
from spanbench.harness.sut.loadgen import Hooks, require_a_success, run_test
from spanbench.store import layout
from spanbench.store.detail_log import DetailLog, latencies_ns, read_detail_log

PROBE_S = 0.4
_PROBE_SAMPLES = 64
_MAX_GROWTH = 30
_SERVER_HEADROOM = 1.5
_MIN_SERVER_PROBE_QUERIES = 100
_MAX_HALVINGS = 5
_TRIES_OF_A_SERVER = 4
_IN_FLIGHT = (4, 16, 64, 256, 1024, 4096)
_STILL_GROWING = 2.2


def samples_to_probe(timed: Sequence[int], max_batch_size: int) -> list[int]:
    """Return a few of the samples that will be timed, drawn evenly because they may be sorted."""
    places = draw_evenly(max(_PROBE_SAMPLES, max_batch_size), len(timed), seed=0)
    return [timed[place] for place in places] or list(timed)


class Calibrator:
    """Runs probes, which are LoadGen tests of about `PROBE_S` seconds, on a few samples."""

    def __init__(
        self, pipeline: Pipeline, connection: SupervisorConnection, loaded_count: int, log_dir: str
    ) -> None:
        self._pipeline, self._connection, self._log_dir = pipeline, connection, log_dir
        self._loaded_count = loaded_count

    def calibrate(self, request: CalibrationRequest) -> Calibration:
        if request.scenario is Scenario.SERVER:
            return self._server(request)
        if request.scenario.in_loadgen is Scenario.OFFLINE:
            return self._offline()
        return self._stream(request.scenario, request.samples_per_query)

    def _stream(self, scenario: Scenario, samples_per_query: int = 1) -> Calibration:
        settings = {"multi_stream_samples_per_query": samples_per_query}
        log, samples_per_second = self._probe_until_long_enough(scenario, settings, step=3)
        latencies = latencies_ns(log, scenario)
        return Calibration(min(latencies["mean"], latencies["p50"]), samples_per_second)

    def _offline(self) -> Calibration:
        at_once = self._pipeline.serving.samples_at_once
        _, samples_per_second = self._probe_until_long_enough(
            Scenario.OFFLINE, {"offline_expected_qps": 1.0}, step=at_once
        )
        return Calibration(at_once / samples_per_second * 1e9, samples_per_second)

    def _server(self, request: CalibrationRequest) -> Calibration:
        serving = self._pipeline.serving
        alone = self._stream(Scenario.SINGLE_STREAM)
        is_served = self._pipeline.served is not None
        max_rate = self._served_capacity(alone) if is_served else self._offline().samples_per_second
        service_ns = 1e9 / alone.samples_per_second
        delay_ns = serving.max_batch_delay_ms * 1e6
        bound_ns = request.server_bound_ns or default_bound_ns(service_ns, delay_ns)
        # At a modest rate most queries run alone, so batching's gain is not counted on.
        capacity = min(serving.workers * alone.samples_per_second, max_rate)
        capacity = max_rate if is_served else capacity
        qps = sustainable_qps(capacity, service_ns, bound_ns - delay_ns)
        is_tried = request.tries_server_rate and request.server_qps is None
        if is_tried and service_ns + delay_ns < bound_ns / 2:
            qps = self._lower_until_sustained(qps, (bound_ns + delay_ns) / 2)
        return Calibration(service_ns, max_rate, round_down(qps), bound_ns)

    def _served_capacity(self, alone: Calibration) -> float:
        """Put ever more requests in flight, until the server answers them little faster."""
        rate, pipeline = alone.samples_per_second, self._pipeline
        for in_flight in _IN_FLIGHT:
            serving = replace(pipeline.serving, workers=in_flight)
            loaded = Calibrator(
                replace(pipeline, serving=serving),
                self._connection,
                self._loaded_count,
                self._log_dir,
            )
            before, rate = rate, max(rate, loaded._offline().samples_per_second)
            if rate < _STILL_GROWING * before:
                break
        return rate

    def _lower_until_sustained(self, qps: float, p99_limit_ns: float) -> float:
        """Halve the rate until a probe somewhat above it keeps its p99 under the limit.

        A fast model is limited by the hand-off between threads, which only a trial shows.
        """
        for _ in range(_MAX_HALVINGS):
            trial_qps = qps * _SERVER_HEADROOM
            if trial_qps * PROBE_S < _MIN_SERVER_PROBE_QUERIES:
                break
            settings = {"server_target_qps": trial_qps}
            log, _ = self._probe(Scenario.SERVER, settings, round(trial_qps * PROBE_S))
            if latencies_ns(log, Scenario.SERVER)["p99"] <= p99_limit_ns:
                break
            qps /= 2
        return qps

    def _probe_until_long_enough(
        self, scenario: Scenario, settings: dict[str, Any], step: int
    ) -> tuple[DetailLog, float]:
        count = step
        samples_each = settings.get("multi_stream_samples_per_query", 1)
        while True:
            log, samples_per_second = self._probe(scenario, settings, count)
            took_s = count * samples_each / samples_per_second
            if took_s >= PROBE_S / 2:
                return log, samples_per_second
            count = step * math.ceil(count * min(_MAX_GROWTH, PROBE_S / took_s) / step)

    def _probe(
        self, scenario: Scenario, settings: dict[str, Any], count: int
    ) -> tuple[DetailLog, float]:
        """Run `count` queries, and return the detail log and the samples completed per second."""
        pipeline = self._pipeline
        if scenario is Scenario.SINGLE_STREAM:
            pipeline = replace(pipeline, serving=replace(pipeline.serving, workers=1))
        settings = settings | {"min_duration_ms": 0, "min_query_count": count}
        test = LoadGenTest(
            scenario, settings, self._loaded_count, self._loaded_count, self._log_dir
        )
        timings = run_test(test, pipeline, self._connection, Hooks())
        if timings.client and timings.client.failures:
            if not len(timings.table()) and count < _TRIES_OF_A_SERVER:
                return self._probe(scenario, settings, _TRIES_OF_A_SERVER)
            require_a_success(timings)
            for failure in timings.client.failures:
                self._connection.note(f"some requests failed in calibration ({failure.cause})")
        issued_ns, end_ns, size = (
            timings.table()[:, TIMING_COLUMNS.index(name)]
            for name in ("issued_ns", "end_ns", "size")
        )
        log = read_detail_log(Path(self._log_dir) / layout.DETAIL_LOG)
        return log, float(np.sum(size) / (end_ns.max() - issued_ns.min()) * 1e9)
