"""NumPy models with a fault in one call in fifty, which the self-test looks for in their tails."""

import atexit
import gc
import itertools
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

from spanbench.datasets.base import Array

EVERY = 50
SLOW_INPUT = 1.0
"""The fault `input` slows every sample that starts with this value."""
_CALL_NS, _FAULT_NS = 2_000_000, 40_000_000
_FRESH_BYTES = 64_000_000
_LIVE_OBJECTS = 600_000
_RIVAL = f"""
import os, time
while os.read(0, 1):
    end_ns = time.thread_time_ns() + {_FAULT_NS}
    while time.thread_time_ns() < end_ns:
        pass
"""


def planted(fault: str | None) -> Callable[[Array], Array]:
    """Return a model that computes for 2 ms. `fault` is the kind of cause to plant in it."""
    calls = itertools.count(1)
    cause_delay = _FAULTS[fault]() if fault else None

    def model(x: Array) -> Array:
        is_due = x[0, 0] == SLOW_INPUT if fault == "input" else next(calls) % EVERY == 0
        if cause_delay and is_due:
            cause_delay()
        _compute(_CALL_NS)
        return x

    return model


def _compute(cpu_ns: int) -> None:
    """Do arithmetic for this much CPU time, so that a change of clock speed makes no tail."""
    end_ns, values = time.thread_time_ns() + cpu_ns, np.ones(4096)
    while time.thread_time_ns() < end_ns:
        np.sqrt(values, out=values)


def _touch_fresh_memory() -> None:
    with mmap.mmap(-1, _FRESH_BYTES, flags=mmap.MAP_PRIVATE) as memory:
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1


def _collector() -> Callable[[], object]:
    live: list[list[int]] = [[] for _ in range(_LIVE_OBJECTS)]

    def collect() -> object:
        # The harness freezes the objects that exist before timing, and these must be walked.
        gc.unfreeze()
        gc.collect()
        return live

    return collect


def _rival_process() -> Callable[[], object]:
    """Start a process on this thread's core, which computes for a while whenever it is woken."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rival = subprocess.Popen([sys.executable, "-S", "-c", _RIVAL], stdin=subprocess.PIPE, bufsize=0)
    atexit.register(rival.kill)

    def give_way() -> None:
        assert rival.stdin
        rival.stdin.write(b"!")
        # The scheduler would favour a thread with so little to do, and let it finish first.
        end_ns = time.perf_counter_ns() + _FAULT_NS
        while time.perf_counter_ns() < end_ns:
            os.sched_yield()

    return give_way


_FAULTS: dict[str, Callable[[], Callable[[], object]]] = {
    "blocked": lambda: lambda: time.sleep(_FAULT_NS / 1e9),
    "compute": lambda: lambda: _compute(_FAULT_NS),
    "page_faults": lambda: _touch_fresh_memory,
    "gc": _collector,
    "input": lambda: lambda: _compute(_FAULT_NS),
    "cpu_wait": _rival_process,
}
