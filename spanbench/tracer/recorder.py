"""Recording spans during a timed pass.

A span only appends integers to its thread's list. After a batch has sent its responses, the list
is packed and offered to the flight recorder, which keeps a bounded number of batches.
"""

import gc
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import wraps
from time import perf_counter_ns
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from spanbench.tracer.clocks import wall_clock_offset_ns
from spanbench.tracer.flight import Batch, Flight, Retention
from spanbench.tracer.gpu_records import GpuRecord
from spanbench.tracer.hardware.meter import HardwareMeter
from spanbench.tracer.operators import Capture, Operator
from spanbench.tracer.profiled_batches import NO_BATCH, Moment, launch_moments, running_batches
from spanbench.tracer.recording import (
    EVENT_WIDTH,
    GPU_WIDTH,
    KEPT_AS_SLOWEST,
    Attributes,
    Column,
    Recording,
    Site,
)

MAX_SPANS = 2_000_000
"""The parent process needs about 1 GB to store this many spans."""
LARGE_SAMPLE = Retention(sample_size=20_000, sample_spans=MAX_SPANS)
"""This keeps the whole of almost any pass whose length the user chose."""
_INT_BYTES = 8
_OPERATOR_WIDTH = 5
_CORRELATION_BITS = 40

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
RunBatch = Callable[[list[int], list[int], Sequence[int]], None]


class _Alive:
    """An object that is freed when its thread ends."""


@dataclass(eq=False)
class _ThreadBuffer:
    thread: int
    alive: "weakref.ref[_Alive]"
    events: list[int] = field(default_factory=list)
    """The site, start and end of each span in turn, until a batch takes them."""
    runs_batches: bool = False


class _PerThread(threading.local):
    def __init__(self, buffers: list[_ThreadBuffer]) -> None:
        self.alive = _Alive()
        self.buffer = _ThreadBuffer(threading.get_native_id(), weakref.ref(self.alive))
        self.events = self.buffer.events
        buffers.append(self.buffer)


