"""Split the time that batches took beyond their expected time, by the operating system's counters.

A window is the batches of one worker between two readings. It is one batch unless they are quick.
"""

from dataclasses import dataclass

import numpy as np

from spanbench.analysis.tail.recorded import Counters, Recorded
from spanbench.analysis.trace.intervals import Cover, Floats, Ints, ratios, sums

_HUGE_PAGE_NS = 500_000
"""One fault can clear a page of 2 MB, which may take this long."""
_LEAST_TICKS = 2
_OWN_WORK, _POOL_WORK = 0.5, 0.25
"""A worker that computes less than the first share of its time, while the framework's threads
compute more than the second, hands its work to them."""


@dataclass(frozen=True)
class Shares:
    """For each window, the share of its excess time that each cause took."""

    window: Ints
    """Each batch's window. A batch after its worker's last reading has one with no shares."""
    in_batch: dict[str, Floats]
    hand_over_wait: Floats
    """The share of the excess before a batch's start in which its worker waited for a CPU."""


def excess_shares(
    recorded: Recorded, counters: Counters, expected_ns: Floats, late_start_ns: Floats
) -> Shares:
    window, risen = _windows(recorded, counters)
    count = len(risen["cpu_ns"])
    busy_ns = sums(window, recorded.duration_ns, count)
    expected_ns = sums(window, expected_ns, count)
    is_read = (busy_ns > 0) & (np.arange(count) < count - 1)
    collecting = Cover(counters.collections_ns[:, 0], counters.collections_ns[:, 1])
    risen["gc_ns"] = sums(window, collecting.within(recorded.start_ns, recorded.end_ns), count)

    def usual_rate(name: str) -> float:
        is_known = name in risen and is_read.any()
        return float(np.median(risen[name][is_read] / busy_ns[is_read])) if is_known else 0

    def extra(name: str) -> Floats:
        return np.maximum(risen.get(name, 0) - usual_rate(name) * expected_ns, 0) * is_read

    excess_ns = np.maximum(busy_ns - expected_ns, 0) * is_read
    # A sandbox's CPU clock ticks only every 10 ms, and cannot tell what a shorter delay was.
    tick_ns = np.gcd.reduce(risen["cpu_ns"].astype(np.int64)) or np.inf
    is_resolved = excess_ns >= _LEAST_TICKS * tick_ns
    running_ns = np.minimum(extra("cpu_ns"), excess_ns)
    stopped_ns = excess_ns - running_ns

    late_ns = sums(window, late_start_ns, count)
    hand_over_ns = np.minimum(extra("cpu_wait_ns"), late_ns)
    wait_ns = _take(extra("cpu_wait_ns") - hand_over_ns, stopped_ns)
    switches = risen.get("voluntary_switches", np.zeros(count))
    if switches.any() or "cpu_wait_ns" in risen:
        # A thread that never slept could run all along. A hypervisor's theft shows only so.
        wait_ns += _take(np.where((switches == 0) & is_resolved, np.inf, 0), stopped_ns)
    gc_ns = _take(extra("gc_ns"), running_ns, stopped_ns)
    # A worker may either sleep or spin while one of the framework's threads waits for a CPU.
    wait_ns += _take(extra("pool_wait_ns"), stopped_ns, running_ns)
    throttled_ns = _take(risen.get("throttled_ns", np.zeros(count)) * is_read, wait_ns, stopped_ns)
    # Otherwise the pool's CPU time means nothing, as its threads spin while they wait for work.
    if usual_rate("cpu_ns") < _OWN_WORK and (pool := usual_rate("pool_cpu_ns")) > _POOL_WORK:
        running_ns += _take(extra("pool_cpu_ns") / max(1, pool), stopped_ns)
    faults = extra("minor_faults")
    in_kernel_ns = np.minimum(extra("system_ns"), faults * _HUGE_PAGE_NS)
    faults_ns = _take(np.maximum(faults * counters.fault_ns, in_kernel_ns), running_ns)
    faults_ns += _take(np.where(extra("major_faults") >= 1, np.inf, 0), stopped_ns)
    if "cpu_wait_ns" not in risen:
        # A thread that both slept and lost its CPU does not say for how long it did each.
        stopped_ns *= extra("involuntary_switches") < 1
    # A host thread may spin or sleep while it waits for an accelerator, so neither shows a cause.
    is_telling = is_resolved & (not recorded.on_accelerator)
    parts_ns = {
        "compute": running_ns * is_telling,
        "blocked": stopped_ns * is_telling,
        "cpu_wait": wait_ns,
        "throttled": throttled_ns,
        "page_faults": faults_ns,
        "gc": gc_ns,
    }
    shares = {name: np.nan_to_num(ratios(each, excess_ns)) for name, each in parts_ns.items()}
    return Shares(window, shares, np.nan_to_num(ratios(hand_over_ns, late_ns)))


def _take(wanted_ns: Floats, *sources_ns: Floats) -> Floats:
    """Subtract up to `wanted_ns` from the sources in turn, and return how much there was."""
    taken_ns = np.zeros_like(sources_ns[0])
    for source_ns in sources_ns:
        part_ns = np.minimum(wanted_ns - taken_ns, source_ns)
        source_ns -= part_ns
        taken_ns += part_ns
    return taken_ns


def _windows(recorded: Recorded, counters: Counters) -> tuple[Ints, dict[str, Floats]]:
    """Return each batch's window, and how far each counter rose in each window."""
    count = len(counters.end_ns)
    window = np.full(len(recorded.size), count)
    risen = {name: np.zeros(count + 1) for name in counters.totals}
    for worker in np.unique(counters.worker):
        readings = np.flatnonzero(counters.worker == worker)
        batches = np.flatnonzero(recorded.worker == worker)
        following = np.searchsorted(counters.end_ns[readings[1:]], recorded.end_ns[batches])
        window[batches] = np.append(readings[1:], count)[following]
        for name, totals in counters.totals.items():
            risen[name][readings[1:]] = np.maximum(np.diff(totals[readings]), 0)
    return window, risen
