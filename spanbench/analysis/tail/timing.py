"""Say when in the scored pass its slow queries came."""

from dataclasses import dataclass

import numpy as np

from spanbench.analysis.tail.scored import ScoredTail
from spanbench.analysis.trace.intervals import Floats, Ints

_MOST = 0.8
_START = 0.1
_LEAST_EVENTS = 5
_REGULAR = 0.1
_CHANCE = 0.001
_GROWTH = 1.5
_STAGES = 5


@dataclass(frozen=True)
class When:
    pattern: str
    """One of start, growing, periodic, late, once, bursts and throughout."""
    words: str


def when_slow(tail: ScoredTail) -> When:
    queries = tail.queries
    order = np.argsort(queries.due_ns, kind="stable")
    latency_ns, due_ns = queries.latency_ns[order], queries.due_ns[order]
    # The slowest 1% may be a random part of the stalls, so all of a like size are looked at.
    extra_ns = queries.latency_ns[tail.slow] - tail.median_latency_ns
    slow = np.flatnonzero(latency_ns >= tail.median_latency_ns + typical_delay_ns(extra_ns) / 2)
    # Queries that wait together are one event.
    ends_ns = np.maximum.accumulate(queries.end_ns[order][slow])
    events = slow[np.append(True, due_ns[slow[1:]] >= ends_ns[:-1])]
    count, time_s = queries.count, (due_ns - due_ns[0]) / 1e9
    if (slow < _START * count).mean() >= _MOST:
        return When("start", "at the start")
    if _grows(latency_ns, slow):
        return When("growing", "growing as the pass goes on")
    # Events that come evenly would hardly all miss the part before the first one.
    is_late = (1 - events[0] / count) ** len(events) < _CHANCE and events[0] > _START * count
    onset = f", from {time_s[events[0]]:.3g} s on" if is_late else ""
    if len(events) >= _LEAST_EVENTS:
        by_count, by_time = _period(events.astype(np.float64)), _period(time_s[events])
        if by_count and not (by_time and by_time[1] < by_count[1]):
            return When("periodic", f"periodically, every {by_count[0]:,.0f} queries{onset}")
        if by_time:
            return When("periodic", f"periodically, every {by_time[0]:.3g} s{onset}")
    if len(events) == 1:
        return When("once", f"once, after {time_s[events[0]]:.3g} s")
    gaps = np.diff(events)
    # Among random events, about a tenth of the gaps are this short.
    if len(events) >= _LEAST_EVENTS and (gaps <= max(1, 0.1 * count / len(events))).mean() >= 0.5:
        return When("bursts", "in bursts")
    return When("late", f"late{onset}") if is_late else When("throughout", "throughout the pass")


def typical_delay_ns(extra_ns: Floats) -> float:
    """Return the size of the delays that make up the middle of the time lost."""
    ordered_ns = np.sort(extra_ns)
    return float(ordered_ns[np.searchsorted(np.cumsum(ordered_ns), ordered_ns.sum() / 2)])


def _grows(latency_ns: Floats, slow: Ints) -> bool:
    """Return whether every query gets slower, or the slow ones get slower or more frequent."""
    stage = slow * _STAGES // len(latency_ns)
    series = [[np.median(each) for each in np.array_split(latency_ns, _STAGES)]]
    if len(counts := np.bincount(stage)) == _STAGES and len(slow) >= _STAGES * _LEAST_EVENTS:
        series.append(list(counts))
    series.append([np.quantile(each, 0.99) for each in np.array_split(latency_ns, _STAGES)])
    return any((np.diff(each) > 0).all() and each[-1] > _GROWTH * each[1] for each in series)


def _period(moments: Floats) -> tuple[float, float] | None:
    """Return the usual gap and the mean relative error, if most of the gaps are close to it."""
    gaps = np.diff(moments)
    period = float(np.median(gaps))
    if period <= 0 or (period == 1 and gaps.max() > 1):
        return None
    errors = np.abs(gaps / period - 1)
    is_regular = (errors <= _REGULAR).mean() >= _MOST and gaps.max() < 10 * period
    return (period, float(np.minimum(errors, _REGULAR).mean())) if is_regular else None
