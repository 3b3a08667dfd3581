"""The flight recorder, on batches whose times come from a clock that the test moves."""

import json
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from scipy.stats import kstest

from spanbench.analysis.trace.uniform_sample import uniform_sample
from spanbench.harness.protocol.requests import Requests, read_requests
from spanbench.tracer import recorder as recorder_module
from spanbench.tracer.clocks import wall_clock_offset_ns
from spanbench.tracer.flight import Retention
from spanbench.tracer.gpu_records import GpuCapture, GpuRecord
from spanbench.tracer.operators import Capture, Operator
from spanbench.tracer.recorder import Recorder
from spanbench.tracer.recording import Site
from spanbench.tracer.request_spans import build_request_spans, choose_requests
from spanbench.tracer.spans import build_spans

LAYER = Site("fc", "layer", "framework", "fc")
MANY_SPANS = 10**6


class Pass:
    """Runs batches of one layer. A query's sample index is its number."""

    def __init__(self, monkeypatch, retention):
        self.now_ns, self.queries, self.retention = 1000, 0, retention
        monkeypatch.setattr(recorder_module, "perf_counter_ns", lambda: self.now_ns)
        self.recorder = Recorder(retention)
        self.layer = self.recorder.wrap(self._spend, LAYER)
        self._run = self.recorder.wrap_batches(lambda ids, *_: self.layer(ids[0]))

    def _spend(self, duration_ns):
        self.now_ns += duration_ns

    def batch(self, duration_ns, issued_ns=None, size=1):
        self.now_ns += 10
        self._run([duration_ns] * size, [self.queries] * size, [issued_ns or self.now_ns])
        self.queries += 1

    def table(self):
        self.recording = self.recorder.finish()
        one_sample = self.retention.samples_per_query == 1
        return build_spans(self.recording, queued=False, one_sample_queries=one_sample).table


def rows(table, kind):
    found = [row for row in table.to_pylist() if row["kind"] == kind]
    return [row | json.loads(row["attributes"]) for row in found]


def numbers(table):
    return {row["query.number"] for row in rows(table, "query")}


def test_the_slowest_are_all_kept_and_the_sample_is_uniform_whatever_the_latency(monkeypatch):
    flown = Pass(monkeypatch, Retention(300, MANY_SPANS, slowest=100))
    latencies = np.random.default_rng(0).permutation(5000) + 100
    for latency in latencies.tolist():
        flown.batch(latency)
    table = flown.table()
    sample, slowest = numbers(uniform_sample(table)), set(np.argsort(-latencies)[:100].tolist())
    assert (len(sample), numbers(table)) == (300, sample | slowest)
    marked = {row["query.number"] for row in rows(table, "query") if "query.kept" in row}
    assert marked == slowest - sample
    assert all(row["query.number"] == row["sample.index"] for row in rows(table, "query"))
    assert len(rows(uniform_sample(table), "layer")) == 300
    for values in (list(sample), latencies[list(sample)] - 100):
        assert kstest(values, "uniform", (0, 5000)).pvalue > 1e-7
    assert flown.recording.counts == {"queries": 5000, "batches": 5000, "slowest_queries": 100}


def test_the_stall_that_made_a_queue_is_kept_though_other_batches_ran_longer(monkeypatch):
    flown = Pass(monkeypatch, Retention(1, MANY_SPANS, slowest=3, queued=True))
    for duration_ns in [100] * 200 + [60_000] * 3:
        flown.batch(duration_ns)
    arrived_ns = flown.now_ns + 20
    flown.batch(50_000)
    for _ in range(500):
        flown.batch(100, issued_ns=arrived_ns)
    assert {200, 201, 202, 203, 701, 702, 703} <= (kept := numbers(flown.table()))
    assert len(kept) <= 8


def test_a_query_of_several_batches_is_kept_or_left_out_whole(monkeypatch):
    flown = Pass(monkeypatch, Retention(10, MANY_SPANS, slowest=1, samples_per_query=8))
    for query in range(100):
        issued_ns = flown.now_ns
        for size in (3, 3, 2):
            # No batch of query 40 is the slowest, but together they are.
            flown.batch(
                500 if query == 40 else 100 + 200 * (size == 2) * (query % 4), issued_ns, size
            )
    parts = Counter(row["query.number"] for row in rows(flown.table(), "query"))
    assert (set(parts.values()), parts[40], len(parts) in (10, 11)) == ({3}, 3, True)
    assert flown.recording.counts["queries"] == 100


