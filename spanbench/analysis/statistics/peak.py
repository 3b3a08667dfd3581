"""Read the probes of a search for Server's peak rate, and choose the next rate to try."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spanbench.analysis.statistics.repeats import parts
from spanbench.analysis.statistics.scored_pass import batch_times_ns
from spanbench.errors import InputError
from spanbench.store import layout
from spanbench.store.detail_log import read_detail_log
from spanbench.store.result import is_served, setting
from spanbench.store.run_folder import Run

MAX_PROBES = 12
PRECISION = 1.05
"""The search ends once the lowest failed rate is within this factor of the highest passed rate."""
CONFIRMING_SHARES = (1, 0.95, 0.85, 0.7)
"""The shares of the rate found at which to confirm it. Each is tried if the last one failed."""
_FIRST_SHARE = 0.6
_STEP_PAST_CAPACITY = 1.25
_MAX_LAG_SHARE = 0.03
_BATCHES_TO_DRAIN = 2
_EARLY_SHARE = 0.1


@dataclass(frozen=True)
class Probe:
    """The outcome of one Server pass at one rate."""

    qps: float
    valid: bool
    kept_up: bool
    latency_ns: dict[str, int]
    mean_batch_size: float
    confirming: bool
    too_few_queries: bool = False
    """The bound was met, but there were too few queries for LoadGen's early-stopping rule."""
    machine_was_busy: bool = False
    failed_requests: int = 0
    client_was_the_limit: bool = False

    @property
    def passed(self) -> bool:
        return self.valid and self.kept_up


def probes_of(run: Run) -> list[Probe]:
    """Return the run's probes, of which there are none unless it searched for its peak."""
    return [read_probe(part) for part in parts(run, layout.PROBES)]


def read_probe(run: Run) -> Probe:
    performance = run.performance
    assert performance is not None, "a probe's folder is made once its pass has finished"
    return Probe(
        setting(run, "qps"),
        performance.valid,
        performance.valid and kept_up(run, performance.queries),
        performance.latency_ns,
        performance.mean_batch_size,
        confirming=bool(setting(run, "confirming")),
        too_few_queries="early_stopping" in performance.failed_rules,
        machine_was_busy=bool(performance.competing_cores),
        failed_requests=sum(performance.errors.values()),
        client_was_the_limit=bool(performance.client and performance.client.was_the_limit),
    )


def kept_up(run: Run, queries: int) -> bool:
    """Whether queries were answered as fast as they arrived.

    LoadGen calls a pass VALID even if its queue keeps growing, so long as the pass ends before the
    latency reaches the bound.
    """
    logged = read_detail_log(path := run.folder / layout.PERFORMANCE / layout.DETAIL_LOG).values
    try:
        arriving_s: float = queries / logged["result_scheduled_samples_per_sec"]
        lag_s: float = queries / logged["result_completed_samples_per_sec"] - arriving_s
    except KeyError as key:
        raise InputError(f"{path} is cut off: it has no {key}") from None
    times_ns = batch_times_ns(run)
    if is_served(run):
        # A request's time includes the server's queue, which only the first ones find empty.
        times_ns = times_ns[: math.ceil(_EARLY_SHARE * len(times_ns))]
    batch_s = float(np.median(times_ns)) / 1e9
    delay_s: float = setting(run, "max_batch_delay_ms") / 1000
    return lag_s <= _MAX_LAG_SHARE * arriving_s + _BATCHES_TO_DRAIN * batch_s + delay_s


def first_rate(capacity_qps: float) -> float:
    return tidy(_FIRST_SHARE * capacity_qps)


def highest_passed(probes: Sequence[Probe]) -> float | None:
    return max((probe.qps for probe in probes if probe.passed), default=None)


def next_rate(probes: Sequence[Probe], capacity_qps: float, lowest_qps: float) -> float | None:
    """Return the next rate to try, or None if the search is over.

    `capacity_qps` is the estimated rate at full load. It only guides the size of the steps.
    """
    if len(probes) >= MAX_PROBES:
        return None
    passed = highest_passed(probes)
    failed = min((probe.qps for probe in probes if not probe.passed), default=math.inf)
    if passed is None:
        lower = tidy(min(failed / 2, _FIRST_SHARE * capacity_qps))
        return lower if lower >= lowest_qps else None
    if failed == math.inf:
        # Steps grow with the distance from the capacity, in case that was mismeasured.
        beyond = passed * min(2, _STEP_PAST_CAPACITY * passed / capacity_qps)
        return tidy(max(capacity_qps, beyond, passed * PRECISION))
    return tidy(math.sqrt(passed * failed)) if failed > passed * PRECISION else None


def tidy(qps: float) -> float:
    """Round a rate to three significant digits."""
    return float(f"{qps:.3g}")
