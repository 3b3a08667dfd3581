"""Measure what the scored pass lost to waiting, to padding and to small batches."""

from dataclasses import dataclass

import numpy as np

from spanbench.analysis.tail.expected import usual_for_size
from spanbench.analysis.tail.recorded import Recorded
from spanbench.analysis.trace.intervals import Floats, Ints, sums
from spanbench.conf.choices import Scenario

_LEAST_SPREAD = 1.25
"""Large batches must be this many times the small ones to show the fixed cost of a call."""


@dataclass(frozen=True)
class CpuWaits:
    wait_ns: float
    """The sum over the workers and the framework's threads."""
    share: float
    """The wait as a share of the time that those threads were running or ready to run."""


@dataclass(frozen=True)
class QueryWaits:
    """The parts of the mean query's latency."""

    latency_ns: float
    queued_ns: float
    """Every worker was busy."""
    held_ns: float
    """A worker was free, and waited for the batch to fill."""


@dataclass(frozen=True)
class Rebatching:
    """What another way to form batches would save, as shares of the batches' time."""

    share: float
    """The share of the inputs or of the calls that is waste."""
    likely_gain: float
    most_gain: float


def cpu_waits(recorded: Recorded) -> CpuWaits | None:
    counters = recorded.counters
    if counters is None or "cpu_wait_ns" not in counters.totals:
        return None

    def risen_ns(own: str, of_pool: str) -> float:
        by_worker = [
            [
                np.maximum(np.diff(counters.totals[name][counters.worker == worker]), 0).sum()
                for name in (own, of_pool)
            ]
            for worker in np.unique(counters.worker)
        ]
        own_ns, pool_ns = np.array(by_worker).T
        # Every worker reads the same pool.
        return float(own_ns.sum() + pool_ns.max())

    wait_ns = risen_ns("cpu_wait_ns", "pool_wait_ns")
    return CpuWaits(wait_ns, wait_ns / max(1, wait_ns + risen_ns("cpu_ns", "pool_cpu_ns")))


def longest_stalls_ns(recorded: Recorded, count: int) -> float:
    """Return the time beyond the usual in the `count` batches that had the most of it."""
    usual_ns = usual_for_size(recorded.duration_ns[:, None], recorded.size)[:, 0]
    return float(np.sort(np.maximum(recorded.duration_ns - usual_ns, 0))[-count:].sum())


def query_waits(recorded: Recorded) -> QueryWaits | None:
    """Return None in a scenario that has no queue."""
    if recorded.due_ns is None:
        return None
    order = np.argsort(recorded.worker, kind="stable")
    follows = recorded.worker[order[1:]] == recorded.worker[order[:-1]]
    idle_ns = np.full(len(order), np.inf)
    before, after = order[:-1][follows], order[1:][follows]
    idle_ns[after] = np.maximum(recorded.start_ns[after] - recorded.end_ns[before], 0)
    batch = recorded.batch_of_sample
    waited_ns = np.maximum(recorded.start_ns[batch] - recorded.due_ns, 0)
    beside_idle_ns = np.minimum(waited_ns, idle_ns[batch])
    return QueryWaits(
        max(1, float((recorded.end_ns[batch] - recorded.due_ns).mean())),
        float((waited_ns - beside_idle_ns).mean()),
        float(np.minimum(beside_idle_ns, recorded.batch_delay_ns).mean()),
    )


def padded_rows_share(recorded: Recorded, padded_sizes: list[int]) -> float:
    place = np.minimum(np.searchsorted(padded_sizes, recorded.size), len(padded_sizes) - 1)
    return float(1 - recorded.size.sum() / np.take(padded_sizes, place).sum())


def padded_lengths(recorded: Recorded) -> Rebatching | None:
    """Return the gain if only samples of one length shared a batch."""
    if (values := recorded.sample_values) is None or not values.any():
        return None
    longest = recorded.greatest(values)
    run_values = longest * recorded.size
    costs_ns = _costs_ns(recorded, run_values)
    # Offline's query repeats its samples, so the batches of each length fill too.
    calls = len(recorded.size)
    if recorded.scenario is not Scenario.OFFLINE:
        if costs_ns is None:
            return None
        calls = _distinct_pairs(recorded.batch_of_sample, values)
    call_ns, value_ns = costs_ns or (0, recorded.duration_ns.sum() / run_values.sum())
    gain_ns = value_ns * (run_values.sum() - values.sum()) - call_ns * (calls - len(recorded.size))
    return Rebatching(
        float(1 - values.sum() / run_values.sum()),
        float(gain_ns / recorded.duration_ns.sum()),
        # The time of attention grows with the square of the length.
        float(1 - np.square(values, dtype=np.float64).sum() / (longest * run_values).sum()),
    )


def split_by_shape(recorded: Recorded, max_batch_size: int) -> Rebatching | None:
    """In MultiStream, return the gain if the samples of each query were padded to share batches."""
    values = recorded.sample_values
    if recorded.scenario is not Scenario.MULTI_STREAM or values is None or not np.ptp(values):
        return None
    query = np.unique(recorded.issued_ns, return_inverse=True)[1]
    count = int(query.max()) + 1
    sizes, longest = sums(query, recorded.size.astype(np.float64), count), np.zeros(count)
    np.maximum.at(longest, query, recorded.greatest(values))
    spare_calls = len(query) - np.ceil(sizes / max_batch_size).sum()
    if (costs_ns := _costs_ns(recorded, recorded.greatest(values) * recorded.size)) is None:
        return None
    call_ns, value_ns = costs_ns
    gain_ns = call_ns * spare_calls - value_ns * ((sizes * longest).sum() - values.sum())
    share = float(spare_calls / len(query))
    return Rebatching(share, float(gain_ns / recorded.duration_ns.sum()), share)


def _costs_ns(recorded: Recorded, values: Floats) -> tuple[float, float] | None:
    """Return the fixed time of a call and the time of each input value, if the batches show them.

    They come from a line between the smallest and the largest tenth of the batches.
    """
    low, high = np.quantile(values, [0.1, 0.9])
    (few, few_ns), (many, many_ns) = (
        (float(np.median(values[chosen])), float(np.median(recorded.duration_ns[chosen])))
        for chosen in (values <= low, values >= high)
    )
    if many < _LEAST_SPREAD * few or many == few:
        return None
    value_ns = max(0, (many_ns - few_ns) / (many - few))
    return max(0, few_ns - value_ns * few), value_ns


def _distinct_pairs(batch: Ints, values: Ints) -> int:
    return len(np.unique(batch * (values.max() + 1) + values))
