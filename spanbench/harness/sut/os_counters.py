"""Reads what the operating system knows about a worker's thread, between its batches."""

import gc
import mmap
import os
import resource
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from time import perf_counter_ns, process_time_ns, thread_time_ns

from spanbench.harness.protocol.counters import NOT_MEASURED, CounterLog

ReadCounters = Callable[[int], int]
"""Logs a reading for the batch that ended at this time, and returns when the next one is due."""

LEAST_INTERVAL_NS = 500_000
"""A reading takes about 5 µs, so batches that are quicker than this share one."""
_INTERVAL_IN_READINGS = 100
"""Where a reading is slower, as in a sandbox, it still takes only 1% of a worker's time."""
_TRIAL_READINGS = 5
_LEAST_POOL_SHARE = 0.005
"""A thread that ran for this share of the warm-up counts as one of the framework's."""
_MOST_POOL_THREADS = 128
_FILE_BYTES = 1024
_TRIAL_PAGES = 256
_PROC = Path("/proc/self")


class CounterReaders:
    """Makes a reader for each worker. Create it before the warm-up, and start it afterwards."""

    def __init__(self, log: CounterLog, proc: Path = _PROC) -> None:
        self._log, self._proc = log, proc
        self._created_ns, self._run_before_ns = perf_counter_ns(), self._run_ns_by_thread()
        self._worker_threads: set[int] = set()
        self._pool_files: list[int] = []
        self._throttle_file: int | None = None
        self._collection_start_ns = 0
        self._open = ExitStack()

    def exclude_this_thread(self) -> None:
        """Say that the calling thread is the harness's, and so is not one of the framework's."""
        self._worker_threads.add(threading.get_native_id())

    def start(self) -> None:
        """Find the threads that the framework used in warm-up, and watch the garbage collector."""
        least_ns = _LEAST_POOL_SHARE * (perf_counter_ns() - self._created_ns)
        ran_ns = {
            thread: run_ns - self._run_before_ns.get(thread, 0)
            for thread, run_ns in self._run_ns_by_thread().items()
            if thread not in self._worker_threads
        }
        busiest = sorted(ran_ns, key=ran_ns.__getitem__, reverse=True)[:_MOST_POOL_THREADS]
        files = (self._schedstat(thread) for thread in busiest if ran_ns[thread] > least_ns)
        self._pool_files = [file for file in files if file is not None]
        if path := throttling_file(self._proc):
            self._throttle_file = self._opened(path)
        self._log.fault_ns = _page_fault_ns()
        gc.callbacks.append(self._on_collection)
        self._open.callback(gc.callbacks.remove, self._on_collection)

    def close(self) -> None:
        self._open.close()

    def reader(self, worker: int) -> ReadCounters:
        """Return the reader for the calling thread."""
        values = self._value_reader()
        trials_ns = []
        for _ in range(_TRIAL_READINGS):
            start_ns = perf_counter_ns()
            values()
            trials_ns.append(perf_counter_ns() - start_ns)
        interval_ns = max(LEAST_INTERVAL_NS, _INTERVAL_IN_READINGS * min(trials_ns))
        add, row = self._log.add, self._log.row

        def read(end_ns: int) -> int:
            add(row(end_ns, worker, *values()))
            return end_ns + interval_ns

        return read

    def _value_reader(self) -> Callable[[], tuple[int, ...]]:
        own_file = self._schedstat(threading.get_native_id())
        pool_files, throttle_file = self._pool_files, self._throttle_file
        # Without the scheduler's files, the other threads can be measured only all together.
        uses_process_clock = own_file is None and self._log.workers == 1

        def values() -> tuple[int, ...]:
            cpu_ns, usage = thread_time_ns(), resource.getrusage(resource.RUSAGE_THREAD)
            wait_ns = throttled_ns = NOT_MEASURED
            pool_cpu_ns = pool_wait_ns = 0
            if own_file is not None:
                wait_ns = int(os.pread(own_file, _FILE_BYTES, 0).split()[1])
            elif uses_process_clock:
                pool_cpu_ns = process_time_ns() - cpu_ns
            memory = resource.getrusage(resource.RUSAGE_SELF) if pool_files else usage
            for file in pool_files:
                try:
                    run, waited, _ = os.pread(file, _FILE_BYTES, 0).split()
                except (OSError, ValueError):
                    # The thread has ended. The sums fall once, which the analysis ignores.
                    continue
                pool_cpu_ns += int(run)
                pool_wait_ns += int(waited)
            if throttle_file is not None:
                throttled_ns = _throttled_ns(os.pread(throttle_file, _FILE_BYTES, 0))
            return (
                cpu_ns,
                wait_ns,
                usage.ru_nvcsw,
                usage.ru_nivcsw,
                memory.ru_minflt,
                memory.ru_majflt,
                int(memory.ru_stime * 1e9),
                pool_cpu_ns,
                pool_wait_ns,
                throttled_ns,
            )

        return values

    def _on_collection(self, phase: str, _details: dict[str, int]) -> None:
        if phase == "start":
            self._collection_start_ns = perf_counter_ns()
        else:
            self._log.collections_ns.extend((self._collection_start_ns, perf_counter_ns()))

    def _run_ns_by_thread(self) -> dict[int, int]:
        found = {}
        with suppress(OSError):
            for folder in (self._proc / "task").iterdir():
                with suppress(OSError, ValueError, IndexError):
                    found[int(folder.name)] = int((folder / "schedstat").read_bytes().split()[0])
        return found

    def _schedstat(self, thread: int) -> int | None:
        """Open a thread's scheduler statistics, unless the kernel has none or only zeros."""
        path = self._proc / "task" / str(thread) / "schedstat"
        with suppress(OSError, ValueError):
            _, _, time_slices = map(int, path.read_bytes().split())
            return self._opened(path) if time_slices else None
        return None

    def _opened(self, path: Path) -> int | None:
        with suppress(OSError):
            self._open.callback(os.close, file := os.open(path, os.O_RDONLY))
            return file
        return None


def throttling_file(proc: Path, root: Path = Path("/sys/fs/cgroup")) -> Path | None:
    """Return the `cpu.stat` of the control group with the tightest CPU quota on this process."""
    cores: dict[Path, float] = {}
    with suppress(OSError, ValueError):
        for line in (proc / "cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # A container may see its own group as the root, so every level is tried.
            own = Path(group.lstrip("/"))
            for folder in (root / controllers / level for level in (own, *own.parents)):
                if quota := _quota_cores(folder):
                    cores[folder / "cpu.stat"] = quota
    return min(cores, key=cores.__getitem__, default=None)


def _quota_cores(folder: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        # No limit is written as "max" in version 2, and as -1 in version 1.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            return quota / period if quota > 0 else None
    return None


def _throttled_ns(cpu_stat: bytes) -> int:
    for key, unit_ns in ((b"throttled_usec ", 1000), (b"throttled_time ", 1)):
        if value := cpu_stat.partition(key)[2]:
            return int(value.split()[0]) * unit_ns
    return NOT_MEASURED


def _page_fault_ns() -> int:
    """Return the CPU time that it takes to touch a fresh page of memory, and to free it."""
    trials_ns = []
    for _ in range(3):
        start_ns = thread_time_ns()
        with mmap.mmap(-1, _TRIAL_PAGES * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(_TRIAL_PAGES)
        trials_ns.append(thread_time_ns() - start_ns)
    return min(trials_ns) // _TRIAL_PAGES
