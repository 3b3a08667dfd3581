"""Split the latency of the scored pass's queries into causes."""

import math
from dataclasses import dataclass

import numpy as np

from spanbench.analysis.tail.counters import excess_shares
from spanbench.analysis.tail.expected import STALL, expected_times
from spanbench.analysis.tail.recorded import Recorded
from spanbench.analysis.trace.intervals import Floats, Ints, Mask, ratios, shared, sums
from spanbench.conf.choices import Scenario

SLOW_SHARE = 0.01
LEAST_QUERIES = 10
_MEDIAN_BAND = 0.05
"""The median is represented by this share of the queries on each side of it, to reduce noise."""
_LEAST_NS = 50_000
"""Interrupts delay any program by less than this."""
_LEAST_SHARE = 0.05
_RECURRING = 0.2
_RARE_TIMES_MEDIAN, _RARE_NS = 2, 1_000_000


@dataclass(frozen=True)
class Cause:
    key: str
    kind: str
    name: str
    least: float
    """To be more than noise, it must add this share of the median latency to a query."""


CAUSES = (
    Cause("queue", "queue", "queue", 0.1),
    Cause("batch_size", "batch_size", "batch size", 0.1),
    Cause("length", "input", "long inputs or outputs", 0.1),
    Cause("samples", "input", "slow samples", 0.5),
    # The same work can take nearly twice as long beside a busy hardware thread.
    Cause("compute", "compute", "more computing", 1),
    Cause("blocked", "blocked", "blocked", 0.5),
    Cause("cpu_wait", "cpu_wait", "waiting for a CPU", 0.5),
    Cause("throttled", "cpu_wait", "throttled by a CPU quota", 0.25),
    Cause("page_faults", "page_faults", "page faults", 0.25),
    Cause("gc", "gc", "garbage collection", 0.1),
    Cause("unexplained", "unexplained", "unexplained", math.inf),
)
COLUMN = {cause.key: number for number, cause in enumerate(CAUSES)}
UNEXPLAINED = COLUMN["unexplained"]


