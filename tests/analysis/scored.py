"""Scored passes made by hand, with the counters that a kernel would give for each batch."""

import itertools
from collections import Counter

import numpy as np
import pyarrow as pa

from spanbench.store import layout
from spanbench.store.result import Performance
from spanbench.store.tables import write_table
from tests.analysis.traces import EPOCH_NS, result

MS = 1_000_000
FAULT_NS = 500
RIVAL = {"cpu_wait_ns": 20 * MS, "involuntary_switches": 3}
FAULTS = {
    "blocked": {"voluntary_switches": 1},
    "compute": {"cpu_ns": 20 * MS},
    "page_faults": {"cpu_ns": 20 * MS, "minor_faults": 20 * MS // FAULT_NS},
    "gc": {"cpu_ns": 20 * MS, "gc_ns": 20 * MS},
    "cpu_wait": RIVAL,
}


def computing(time_ns):
    return Counter(time_ns=time_ns, cpu_ns=time_ns)


def stall(counters, time_ns=20 * MS):
    return Counter(time_ns=time_ns, **counters)


def one_in_fifty(counters, usual=None, time_ns=20 * MS):
    usual = usual or computing(MS)
    return lambda n, _: usual + stall(counters, time_ns) if n % 50 == 49 else usual


def scored(
    folder, cost, count=2000, arrivals=None, batch=1, sizes=(4,) * 50, read_every=1,
    without=(), tick_ns=1, trace=None, performance=(), **config,
):  # fmt: skip
    """`cost(number, samples)` gives a batch's `time_ns`, any `gc_ns`, and its counters' rise.

    With `arrivals` it is a Server pass. Each batch also computes for up to 20 µs more.
    """
    config = {"scenario": "Server" if arrivals is not None else "SingleStream"} | config
    random = np.random.default_rng(0)
    count = count if arrivals is None else len(arrivals)
    samples = random.integers(len(sizes), size=count)
    workers = config.get("workers", 1)
    free_ns, totals = [0] * workers, [Counter() for _ in range(workers)]
    batches, collections, done = [], [], 0
    readings = [{"end_ns": 0, "worker": worker} for worker in range(workers)]
    for number in itertools.count():
        if done == count:
            break
        worker = int(np.argmin(free_ns))
        issued_ns = free_ns[worker] if arrivals is None else int(arrivals[done])
        start_ns, size = max(free_ns[worker], issued_ns), min(batch, count - done)
        if delay_ns := config.get("max_batch_delay_ms", 0) * MS:
            start_ns = max(start_ns, min(issued_ns + delay_ns, int(arrivals[done + size - 1])))
        if arrivals is not None:
            size = min(size, int(np.searchsorted(arrivals, start_ns, side="right")) - done)
        spent = cost(number, samples[done : done + size].tolist())
        spent = spent + computing(int(random.integers(1, 1 + min(20_000, spent["time_ns"] // 10))))
        free_ns[worker] = end_ns = start_ns + spent["time_ns"]
        batches.append((issued_ns, start_ns, end_ns, size, worker))
        if spent["gc_ns"]:
            collections.append((start_ns, start_ns + spent["gc_ns"]))
        totals[worker] += spent
        if number % read_every == 0 or spent["time_ns"] > MS / 2:
            readings.append({**totals[worker], "end_ns": end_ns, "worker": worker})
        done += size
    (folder / layout.PERFORMANCE).mkdir(parents=True)
    table = np.array(batches) + np.array([EPOCH_NS, EPOCH_NS, EPOCH_NS, 0, 0])
    names = ("issued_ns", "start_ns", "end_ns", "size", "worker")
    write_table(folder / layout.BATCHES, pa.table(dict(zip(names, table.T, strict=True))))
    if arrivals is not None:
        issued = {"issued_ns": np.array(arrivals, np.int64) + EPOCH_NS}
        write_table(folder / layout.ARRIVALS, pa.table(issued))
    columns = {
        name: np.array([each.get(name, 0) for each in readings])
        for name in ("end_ns", "worker", *layout.COUNTER_NAMES)
        if name not in without
    }
    columns["cpu_ns"] -= columns["cpu_ns"] % tick_ns
    np.savez(
        folder / layout.COUNTERS, **columns, collections_ns=collections, fault_ns=FAULT_NS,
        samples=samples, sample_sizes=sizes, dataset_indices=100 + np.arange(len(sizes)),
    )  # fmt: skip
    run = result(trace=trace or (), **config)
    performance = Performance.model_construct(latency_ns={}, client=None, **dict(performance))
    update = {"folder": folder, "performance": performance}
    return run.model_copy(update=update | ({"trace": None} if trace is None else {}))
