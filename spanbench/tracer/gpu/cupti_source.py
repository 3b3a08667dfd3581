"""Live GPU events through NVIDIA's cupti-python, for a process in which nothing else holds CUPTI.

CUPTI calls back while it holds its own lock, and the callback then waits for the interpreter's.
So buffers are large, the callbacks do next to nothing, and the flush waits until the GPU is idle.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import perf_counter_ns
from typing import Any

import numpy as np

from spanbench.conf.registry import install_command
from spanbench.errors import one_line
from spanbench.tracer.gpu import driver
from spanbench.tracer.gpu.cupti_records import KINDS, translate
from spanbench.tracer.gpu.records import GpuCapture
from spanbench.tracer.operators import Capture
from spanbench.tracer.recorder import wall_clock_offset_ns

BUFFER_BYTES = 32 * 2**20
_FORCED = 1
_CAUSES = {
    35: "the driver allows profiling only to administrators",
    39: "another profiler, such as Nsight or cuda-gdb, holds CUPTI",
}


class CuptiUnavailableError(Exception):
    """The message says why."""


class CuptiSource:
    def __init__(self, ordinal: int) -> None:
        try:
            from cupti import cupti
        except ImportError:
            raise CuptiUnavailableError(
                f"it needs cupti-python; run: {install_command('cupti')}"
            ) from None
        self._cupti, self._ordinal = cupti, ordinal
        self._buffers: list[list[Any]] = []
        self._dropped = 0
        self._clock_readings: list[tuple[int, int]] = []
        with self._explained():
            # NVIDIA's convention for claiming CUPTI. No callback domain is ever enabled.
            self._subscriber = cupti.subscribe(lambda *_: None, None)
            cupti.set_thread_id_type(cupti.ActivityThreadIdType.SYSTEM)
            cupti.activity_register_callbacks(lambda: (BUFFER_BYTES, 0), self._completed)

    @contextmanager
    def capture(self) -> Iterator[None]:
        cupti = self._cupti
        self._buffers, self._dropped = [], 0
        with self._explained():
            # Or work that is already queued would arrive with no launch.
            driver.synchronize(self._ordinal)
            self._clock_readings = [self._read_clocks()]
            for kind in KINDS:
                cupti.activity_enable(kind)
        yield
        with self._explained():
            driver.synchronize(self._ordinal)
            for kind in KINDS:
                cupti.activity_disable(kind)
            self._flush()
            self._clock_readings.append(self._read_clocks())

    def discard_warm_up(self) -> None:
        """Lost records have no times, so they could not be told from the pass's own later."""
        with self._explained():
            driver.synchronize(self._ordinal)
            self._flush()
        self._buffers, self._dropped = [], 0

    def results(self) -> Capture:
        """The latest capture's."""
        found = [record for buffer in self._buffers for record in buffer if record.kind in KINDS]
        self._buffers = []
        # A forced flush also hands over records that never got their times.
        timed = [record for record in found if 0 < record.start <= record.end]
        records = [record for record in map(translate, timed) if record]
        (first_ns, first_offset_ns), (last_ns, last_offset_ns) = self._clock_readings
        drifts_ns = np.interp(
            [record.start_ns - first_ns for record in records],
            [0, last_ns - first_ns],
            [0, last_offset_ns - first_offset_ns],
        )
        shifted = [
            record.shifted(first_offset_ns + round(drift_ns))
            for record, drift_ns in zip(records, drifts_ns.tolist(), strict=True)
        ]
        dropped = self._dropped + len(found) - len(timed)
        return Capture([], dropped, GpuCapture("cupti", shifted, first_offset_ns))

    def close(self) -> None:
        """Not `finalize`, which is known to crash."""
        with suppress(Exception):
            self._cupti.unsubscribe(self._subscriber)

    def _flush(self) -> None:
        self._cupti.activity_flush_all(_FORCED)
        dropped = ctypes.c_size_t()
        self._cupti.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped))
        self._dropped += dropped.value

    def _completed(self, records: list[Any]) -> None:
        # An exception here would come out of the flush as a SystemError, with every record lost.
        try:
            self._buffers.append(records)
        except Exception:
            self._dropped += len(records)

    def _read_clocks(self) -> tuple[int, int]:
        """CUPTI's time, and what turns it into ours: the tightest of a few bracketed readings."""
        now, theirs = perf_counter_ns, self._cupti.get_timestamp
        readings = [(now(), theirs(), now()) for _ in range(5)]
        before_ns, their_ns, after_ns = min(readings, key=lambda each: each[2] - each[0])
        return their_ns, (before_ns + after_ns) // 2 + wall_clock_offset_ns() - their_ns

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except driver.CudaDriverError as error:
            raise CuptiUnavailableError(str(error)) from None
        except (self._cupti.cuptiError, RuntimeError) as error:
            cause = _CAUSES.get(getattr(error, "status", 0))
            raise CuptiUnavailableError(cause or f"CUPTI failed: {one_line(error)}") from None