class Recorder:
    """Collects the spans of one pass from every thread, timed by `perf_counter_ns`."""

    def __init__(
        self, retention: Retention = LARGE_SAMPLE, meter: HardwareMeter | None = None
    ) -> None:
        self._retention, self._meter = retention, meter
        self._sites: dict[Site, int] = {}
        self._numbering = threading.RLock()
        self._buffers: list[_ThreadBuffer] = []
        self.local = _PerThread(self._buffers)
        """To record a span by hand, extend `local.events` by its site's number, start and end."""
        self._setup: dict[int, list[int]] = {}
        self._flight, self._choosing = Flight(self._retention), threading.Lock()
        self._batch_end_ns = 0
        self._captures = self._dropped = self._unplaced = 0
        self._stray_operators: list[bytes] = []
        self._stray_gpu: list[bytes] = []
        """These two hold the profilers' events that are in no batch, until a batch is left out."""

    def wrap(self, call: Callable[_Params, _Result], site: Site) -> Callable[_Params, _Result]:
        """Wrap `call` to record a span each time, at the cost of two clock reads and an append."""
        number, local, now = self.number(site), self.local, perf_counter_ns

        @wraps(call)
        def recorded(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
            start_ns = now()
            try:
                return call(*args, **kwargs)
            finally:
                local.events.extend((number, start_ns, now()))

        return recorded

    def wrap_batches(self, run: RunBatch) -> RunBatch:
        """Wrap `run` to record each batch, with the times at which its queries were issued."""
        number, meter = self.number(Site("batch", "batch", "application")), self._meter

        def recorded(ids: list[int], indices: list[int], issued_ns: Sequence[int]) -> None:
            buffer = self.local.buffer
            buffer.runs_batches = True
            counts = meter.start() if meter else []
            start_ns = perf_counter_ns()
            run(ids, indices, issued_ns)
            end_ns = perf_counter_ns()
            readings = meter.stop(counts) if meter else None
            # A collection during this bookkeeping adds an event, which waits for the next batch.
            events, count = _take(buffer.events), len(issued_ns)
            events += (number, start_ns, end_ns)
            batch = Batch(
                buffer.thread,
                start_ns,
                end_ns,
                len(ids),
                issued_ns[0],
                _packed([*issued_ns, *indices[:count]]),
                count,
                _packed(events),
                len(events) // EVENT_WIDTH + count,
                readings,
            )
            with self._choosing:
                self._take_from_other_threads(batch)
                self._flight.add(batch)
                self._batch_end_ns = max(end_ns, self._batch_end_ns)

        return recorded

    def _take_from_other_threads(self, batch: Batch) -> None:
        """Move to this batch the events of threads that run none, such as a model's own."""
        for buffer in self._buffers[:]:
            if buffer.runs_batches:
                continue
            if buffer.alive() is None:
                self._buffers.remove(buffer)
            if buffer.events:
                events = _take(buffer.events)
                batch.other_threads += ((buffer.thread, _packed(events)),)
                batch.spans += len(events) // EVENT_WIDTH

    def add_block(self, name: str, start_ns: int, attributes: Attributes = ()) -> None:
        """Record a block that started at `start_ns` and ends now."""
        end_ns = perf_counter_ns()
        site = Site(str(name), "block", "model", None, attributes)
        self.local.events.extend((self.number(site), start_ns, end_ns))

    @contextmanager
    def setup_span(self, site: Site) -> Iterator[None]:
        """Record a span of the setup, such as loading the model, which `discard_warm_up` keeps."""
        start_ns = perf_counter_ns()
        yield
        # Each further test of a pass loads the samples again.
        if not self._captures:
            events = self._setup.setdefault(threading.get_native_id(), [])
            events.extend((self.number(site), start_ns, perf_counter_ns()))

    @contextmanager
    def garbage_collections(self) -> Iterator[None]:
        """Record each garbage collection as a span on the thread that it stalls."""
        numbers = [
            self.number(Site("gc", "gc", "application", attributes=(("gc.generation", age),)))
            for age in range(3)
        ]
        start_ns = 0

        def on_collection(phase: str, details: dict[str, Any]) -> None:
            nonlocal start_ns
            if phase == "start":
                start_ns = perf_counter_ns()
            else:
                self.local.events.extend(
                    (numbers[details["generation"]], start_ns, perf_counter_ns())
                )

        gc.callbacks.append(on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(on_collection)

    def discard_warm_up(self) -> None:
        """Forget the calls so far, except the batches from before a capture was added."""
        for buffer in self._buffers:
            buffer.events.clear()
            buffer.runs_batches = False
        if not self._captures:
            self._flight, self._batch_end_ns = Flight(self._retention), 0

    def last_batch_end_ns(self) -> int:
        """Return the Unix time at which the last batch ended, or with no batch, the last span."""
        ends_ns = [buffer.events[-1] for buffer in self._buffers if buffer.events]
        return (self._batch_end_ns or max(ends_ns, default=0)) + wall_clock_offset_ns()

    def add_capture(self, capture: Capture) -> None:
        """Give the kept batches their events from a profiler. No batch may be running."""
        batches = self._flight.kept()
        operators, records = capture.operators, capture.gpu.records if capture.gpu else []
        if self._captures:
            self._forget_lost_sources(batches, capture)
        moments = [(op.thread, op.call_ns or (op.start_ns + op.end_ns) // 2) for op in operators]
        for batch, rows in self._by_batch(batches, moments):
            table = self._packed_operators([operators[row] for row in rows])
            if batch:
                batch.operators, batch.spans = batch.operators + table, batch.spans + len(rows)
            else:
                self._stray_operators.append(table)
        for batch, rows in self._by_batch(batches, launch_moments(records)):
            table = self._packed_gpu([records[row] for row in rows])
            if batch:
                batch.gpu, batch.spans = batch.gpu + table, batch.spans + len(rows)
            else:
                self._stray_gpu.append(table)
        self._captures += 1
        self._dropped += capture.dropped
        self._flight.recount()
        if not self._flight.is_whole:
            self._stray_operators, self._stray_gpu = [], []

    def finish(self, capture: Capture | None = None) -> Recording:
        """Return what was kept, together with the profiler's `capture`."""
        if capture:
            self.add_capture(capture)
        flight, offset_ns = self._flight, wall_clock_offset_ns()
        batches, sampled = flight.kept(), flight.sampled()
        events, owner = self._event_table(batches)
        # These have no query above them to say that they are outside the uniform sample.
        rows = [(each.thread, each.start_ns + offset_ns, each not in sampled) for each in batches]
        thread, start_ns, is_extra = np.array([*rows, (0, 0, 0)], dtype=np.int64)[owner].T
        outside = (events[:, 3] != thread) | (events[:, 2] < start_ns)
        self._mark_as_slowest(events[:, 0], outside & (is_extra == 1))
        halves = [(batch.queries, len(batch.queries) // 2) for batch in batches]
        return Recording(
            sites=tuple(self._sites),
            site=events[:, 0],
            start_ns=events[:, 1],
            end_ns=events[:, 2],
            thread=events[:, 3],
            call_ns=events[:, 4],
            batch_size=_column(batch.size for batch in batches),
            batch_query_count=_column(batch.query_count for batch in batches),
            query_issued_ns=_table([both[:half] for both, half in halves], 1)[:, 0] + offset_ns,
            query_sample_index=_table([both[half:] for both, half in halves], 1)[:, 0],
            dropped=self._dropped + (0 if flight.is_whole else self._unplaced),
            gpu=_table([*(batch.gpu for batch in batches), *self._stray_gpu], GPU_WIDTH),
            batch_readings=[batch.readings or {} for batch in batches] if self._meter else [],
            batch_first_query=_column(batch.first_query for batch in batches),
            batch_sampled=_column(batch in sampled for batch in batches),
            counts={
                "queries": flight.queries,
                "batches": flight.batches,
                "slowest_queries": flight.slowest_count,
            },
        )

    def number(self, site: Site) -> int:
        """Return the integer that stands for `site` in events, giving it one if it is new."""
        # Several workers can reach a new block at the same moment.
        with self._numbering:
            return self._sites.setdefault(site, len(self._sites))

    def _event_table(self, batches: list[Batch]) -> tuple[Column, Column]:
        """Return each event's site, start, end, thread and call, and the batch it came with."""
        parts = [
            (owner, thread, events)
            for owner, batch in enumerate(batches)
            for thread, events in (*batch.other_threads, (batch.thread, batch.events))
        ]
        if self._flight.is_whole:
            parts += [(NO_BATCH, each.thread, _packed(each.events[:])) for each in self._buffers]
        parts += [(NO_BATCH, thread, _packed(events)) for thread, events in self._setup.items()]
        counts = [len(events) // (_INT_BYTES * EVENT_WIDTH) for *_, events in parts]
        owner = np.repeat(_column(part[0] for part in parts), counts)
        thread = np.repeat(_column(part[1] for part in parts), counts)
        own = _table([events for *_, events in parts], EVENT_WIDTH)
        own = np.column_stack([own, thread, np.zeros_like(thread)])
        own[:, 1:3] += wall_clock_offset_ns()
        operators = [*(batch.operators for batch in batches), b"".join(self._stray_operators)]
        counts = [len(each) // (_INT_BYTES * _OPERATOR_WIDTH) for each in operators]
        # Operators come first, because the earlier of two spans with equal times is the child.
        return (
            np.concatenate([_table(operators, _OPERATOR_WIDTH), own]),
            np.concatenate([np.repeat([*range(len(batches)), NO_BATCH], counts), owner]),
        )

    def _forget_lost_sources(self, batches: list[Batch], latest: Capture) -> None:
        """Remove a failed source's earlier events, which would cover only a part of the sample."""
        if not latest.operators:
            self._stray_operators = []
            for batch in batches:
                batch.operators = b""
        if not latest.gpu:
            self._stray_gpu = []
            for batch in batches:
                batch.gpu = b""

    def _by_batch(
        self, batches: list[Batch], moments: list[Moment]
    ) -> Iterator[tuple[Batch | None, list[int]]]:
        """Yield each batch with the positions of its moments, and None with any others to keep."""
        if not moments:
            return
        workers = {buffer.thread for buffer in self._buffers if buffer.runs_batches}
        found = running_batches(batches, moments, wall_clock_offset_ns(), len(workers) == 1)
        if len(workers) > 1:
            self._unplaced += sum(thread not in workers for thread, _ in moments)
        order = np.argsort(found, kind="stable")
        owners, firsts = np.unique(found[order], return_index=True)
        for owner, rows in zip(owners.tolist(), np.split(order, firsts[1:]), strict=True):
            if owner != NO_BATCH or self._flight.is_whole:
                yield (None if owner == NO_BATCH else batches[owner]), rows.tolist()

    def _packed_operators(self, operators: Sequence[Operator]) -> bytes:
        numbers: list[int] = []
        for op in operators:
            site = self.number(Site(op.name, "op", "library", None, op.attributes, op.scopes))
            numbers += (site, op.start_ns, op.end_ns, op.thread, op.call_ns)
        return np.array(numbers, dtype=np.int64).tobytes()

    def _packed_gpu(self, records: Sequence[GpuRecord]) -> bytes:
        numbers: list[int] = []
        # A profiler may count its correlation ids from the start again in each capture.
        base = self._captures << _CORRELATION_BITS
        for record in records:
            site = self.number(Site(record.name, record.kind, "system", None, record.attributes))
            correlation = record.correlation and base + record.correlation
            numbers += (site, record.start_ns, record.end_ns, record.thread, correlation)
        return np.array(numbers, dtype=np.int64).tobytes()

    def _mark_as_slowest(self, site: Column, chosen: NDArray[np.bool_]) -> None:
        sites = list(self._sites)
        for number in np.unique(site[chosen]):
            marked = replace(sites[number], attributes=(*sites[number].attributes, KEPT_AS_SLOWEST))
            site[chosen & (site == number)] = self.number(marked)


def _take(events: list[int]) -> list[int]:
    """Remove and return the events so far. Another thread may be adding more."""
    taken = events[:]
    del events[: len(taken)]
    return taken


def _packed(numbers: list[int]) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _table(parts: list[bytes], width: int) -> Column:
    return np.frombuffer(b"".join(parts), dtype=np.int64).reshape(-1, width)


def _column(values: Iterable[int]) -> Column:
    return np.fromiter(values, dtype=np.int64)
