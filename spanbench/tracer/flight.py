"""The flight recorder's choice of batches: a uniform sample, and those of the slowest queries.

It takes a bounded amount of memory, however long the pass is.
"""

import heapq
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from spanbench.tracer.hardware.meter import Readings

SLOWEST_SPANS = 250_000
_RECENT_BATCHES = 64


@dataclass(frozen=True)
class Retention:
    """How much of a pass is kept."""

    sample_size: int
    """The size of the uniform sample, in batches, or in queries if each has several batches."""
    sample_spans: int
    slowest: int = 200
    """How many of the slowest queries are kept."""
    queued: bool = False
    """Whether a query can wait for the batches of other queries."""
    samples_per_query: int | None = 1
    """It is None in Offline, whose one query is too large to keep or leave out as a whole."""


@dataclass(slots=True, eq=False)
class Batch:
    """A finished batch. Its tables are packed 64-bit integers, which the collector never walks."""

    thread: int
    start_ns: int
    end_ns: int
    size: int
    issued_ns: int
    """The issue time of its oldest query."""
    queries: bytes
    """Each query's issue time, and then each one's sample index."""
    query_count: int
    events: bytes
    """The events of its thread since that thread's previous batch. Its own event is the last."""
    spans: int
    readings: Readings | None = None
    other_threads: tuple[tuple[int, bytes], ...] = ()
    """The events of each thread that runs no batches, since the previous batch."""
    operators: bytes = b""
    gpu: bytes = b""
    number: int = 0
    """Its place among all the batches of the pass, in order of end."""
    first_query: int = 0
    """The number of queries that were answered before its own."""


_Group = tuple[Batch, ...]
"""Batches that are kept or left out together."""


class _Highest:
    """Holds exactly the groups whose keys are above a floor, which rises to keep to the limits."""

    def __init__(self, most_groups: int, most_spans: int) -> None:
        self._most_groups, self._most_spans = most_groups, most_spans
        self._heap: list[tuple[float, int, _Group]] = []
        self._spans = 0
        self.floor: float = -1

    def __len__(self) -> int:
        return len(self._heap)

    def batches(self) -> Iterator[Batch]:
        return (batch for *_, group in self._heap for batch in group)

    def add(self, key: float, group: _Group) -> None:
        if key > self.floor:
            heapq.heappush(self._heap, (key, group[0].number, group))
            self._spans += sum(batch.spans for batch in group)
            self._trim()

    def recount(self) -> None:
        self._spans = sum(batch.spans for batch in self.batches())
        self._trim()

    def _trim(self) -> None:
        heap = self._heap
        while len(heap) > self._most_groups or (self._spans > self._most_spans and len(heap) > 1):
            self.floor, _, group = heapq.heappop(heap)
            self._spans -= sum(batch.spans for batch in group)


class Flight:
    """Chooses among the batches of one pass. Only one thread at a time may use it."""

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        # The groups with the highest random keys are a uniform sample.
        self._random = random.Random().random
        self._sample = _Highest(retention.sample_size, retention.sample_spans)
        self._slowest = _Highest(retention.slowest, SLOWEST_SPANS)
        self._longest = _Highest(retention.slowest, SLOWEST_SPANS)
        """The batches that ran longest. One stall's victims could otherwise hide the next stall."""
        self._recent: deque[Batch] = deque()
        """Each recent batch that ran longer than all those after it."""
        self._parts: dict[int, tuple[list[Batch], int]] = {}
        """The batches and samples so far of each unfinished query, by its issue time."""
        self._offline_issued_ns: set[int] = set()
        self.batches = self.queries = 0

    @property
    def is_whole(self) -> bool:
        """Whether the uniform sample still holds every batch."""
        return self._sample.floor < 0

    @property
    def slowest_count(self) -> int:
        """This many of the slowest queries are all kept."""
        return self.queries if self.is_whole else len(self._slowest)

    def add(self, batch: Batch) -> None:
        batch.number, batch.first_query = self.batches, self.queries
        self.batches += 1
        samples_per_query = self._retention.samples_per_query
        if samples_per_query is None:
            self._offline_issued_ns.add(batch.issued_ns)
            self.queries = len(self._offline_issued_ns)
            batch.first_query = self.queries - 1
            self._sample.add(self._random(), (batch,))
            return
        group = (batch,) if batch.size >= samples_per_query else self._whole_query(batch)
        if not group:
            return
        self.queries += batch.query_count
        self._sample.add(self._random(), group)
        end_ns = batch.end_ns if len(group) == 1 else max(part.end_ns for part in group)
        if self._retention.queued:
            self._longest.add(batch.end_ns - batch.start_ns, group)
            group += self._cause_of_wait(batch)
        self._slowest.add(end_ns - batch.issued_ns, group)

    def sampled(self) -> set[Batch]:
        return set(self._sample.batches())

    def kept(self) -> list[Batch]:
        """Return the sampled and the slowest batches, in order of end."""
        found = {*self._sample.batches(), *self._slowest.batches(), *self._longest.batches()}
        return sorted(found, key=lambda batch: batch.number)

    def recount(self) -> None:
        """Apply the limits again, between two tests, after spans were added to kept batches."""
        self._recent.clear()
        for chosen in (self._sample, self._slowest, self._longest):
            chosen.recount()

    def _whole_query(self, batch: Batch) -> _Group:
        """Return the batches of this one's query if it is the last of them, and otherwise none."""
        parts, samples = self._parts.pop(batch.issued_ns, ([], 0))
        parts.append(batch)
        if samples + batch.size < (self._retention.samples_per_query or 0):
            self._parts[batch.issued_ns] = parts, samples + batch.size
            return ()
        for part in parts:
            part.first_query = batch.first_query
        return tuple(parts)

    def _cause_of_wait(self, batch: Batch) -> _Group:
        """Return the longest batch that ended while this one's oldest query waited or ran."""
        recent = self._recent
        while recent and recent[0].end_ns <= batch.issued_ns:
            recent.popleft()
        duration_ns = batch.end_ns - batch.start_ns
        while recent and recent[-1].end_ns - recent[-1].start_ns <= duration_ns:
            recent.pop()
        cause = (recent[0],) if recent else ()
        if len(recent) < _RECENT_BATCHES:
            recent.append(batch)
        return cause