def test_the_limit_on_spans_shrinks_the_sample_and_cuts_no_batch(monkeypatch):
    flown = Pass(monkeypatch, Retention(1000, sample_spans=10, slowest=0))
    for _ in range(50):
        flown.batch(100)
    assert Counter(flown.table()["kind"].to_pylist()) == {"query": 3, "batch": 3, "layer": 3}


def test_memory_is_flat_even_if_each_call_starts_a_thread(monkeypatch):
    flown, used = Pass(monkeypatch, Retention(20, MANY_SPANS, slowest=5, queued=True)), []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(300):
            thread = threading.Thread(target=flown.layer, args=(1,))
            thread.start()
            thread.join()
            flown.batch(100)
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[1] - used[0] < 20_000


def test_a_span_outside_a_slow_batch_stays_out_of_the_sample_with_it(monkeypatch):
    flown = Pass(monkeypatch, Retention(5, MANY_SPANS, slowest=20))
    for number in range(100):
        flown.layer(7)
        flown.batch(100 + number)
    table = flown.table()
    assert len(rows(table, "layer")) == 2 * len(rows(table, "batch")) >= 40
    assert len(rows(uniform_sample(table), "layer")) == 10


def test_operators_and_kernels_of_several_captures_follow_their_own_batches(monkeypatch):
    flown = Pass(monkeypatch, Retention(10, MANY_SPANS, slowest=2))
    thread = threading.get_native_id()
    for _ in range(3):
        flown.recorder.discard_warm_up()
        operators, records = [], []
        for correlation in range(1, 41):
            name, at_ns = str(flown.queries), flown.now_ns + wall_clock_offset_ns()
            flown.batch(100 + flown.queries)
            operators.append(Operator(name, thread, at_ns + 20, at_ns + 90))
            records.append(GpuRecord("launch", name, thread, at_ns + 30, at_ns + 40, correlation))
            # The kernel runs during a later batch.
            records.append(GpuRecord("kernel", name, 7, at_ns + 500, at_ns + 510, correlation))
        flown.recorder.add_capture(Capture(operators, gpu=GpuCapture("cupti", records)))
    table = flown.table()
    name_of = {row["trace_id"]: str(row["query.number"]) for row in rows(table, "query")}
    assert {"118", "119"} <= set(name_of.values())
    for kind in ("op", "launch", "kernel"):
        found = [(row["trace_id"], row["name"]) for row in rows(table, kind)]
        assert sorted(found) == sorted(name_of.items())
    flown.batch(100)
    flown.recorder.add_capture(Capture([]))
    assert set(flown.table()["kind"].to_pylist()) == {"query", "batch", "layer"}


@pytest.mark.parametrize("per_query", [1, 4])
def test_a_served_models_trace_has_the_same_selection(per_query, tmp_path):
    requests, slow = Requests(), (17, 230, 231)
    for number in range(500):
        for _ in range(per_query):
            issued_ns = 10**6 * (number + 1)
            end_ns = issued_ns + (9000 if number in slow else 100)
            times = {"issued_ns": issued_ns, "sent_ns": issued_ns + 1, "answered_ns": end_ns}
            unused = dict.fromkeys(("first_token_ns", "last_token_ns", "sample", "later_tokens"), 0)
            unused |= {"input_tokens": -1, "output_tokens": -1}
            ids, failure = (0, number, 1), int(number == 499)
            requests.add(**times, **unused, end_ns=end_ns, span_ids=ids, failure=failure)
    requests.write(tmp_path / "timings")
    retention = Retention(20, MANY_SPANS, slowest=3, samples_per_query=per_query)
    kept = choose_requests(read_requests(tmp_path / "timings", 0), retention, per_query == 1)
    table = build_request_spans(kept.requests, ["timeout"], per_query == 1)
    assert numbers(table) == numbers(uniform_sample(table)) | set(slow)
    assert len(set(uniform_sample(table)["trace_id"].to_pylist())) == 20
    assert len(rows(table, "query")) == per_query * len(numbers(table))
    assert (kept.queries, kept.slowest_queries, bool(rows(table, "failure"))) == (499, 3, True)
