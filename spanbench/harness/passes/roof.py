"""Measure a device's peak FLOP/s and bandwidth, as the best of many short timings.

On a CPU, both NumPy and the backend multiply, and the faster counts. Either can be built without
the CPU's widest instructions, which halves its peak.
"""

import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from spanbench.agents.base import RoofProbe, Workload
from spanbench.agents.lookup import get_backend
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.events import Phase
from spanbench.harness.protocol.roof import RoofJob, RoofReading

_NUMPY_DTYPES = ("float32", "float64")
_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
_LONG_PRODUCT_S = 0.008
"""Matrices stop growing once a product takes this long. A longer one is more often interrupted."""
_PRODUCT_S, _STREAM_S = 0.15, 0.005
"""The previous thread pool still spins for a while, so each product needs time after that."""
_ROUNDS = 2
"""A shared machine's speed changes from moment to moment, so the measurements take turns."""
_MIB = 1 << 20
_BYTES_PER_CALL = 16 * _MIB


def measure_roof(job: RoofJob, connection: SupervisorConnection) -> RoofReading:
    connection.begin(Phase("measuring the machine's limits"))
    on_cpu = job.device == "cpu"
    largest_bytes = _beyond_the_caches(job.threads) if on_cpu else 512 * _MIB
    make_probe = get_backend(job.backend).roof_probe
    own = make_probe(job.device, job.threads) if make_probe else None
    general = _NumPyProbe(job.threads, largest_bytes) if on_cpu else own
    if general is None:
        return RoofReading({}, [])
    products: dict[str, list[Workload]] = {}
    for dtype in job.dtypes:
        probes = [own, general] if on_cpu and dtype in _NUMPY_DTYPES else [own]
        products[dtype] = [each for probe in probes if probe for each in _products(probe, dtype)]
    sizes = [largest_bytes >> shift for shift in (12, 10, 8, 6, 4, 3, 2, 1, 0)]
    flops_per_s = {dtype: 0.0 for dtype, workloads in products.items() if workloads}
    bytes_per_s = dict.fromkeys(sizes, 0.0)
    for _ in range(_ROUNDS):
        for size, best in bytes_per_s.items():
            bytes_per_s[size] = max(best, _best_rate(general.streams(size), _STREAM_S))
        for dtype, best in flops_per_s.items():
            flops_per_s[dtype] = max(best, _best_rate(products[dtype], _PRODUCT_S))
    return RoofReading(flops_per_s, list(bytes_per_s.items()))


def _beyond_the_caches(threads: int) -> int:
    """Return a size of data, in bytes, that the CPU has to keep in main memory."""
    sizes = [128 * _MIB, threads * 16 * _MIB]
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with suppress(OSError, ValueError):
            sizes.append(3 * 1024 * int(path.read_text().strip().removesuffix("K")))
    return min(max(sizes), 1024 * _MIB)


def _products(probe: RoofProbe, dtype: str) -> list[Workload]:
    """Return the two largest products that are quick enough, or none if the type is unsupported."""
    found: list[Workload] = []
    try:
        for side in _SIDES:
            call, flops = probe.product(side, dtype)
            call()
            found = [*found[-1:], (call, flops)]
            if _time_s(call) > _LONG_PRODUCT_S and _time_s(call) > _LONG_PRODUCT_S:
                break
    except Exception:
        # Each framework has its own errors for a missing kernel and for full memory.
        traceback.print_exc()
    return found


def _best_rate(workloads: Sequence[Workload], each_s: float) -> float:
    best = 0.0
    for call, amount in workloads:
        end_s, calls = perf_counter() + each_s, 0
        while calls < 2 or perf_counter() < end_s:
            best, calls = max(best, amount / _time_s(call)), calls + 1
    return best


def _time_s(call: Callable[[], object]) -> float:
    start_s = perf_counter()
    call()
    return perf_counter() - start_s


class _NumPyProbe:
    def __init__(self, threads: int, largest_bytes: int) -> None:
        self._pool = ThreadPoolExecutor(threads) if threads > 1 else None
        self._threads = threads
        # Each thread first touches its own part, so that the part is in the memory nearest to it.
        part_shape = largest_bytes // threads // 4
        self._parts = self._together([partial(np.ones, part_shape, np.float32)] * threads)

    def product(self, side: int, dtype: str) -> Workload:
        left, right, out = np.ones((3, side, side), dtype)
        return partial(np.matmul, left, right, out=out), 2 * side**3

    def streams(self, size_bytes: int) -> Sequence[Workload]:
        """Return a copy and an update in place. Which is faster depends on the size."""
        half = max(size_bytes // self._threads // 8 // 256, 1) * 256
        # Starting more threads takes longer, so each is given more to do.
        repeats = max(1, min(self._threads, 8) * _BYTES_PER_CALL // (8 * half))

        def repeated(array: Any) -> Any:
            # A stride of 0 repeats the work with no return to Python.
            return as_strided(array, (repeats, *array.shape), (0, *array.strides))

        copies = [
            partial(np.copyto, repeated(part[:half]), repeated(part[half : 2 * half]))
            for part in self._parts
        ]
        updates = [
            partial(np.negative, part[: 2 * half], out=part[: 2 * half]) for part in self._parts
        ]
        used_bytes = 8 * half * self._threads
        return [
            (partial(self._together, copies), repeats * used_bytes),
            (partial(self._together, updates), 2 * used_bytes),
        ]

    def _together(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
        if self._pool is None:
            return [calls[0]()]
        return [future.result() for future in [self._pool.submit(call) for call in calls]]
