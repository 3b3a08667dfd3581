import numpy as np
import pytest

import spanbench
from spanbench.analysis.trace.span_tree import SpanTree, ViewUnavailableError
from spanbench.analysis.views.registry import RunViews
from spanbench.report.findings.run import findings
from tests.analysis.traces import cells, served, span, table, tree
from tests.support import ROOT, logged, shortest_run

P50 = "result_50.00_percentile_latency_ns"
MODELS = f"{ROOT / 'tests/analysis/models.py'}"


def stalling(number, size):
    return {"a": 10, "b": 10 + 1000 * (number % 100 == 50)}


def test_a_stall_is_found_in_its_layer_with_its_size_and_trace_ids():
    spans = tree(*served(range(0, 400_000, 2000), stalling))
    found = table(spans, "tail")
    assert cells(found, "extra_ns") == {"b": 1000, "a": 0}
    assert set(found.rows[0]["trace_ids"].split()) == {"t50", "t150"}
    assert found.figure("slowest_trace_id") == "t150"


@pytest.mark.parametrize("max_batch_size", [1, 8])
def test_queries_that_queue_behind_a_stall_blame_its_layer(max_batch_size):
    def once(number, size):
        return {"a": 10 * size, "b": 10 + 5000 * (number == 300)}

    found = table(tree(*served(range(0, 100_000, 100), once, max_batch_size)), "tail")
    first = found.rows[0]
    assert (first["name"], first["queries"]) == ("b", 10)
    # The stalled query, then nine that arrive 100 ns apart and wait for the rest of its 5020.
    assert first["behind_ns"] == pytest.approx(
        sum(5020 - 100 * n for n in range(1, 10)) / 10, rel=0.01
    )
    difference = found.figure("slow_latency_ns") - found.figure("median_latency_ns")
    assert sum(cells(found, "extra_ns").values()) == pytest.approx(difference)


def test_overload_is_queueing_even_when_calls_vary():
    noise = np.random.default_rng(0).integers(0, 30, 500).tolist()
    found = table(tree(*served(range(0, 5000, 10), lambda n, _: {"a": 20 + noise[n]})), "tail")
    assert found.rows[0]["name"] == "queue"
    assert found.rows[0]["share"] == pytest.approx(1, abs=0.01)


def test_a_larger_batch_is_blamed_on_its_size_and_not_on_its_layers():
    arrivals = sorted([*range(0, 400_000, 1000), *[200_000] * 3])
    found = table(tree(*served(arrivals, lambda _, size: {"a": 50 * size}, 8)), "tail")
    # Four queries take 200 and the fifth slowest 50.
    assert cells(found, "extra_ns") == pytest.approx({"batch size": 120, "a": 0})


def test_a_collection_on_another_thread_is_not_blamed_on_the_layer_that_it_held_up():
    roots = served(range(0, 200_000, 2000), stalling)
    found = table(tree(*roots, span("gc", "gc", 100_015, 101_015)), "tail")
    assert cells(found, "extra_ns") == {"garbage collection": 1000, "a": 0, "b": 0}


def test_a_few_queries_have_no_tail():
    with pytest.raises(ViewUnavailableError, match=r"\b3\b.*--trace-queries"):
        table(tree(*served([0, 50, 100], stalling)), "tail")


@pytest.mark.slow
# On a busy machine, a wait for the CPU can outlast the planted stall.
@pytest.mark.alone
def test_a_server_run_with_one_call_in_a_hundred_stalling_names_the_layer():
    run = spanbench.run(
        f"{MODELS}:stalls_now_and_then", inputs="x:8:float32", scenario="Server", qps=150,
        threads=1, max_latency_ms=60_000, trace_level="framework", trace_queries=400,
        user_conf=shortest_run(),
    )  # fmt: skip
    spans = SpanTree.open(run)
    first = table(spans, "tail", "layer").rows[0]
    assert (first["kind"], first["name"]) == ("layer", "1.stall")
    stalls_ns = {
        each["trace_id"]: each["end_ns"] - each["start_ns"]
        for each in run.spans().to_pylist()
        if each["name"] == "1.stall" and each["end_ns"] - each["start_ns"] >= 200e6
    }
    # A sleep can last longer than it was asked to, so the upper limit is what was recorded.
    assert 0.75 * 200e6 <= first["extra_ns"] <= 1.25 * max(stalls_ns.values())
    assert stalls_ns.keys() & set(first["trace_ids"].split())


@pytest.mark.slow
def test_an_overloaded_server_run_names_queueing():
    run = spanbench.run(
        f"{MODELS}:takes_5_ms", inputs="x:8:float32", scenario="Server", qps=1000, max_batch_size=1,
        duration=0.2, trace_level="model", trace_queries=200,
    )  # fmt: skip
    spans = SpanTree.open(run)
    assert table(spans, "tail").rows[0]["kind"] == "queue"
    assert table(spans, "tail", "layer").rows[0]["name"] == "queue"
    assert table(spans, "tail").figure("median_latency_ns") == logged(run.folder)[P50]
    assert "queue" in [each.kind for each in findings(RunViews(run))]


@pytest.mark.full
@pytest.mark.alone
def test_a_stall_that_starts_late_is_placed_in_its_layer():
    run = spanbench.run(
        f"{MODELS}:stalls_late", inputs="x:8:float32", threads=1, trace_level="framework"
    )
    first, *others = run.rows("tail")
    assert (first["cause"], first["kind"], first["why"]) == ("stall", "layer", "blocked")
    assert first["extra_ns"] == pytest.approx(200e6, rel=0.25)
    assert not [row for row in others if row["kind"] == "layer"]
