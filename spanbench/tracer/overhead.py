"""What tracing costs, from traced and untraced calls interleaved in one process.

Comparing the traced pass with the scored one would mostly measure how the machine drifted
between the two.
"""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from time import perf_counter_ns

MIN_PAIRS = 6
"""The fewest for which a distribution-free 95% interval of the median exists."""
MAX_PAIRS = 400
BUDGET_NS = 1_500_000_000
_MIN_READING_NS = 1_000_000
_SETTLE_BELOW_NS = 500_000_000

Variant = Callable[[], AbstractContextManager[Callable[[], object]]]
"""Switches tracing on or off, and yields the call to time."""


@dataclass(frozen=True)
class Ratio:
    ratio: float
    low: float
    high: float
    pairs: int


def measure_overhead(traced: Variant, untraced: Variant, budget_ns: int = BUDGET_NS) -> Ratio:
    call_ns = _time(untraced, calls=1, settle=True)
    calls = max(1, _MIN_READING_NS // max(call_ns, 1))
    # After a switch, caches are cold and the other variant's idle threads still spin for a while.
    settle = call_ns < _SETTLE_BELOW_NS
    order = random.Random(0)
    deadline_ns = perf_counter_ns() + budget_ns
    ratios: list[float] = []
    while len(ratios) < MIN_PAIRS or (len(ratios) < MAX_PAIRS and perf_counter_ns() < deadline_ns):
        times = {each: _time(each, calls, settle) for each in order.sample([traced, untraced], 2)}
        ratios.append(times[traced] / times[untraced])
    return median_with_interval(ratios)


def median_with_interval(ratios: Sequence[float]) -> Ratio:
    """The sign test's 95% interval, which heavy tails do not widen."""
    count = len(ratios)
    if count < MIN_PAIRS:
        raise ValueError(f"a 95% interval needs {MIN_PAIRS} pairs, not {count}")
    rank, tail = 0, 1
    while 40 * (tail + math.comb(count, rank + 1)) <= 2**count:
        rank += 1
        tail += math.comb(count, rank)
    ordered = sorted(ratios)
    return Ratio(statistics.median(ordered), ordered[rank], ordered[-1 - rank], count)


def _time(variant: Variant, calls: int, settle: bool) -> int:
    with variant() as call:
        if settle:
            call()
        start_ns = perf_counter_ns()
        for _ in range(calls):
            call()
        return perf_counter_ns() - start_ns
