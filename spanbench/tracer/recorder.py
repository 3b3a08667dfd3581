"""Recording while LoadGen's clock runs: integers appended to per-thread lists, and no more."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from time import perf_counter_ns, time_ns
from typing import Any, ParamSpec, TypeVar

import numpy as np

from spanbench.tracer.recording import EVENT_WIDTH, Recording, Site

MAX_SPANS = 2_000_000
"""About 200 MB while recording. Later batches are dropped whole, and counted."""

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
RunBatch = Callable[[list[int], list[int], Sequence[int]], None]


def wall_clock_offset_ns() -> int:
    """What turns `perf_counter_ns` into Unix time: the tightest of a few bracketed readings."""
    readings = [(perf_counter_ns(), time_ns(), perf_counter_ns()) for _ in range(5)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2


@dataclass
class _ThreadBuffer:
    thread: int
    events: list[int] = field(default_factory=list)
    batches: list[int] = field(default_factory=list)
    queries: list[int] = field(default_factory=list)
    dropped: int = 0


class _PerThread(threading.local):
    def __init__(self, buffers: list[_ThreadBuffer]) -> None:
        self.buffer = _ThreadBuffer(threading.get_native_id())
        self.events = self.buffer.events
        buffers.append(self.buffer)


class Recorder:
    def __init__(self, max_spans: int = MAX_SPANS) -> None:
        self._max_spans = max_spans
        self._sites: dict[Site, int] = {}
        self._buffers: list[_ThreadBuffer] = []
        self.local = _PerThread(self._buffers)
        """To record a span by hand, extend `local.events` by its site's number, start and end."""
        self._setup: dict[int, list[int]] = {}

    def wrap(self, call: Callable[_Params, _Result], site: Site) -> Callable[_Params, _Result]:
        """`call`, recording a span each time: two clock reads and one append."""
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
        """`run`, recording each batch with the times at which its queries were issued."""
        number = self.number(Site("batch", "batch", "application"))

        def recorded(ids: list[int], indices: list[int], issued_ns: Sequence[int]) -> None:
            buffer = self.local.buffer
            mark = len(buffer.events)
            start_ns = perf_counter_ns()
            run(ids, indices, issued_ns)
            buffer.events.extend((number, start_ns, perf_counter_ns()))
            if self._span_count() > self._max_spans:
                buffer.dropped += (len(buffer.events) - mark) // EVENT_WIDTH + len(issued_ns)
                del buffer.events[mark:]
                return
            buffer.batches.extend((len(ids), len(issued_ns)))
            for query_issued_ns, index in zip(issued_ns, indices, strict=False):
                buffer.queries.extend((query_issued_ns, index))

        return recorded

    @contextmanager
    def setup_span(self, site: Site) -> Iterator[None]:
        """A span from before the timed window, which `discard_warm_up` leaves alone."""
        start_ns = perf_counter_ns()
        yield
        events = self._setup.setdefault(threading.get_native_id(), [])
        events.extend((self.number(site), start_ns, perf_counter_ns()))

    @contextmanager
    def garbage_collections(self) -> Iterator[None]:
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
        for buffer in self._buffers:
            buffer.events.clear()
            buffer.batches.clear()
            buffer.queries.clear()
            buffer.dropped = 0

    def finish(self) -> Recording:
        by_thread = [(buffer.thread, buffer.events) for buffer in self._buffers]
        by_thread += self._setup.items()
        tables = [_table(events, EVENT_WIDTH) for _, events in by_thread]
        events = np.concatenate(tables)
        queries = np.concatenate([_table(buffer.queries, 2) for buffer in self._buffers])
        batches = np.concatenate([_table(buffer.batches, 2) for buffer in self._buffers])
        offset_ns = wall_clock_offset_ns()
        return Recording(
            sites=tuple(self._sites),
            site=events[:, 0],
            start_ns=events[:, 1] + offset_ns,
            end_ns=events[:, 2] + offset_ns,
            thread=np.repeat([thread for thread, _ in by_thread], [len(part) for part in tables]),
            batch_size=batches[:, 0],
            batch_query_count=batches[:, 1],
            query_issued_ns=queries[:, 0] + offset_ns,
            query_sample_index=queries[:, 1],
            dropped=sum(buffer.dropped for buffer in self._buffers),
        )

    def number(self, site: Site) -> int:
        return self._sites.setdefault(site, len(self._sites))

    def _span_count(self) -> int:
        return sum(
            len(buffer.events) // EVENT_WIDTH + len(buffer.queries) // 2 for buffer in self._buffers
        )


def _table(values: list[int], width: int) -> np.typing.NDArray[np.int64]:
    return np.array(values, dtype=np.int64).reshape(-1, width)