def slow_and_middle(latency_ns: Floats) -> tuple[Ints, Ints]:
    """Return the slowest 1% of the queries, the slowest first, and those around the median."""
    order, count = np.argsort(latency_ns, kind="stable"), len(latency_ns)
    reach = int(count * _MEDIAN_BAND)
    slow = order[::-1][: math.ceil(count * SLOW_SHARE)]
    return slow, order[count // 2 - reach : count // 2 + reach + 1]


class ScoredQueries:
    """The queries of a pass. Offline is one query, so there each batch stands for one.

    A part is the piece of a query that one batch serves. A query larger than a batch has several.
    """

    def __init__(self, recorded: Recorded) -> None:
        self.part_batch = self.part_query = np.arange(len(recorded.size))
        self.due_ns = recorded.start_ns
        if recorded.due_ns is not None:
            self.part_batch, self.due_ns = recorded.batch_of_sample, recorded.due_ns
            self.part_query = np.arange(len(self.due_ns))
        elif recorded.scenario is not Scenario.OFFLINE:
            self.due_ns, self.part_query = np.unique(recorded.issued_ns, return_inverse=True)
        self.count = len(self.due_ns)
        start_ns, end_ns = recorded.start_ns[self.part_batch], recorded.end_ns[self.part_batch]
        self.end_ns = self.due_ns.copy()
        np.maximum.at(self.end_ns, self.part_query, end_ns)
        self.latency_ns = (self.end_ns - self.due_ns).astype(np.float64)
        served_ns = duration_ns = (end_ns - start_ns).astype(np.float64)
        if self.count < len(self.part_query):
            served_ns = shared(self.part_query, start_ns, end_ns)
        self.part_weight = np.nan_to_num(ratios(served_ns, duration_ns))


class ScoredTail:
    """The slowest queries against the median ones. Each vector has an entry for each of `CAUSES`.

    A cause's time includes the time that queries spent queueing behind a batch that it stalled.
    """

    def __init__(self, recorded: Recorded, queries: ScoredQueries) -> None:
        self.recorded, self.queries = recorded, queries
        self.expected = expected_times(recorded)
        self._expected_ns = self.expected.total_ns
        self._excess_ns = recorded.duration_ns - self._expected_ns
        self._usual_ns = float(np.median(self.expected.for_size_ns))
        self._hand_over_ns = self._hand_overs_ns()
        self._late_ns = np.maximum(self._hand_over_ns - np.median(self._hand_over_ns), 0)
        self._shares = recorded.counters and excess_shares(
            recorded, recorded.counters, self._expected_ns, self._late_ns
        )
        self.slow, self.middle = slow_and_middle(queries.latency_ns)
        each_ns, behind_ns = self._of_queries(self.slow)
        self.slow_ns, self.behind_ns = each_ns.mean(axis=0), behind_ns.mean(axis=0)
        self.median_ns = self._of_queries(self.middle)[0].mean(axis=0)
        self.each_extra_ns = each_ns - self.median_ns
        """A row for each slow query."""
        self.median_latency_ns = float(queries.latency_ns[self.middle].mean())
        self.slow_latency_ns = float(queries.latency_ns[self.slow].mean())

    def named(self) -> Mask:
        """Return which causes stand out from noise and account for a fair part of the tail."""
        extra_ns, median_ns = self.slow_ns - self.median_ns, self.median_latency_ns
        least_ns = np.maximum([cause.least * median_ns for cause in CAUSES], _LEAST_NS)
        hit = (self.each_extra_ns >= least_ns).sum(axis=0)
        recurs = hit >= max(2, _RECURRING * len(self.slow))
        is_large = extra_ns >= max(_RARE_TIMES_MEDIAN * median_ns, _RARE_NS)
        matters = extra_ns >= _LEAST_SHARE * (self.slow_latency_ns - median_ns)
        found: Mask = (recurs | is_large) & matters
        found[UNEXPLAINED] = False
        return found

    def is_long(self) -> bool:
        """Return whether the tail is more than noise, whatever its causes."""
        median_ns, slow_ns = self.median_latency_ns, self.queries.latency_ns[self.slow]
        is_large = self.slow_latency_ns - median_ns >= max(_RARE_TIMES_MEDIAN * median_ns, _RARE_NS)
        return is_large or bool(np.median(slow_ns) - median_ns >= max(median_ns, _LEAST_NS))

    def stalls_ns(self, cause: int) -> Floats:
        """Return the time that this cause added to each batch that it slowed notably."""
        least_ns = max(_LEAST_NS, self._usual_ns / 4)
        added_ns = self._of_batches(np.flatnonzero(self._excess_ns >= least_ns))[:, cause]
        return added_ns[added_ns >= least_ns]

    def batches_of(self, chosen: Ints) -> Ints:
        return self.queries.part_batch[np.isin(self.queries.part_query, chosen)]

    def _of_batches(self, batches: Ints) -> Floats:
        """Return a vector for each batch, of its time beyond that of a usual batch."""
        found_ns, expected = np.zeros((len(batches), len(CAUSES))), self.expected
        found_ns[:, COLUMN["batch_size"]] = expected.for_size_ns[batches] - self._usual_ns
        found_ns[:, COLUMN["length"]] = expected.for_length_ns[batches]
        found_ns[:, COLUMN["samples"]] = expected.for_samples_ns[batches]
        if self._shares:
            excess_ns = np.maximum(self._excess_ns[batches], 0)
            for key, shares in self._shares.in_batch.items():
                found_ns[:, COLUMN[key]] = shares[self._shares.window[batches]] * excess_ns
        beyond_ns = self.recorded.duration_ns[batches] - self._usual_ns
        found_ns[:, UNEXPLAINED] = beyond_ns - found_ns.sum(axis=1)
        return found_ns

    def _of_late_starts(self, batches: Ints, late_ns: Floats) -> Floats:
        found_ns = np.zeros((len(batches), len(CAUSES)))
        share = self._shares.hand_over_wait[self._shares.window[batches]] if self._shares else 0
        found_ns[:, COLUMN["cpu_wait"]] = late_ns * share
        found_ns[:, UNEXPLAINED] = late_ns * (1 - share)
        return found_ns

    def _of_queries(self, chosen: Ints) -> tuple[Floats, Floats]:
        """Return a vector for each query, and the part of it that was spent behind stalls."""
        queries = self.queries
        place = np.full(queries.count, -1)
        place[chosen] = np.arange(len(chosen))
        parts = np.flatnonzero(place[queries.part_query] >= 0)
        query, batches = place[queries.part_query[parts]], queries.part_batch[parts]
        each_ns = np.zeros((len(chosen), len(CAUSES)))
        np.add.at(each_ns, query, self._of_batches(batches) * queries.part_weight[parts, None])
        behind_ns = np.zeros_like(each_ns)
        if self.recorded.due_ns is not None:
            batches, due_ns = queries.part_batch[chosen], queries.due_ns[chosen]
            waited_ns = np.maximum(self.recorded.start_ns[batches] - due_ns, 0)
            queued_ns = np.maximum(waited_ns - self._hand_over_ns[batches], 0)
            each_ns += self._of_late_starts(batches, np.minimum(self._late_ns[batches], waited_ns))
            behind_ns = self._behind_ns(batches, due_ns, queued_ns)
            each_ns += behind_ns
            each_ns[:, COLUMN["queue"]] = queued_ns - behind_ns.sum(axis=1)
        elif queries.count < len(queries.part_query):
            # A query whose samples differ in shape can need more batches than the median one.
            weights = sums(query, queries.part_weight[parts], len(chosen))
            each_ns[:, COLUMN["batch_size"]] += (weights - 1) * self._usual_ns
        each_ns[:, UNEXPLAINED] += queries.latency_ns[chosen] - each_ns.sum(axis=1)
        return each_ns, behind_ns

    def _oldest_due_ns(self) -> Ints:
        return self.queries.due_ns.take(np.cumsum(self.recorded.size) - self.recorded.size)

    def _hand_overs_ns(self) -> Floats:
        """Return how long each batch took to start, once it was due and its worker was free."""
        recorded = self.recorded
        if recorded.due_ns is None:
            return np.zeros(len(recorded.size))
        ready_ns = self._oldest_due_ns() + recorded.batch_delay_ns
        if not recorded.is_served:
            order = np.argsort(recorded.worker, kind="stable")
            follows = recorded.worker[order[1:]] == recorded.worker[order[:-1]]
            before, after = order[:-1][follows], order[1:][follows]
            ready_ns[after] = np.maximum(ready_ns[after], recorded.end_ns[before])
        return np.asarray(np.maximum(recorded.start_ns - ready_ns, 0), np.float64)

    def _behind_ns(self, batches: Ints, due_ns: Ints, queued_ns: Floats) -> Floats:
        """Return how much of each query's wait is the backlog that stalls left, by their cause."""
        recorded, usual_ns = self.recorded, self.expected.for_size_ns
        behind_ns = np.zeros((len(batches), len(CAUSES)))
        lost_ns = recorded.duration_ns + self._late_ns - usual_ns
        stalls = np.flatnonzero(lost_ns > np.maximum((STALL - 1) * usual_ns, _LEAST_NS))
        if recorded.is_served or not len(stalls):
            return behind_ns
        added_ns = np.maximum(self._of_batches(stalls), 0)
        added_ns[:, COLUMN["batch_size"]] = 0
        added_ns += self._of_late_starts(stalls, self._late_ns[stalls])
        # A stalled worker holds up only its own share of the queue.
        added_ns /= recorded.worker.max() + 1
        since_ns = due_ns
        if recorded.scenario is Scenario.SERVER:
            # A backlog outlasts its stall, until a batch takes only queries that came just now.
            previous_ns = np.append(recorded.start_ns[0], recorded.start_ns[:-1])
            oldest_ns = self._oldest_due_ns()
            is_clear = oldest_ns >= previous_ns
            cleared_ns = np.maximum.accumulate(np.where(is_clear, previous_ns, oldest_ns.min()))
            since_ns = np.minimum(cleared_ns[batches], due_ns)
        begin_ns = recorded.start_ns[stalls] - self._late_ns[stalls]
        until_ns = recorded.start_ns[batches] - self._hand_over_ns[batches]
        edges_ns = np.concatenate([begin_ns, recorded.end_ns[stalls]])
        order = np.argsort(edges_ns, kind="stable")
        for cause in np.flatnonzero(added_ns.any(axis=0)):
            rate = added_ns[:, cause] / (recorded.end_ns[stalls] - begin_ns)
            rates = np.cumsum(np.concatenate([rate, -rate])[order])[:-1]
            total_ns = np.append(0, np.cumsum(rates * np.diff(edges_ns[order])))
            before_ns, after_ns = np.interp([since_ns, until_ns], edges_ns[order], total_ns)
            behind_ns[:, cause] = np.maximum(after_ns - before_ns, 0)
        all_ns = behind_ns.sum(axis=1)
        scaled: Floats = behind_ns * np.minimum(queued_ns / np.maximum(all_ns, 1), 1)[:, None]
        return scaled
