import gc
import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import spanbench
from spanbench.analysis.tail.recorded import read_recorded
from spanbench.harness.protocol.counters import CounterLog
from spanbench.harness.sut.os_counters import CounterReaders, throttling_file
from tests.support import ROOT

MS = 1_000_000


def compute(cpu_ns):
    end_ns = time.thread_time_ns() + cpu_ns
    while time.thread_time_ns() < end_ns:
        pass


def risen(work, warm_up=lambda: None, **where):
    """How far each counter rises during `work`."""
    readers = CounterReaders(log := CounterLog(0, workers=1), **where)
    warm_up()
    readers.exclude_this_thread()
    readers.start()
    (read := readers.reader(0))(0)
    work()
    read(1)
    readers.close()
    arrays = log.arrays(origin_ns=0)
    return {name: np.diff(each).sum() for name, each in arrays.items() if each.ndim}


def test_the_counters_tell_sleeping_from_computing_faults_and_collections():
    def touch():
        with mmap.mmap(-1, 100 * mmap.PAGESIZE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(100)

    callbacks = list(gc.callbacks)
    asleep = risen(lambda: time.sleep(0.02))
    assert asleep["cpu_ns"] < 10 * MS
    assert asleep["voluntary_switches"] >= 1
    assert risen(lambda: compute(20 * MS))["cpu_ns"] == pytest.approx(20 * MS, rel=0.2)
    assert risen(touch)["minor_faults"] >= 100
    assert risen(lambda: gc.collect(0))["collections_ns"] > 0
    assert gc.callbacks == callbacks


def test_a_thread_that_worked_in_warm_up_counts_as_the_frameworks():
    with ThreadPoolExecutor(1) as pool:

        def call():
            pool.submit(compute, 30 * MS).result()

        found = risen(call, warm_up=call)
    assert found["cpu_ns"] < 10 * MS
    assert found["pool_cpu_ns"] >= 20 * MS


@pytest.mark.parametrize("schedstat", [None, "0 0 0\n"])
def test_a_kernel_without_scheduler_statistics_records_no_wait(tmp_path, schedstat):
    (folder := tmp_path / "task" / str(threading.get_native_id())).mkdir(parents=True)
    if schedstat:
        (folder / "schedstat").write_text(schedstat)
    found = risen(lambda: compute(MS), proc=tmp_path)
    assert "cpu_wait_ns" not in found
    assert found["cpu_ns"] >= MS


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, "a"),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "50000 100000"}, "a/b"),
        ("0::/", {"cpu.max": "max 100000"}, None),
        (
            "3:cpuset:/x\n2:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "5000", "cpu,cpuacct/cpu.cfs_period_us": "10000"},
            "cpu,cpuacct",
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10000"}, None),
    ],
)
def test_the_tightest_cpu_quota_is_watched(tmp_path, groups, files, expected):
    for name, text in (files | {"cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert throttling_file(tmp_path, tmp_path) == (expected and tmp_path / expected / "cpu.stat")


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            {"scenario": "Server", "qps": 400, "workers": 2, "max_latency_ms": 5000},
            marks=pytest.mark.slow,
        ),
        pytest.param({"scenario": "Offline", "max_batch_size": 3}, marks=pytest.mark.full),
        pytest.param({"scenario": "MultiStream", "max_batch_size": 4}, marks=pytest.mark.full),
        pytest.param({"scenario": "Concurrent", "concurrency": 3}, marks=pytest.mark.full),
    ],
    ids=lambda settings: settings["scenario"],
)
def test_a_real_run_records_each_batchs_own_samples(settings):
    seconds = np.zeros((20, 1), np.float32)
    seconds[13] = 0.02
    np.save("seconds.npy", seconds)
    run = spanbench.run(
        f"{ROOT}/tests/analysis/models.py:sleeps_for_its_input",
        dataset="arrays", data_dir="seconds.npy", threads=1, duration=0.5, **settings,
    )  # fmt: skip
    recorded = read_recorded(run)
    holds_it = recorded.greatest(recorded.samples == 13) > 0
    assert recorded.duration_ns[holds_it].min() >= 20 * MS
    assert np.median(recorded.duration_ns[~holds_it]) < 20 * MS
    assert sum(row["share"] for row in run.rows("tail")) == pytest.approx(1)
    if settings["scenario"] == "Server":
        # LoadGen counts from when a query was due, which the view works out from its seed.
        latency_ns = np.repeat(recorded.end_ns, recorded.size) - recorded.due_ns
        assert np.median(latency_ns) == pytest.approx(
            run.performance.latency_ns["p50"], rel=0.05, abs=100_000
        )
        assert (
            recorded.due_ns[np.cumsum(recorded.size) - recorded.size] < recorded.issued_ns
        ).any()
