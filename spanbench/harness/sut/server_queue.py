"""The queue that takes Server's queries from LoadGen's thread to the workers.

Both sides hold the interpreter lock for every line here, so each line lowers the peak rate.
That is why the queries are kept in one flat list, and are moved in slices.
"""

import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import NoReturn

from spanbench.harness.protocol.system import Serving
from spanbench.harness.sut.executor import IssueCallback

_FIELDS = 3
"""Each query is stored as its id, its sample index and its issue time."""

QueryBatch = tuple[list[int], list[int], list[int]]
"""The ids, the sample indices and the issue times of some queries."""


class ServerQueue:
    """One thread issues queries and closes the queue. Only one thread at a time may take."""

    def __init__(self, serving: Serving) -> None:
        self._batch_length = serving.max_batch_size * _FIELDS
        self._delay_ns = serving.max_batch_delay_ms * 1e6
        self._arrived: list[int] = []
        # Only `take` uses this list, so it need not shift a long backlog after each batch.
        self._backlog: list[int] = []
        self._position = 0
        self._arrival_signal = threading.Lock()
        """It is released after each arrival, and acquired to wait for the next one."""
        self._is_open = True

    def callback(self, fail: Callable[[BaseException], NoReturn]) -> IssueCallback:
        add, now = self._arrived.extend, perf_counter_ns
        is_unsignalled, signal = self._arrival_signal.locked, self._arrival_signal.release

        def issue(ids: list[int], indices: list[int]) -> None:
            try:
                if len(ids) == 1:
                    add((ids[0], indices[0], now()))
                else:
                    # LoadGen sends all the queries that are due at once.
                    issued_ns = now()
                    add(
                        [n for query in zip(ids, indices, strict=True) for n in (*query, issued_ns)]
                    )
                if is_unsignalled():
                    signal()
            except BaseException as error:
                fail(error)

        return issue

    def open(self) -> None:
        self._is_open = True

    def close(self) -> None:
        """Say that no more queries will come, so that `take` stops waiting for them."""
        self._is_open = False
        if self._arrival_signal.locked():
            self._arrival_signal.release()

    def take(self) -> QueryBatch:
        """Wait for a query, then for more until the batch is full or the batch delay has passed.

        The batch is empty once the queue is closed and drained.
        """
        if len(self._backlog) - self._position < self._batch_length:
            self._backlog, self._position = self._backlog[self._position :], 0
            self._fill(self._backlog)
        start = self._position
        self._position = start + self._batch_length
        flat = self._backlog[start : self._position]
        return flat[0::_FIELDS], flat[1::_FIELDS], flat[2::_FIELDS]

    def _fill(self, backlog: list[int]) -> None:
        while True:
            # This is read first, so that `new` has every query issued before the queue closed.
            is_open = self._is_open
            new = self._arrived[:]
            del self._arrived[: len(new)]
            backlog += new
            if (
                not is_open
                or len(backlog) >= self._batch_length
                or (backlog and not self._delay_ns)
            ):
                return
            if not backlog:
                self._arrival_signal.acquire()
            elif (left_ns := backlog[2] + self._delay_ns - perf_counter_ns()) > 0:
                self._arrival_signal.acquire(timeout=left_ns / 1e9)
            else:
                return
