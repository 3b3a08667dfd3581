import time
from collections import defaultdict

import numpy as np
import pytest

import spanbench
from spanbench.analysis.views.registry import RunViews
from tests.serving.mock import mock_server
from tests.span_tree import Tree
from tests.support import brief, factory, logged, torch_factory

pytestmark = pytest.mark.slow

LATE_STALL = """
import itertools, time, spanbench
def make():
    calls = itertools.count(1)
    def model(x):
        if next(calls) % 1000 == 0:
            with spanbench.block("stall"):
                time.sleep(0.03)
        return x
    return model
"""
NAP = "import time\ndef make(): return lambda x: time.sleep(0.00005) or x"


@pytest.mark.parametrize("scenario", ["Server", pytest.param("Offline", marks=pytest.mark.full)])
def test_with_two_workers_each_batch_has_exactly_its_own_layers(scenario):
    run = spanbench.run(
        torch_factory("nested"),
        dataset="digits",
        workers=2,
        max_batch_size=4,
        trace_level="framework",
        trace_queries=400,
        **brief(scenario),
    )
    tree = Tree(run)
    layers = {"Sequential": ["0", {"1": ["1.0", "1.1", "1.2"]}]}
    for batch in tree.of_kind("batch"):
        assert tree.outline(tree.by_id[batch["parent_id"]]) == {
            "query": ["queue", {"batch": [{"predict": [layers]}, "postprocess"]}]
        }
    assert sum(batch["attributes"]["batch.size"] for batch in tree.of_kind("batch")) == 400
    assert len({batch["thread"] for batch in tree.of_kind("batch")}) == 2
    assert {(s["layer"], s["attributes"]["layer.type"]) for s in tree.of_kind("layer")} == {
        *[("", "Sequential"), ("0", "Linear"), ("1", "Sequential")],
        *[("1.0", "ReLU"), ("1.1", "Dropout"), ("1.2", "Linear")],
    }
    assert not run.performance.traced


def test_the_oldest_query_of_a_batch_is_its_root_and_the_others_point_to_it():
    run = spanbench.run(
        factory("sleeps_5_ms"),
        inputs="x:4:float32",
        max_batch_size=16,
        trace_level="model",
        trace_queries=60,
        **brief("Server"),
    )
    tree = Tree(run)
    queries = tree.of_kind("query")
    assert sorted(query["attributes"]["query.number"] for query in queries) == list(range(60))
    assert len(tree.of_kind("batch")) < 60
    for batch in tree.of_kind("batch"):
        other_queries = [
            q for q in queries if q["attributes"].get("batch.span_id") == batch["span_id"]
        ]
        assert len(other_queries) + 1 == batch["attributes"]["batch.size"]
        for query in other_queries:
            assert query["attributes"]["batch.trace_id"] == batch["trace_id"]
            assert query["start_ns"] >= tree.by_id[batch["parent_id"]]["start_ns"]
    assert min(span["end_ns"] - span["start_ns"] for span in tree.of_kind("predict")) >= 5e6
    assert run.trace.server_qps == pytest.approx(1500 / max(1, run.trace.overhead.ratio))


def test_a_query_larger_than_a_batch_gets_a_trace_for_each_batch():
    run = spanbench.run(
        factory("identity"),
        inputs="x:4:float32",
        max_batch_size=3,
        trace_level="application",
        trace_queries=5,
        **brief("MultiStream"),
    )
    tree, sizes = Tree(run), defaultdict(list)
    for batch in tree.of_kind("batch"):
        number = tree.by_id[batch["parent_id"]]["attributes"]["query.number"]
        sizes[number].append(batch["attributes"]["batch.size"])
    assert sizes == {number: [3, 3, 2] for number in range(5)}
    assert {span["level"] for span in tree.spans} == {"application"}


def test_tracing_the_scored_pass_is_marked_and_unavailable_levels_are_listed():
    before_ns = time.time_ns()
    run = spanbench.run(
        factory("sleeps_5_ms"),
        dataset="synthetic",
        inputs="x:4:float32",
        count=9,
        trace_level="full",
        trace_scored=True,
        duration=0.2,
    )
    tree = Tree(run)
    assert run.performance.traced
    assert run.trace.scored
    assert len(tree.of_kind("query")) == logged(run.folder)["result_query_count"]
    assert list(run.trace.unavailable)[:3] == ["framework", "library", "system"]
    assert [tree.outline(span) for span in tree.of_kind("load")] == [
        "load model",
        {"load samples": ["preprocess"] * 9},
    ]
    assert all(before_ns < span["start_ns"] < time.time_ns() for span in tree.spans)


def test_every_stall_of_a_long_pass_is_kept_beside_the_uniform_sample(tmp_path):
    (tmp_path / "late.py").write_text(LATE_STALL)
    (tmp_path / "user.conf").write_text("min_query_count = 30000\nmin_duration = 0")
    run = spanbench.run(
        f"{tmp_path}/late.py:make", inputs="x:4:float32", count=1, trace_level="model",
        user_conf=tmp_path / "user.conf",
    )  # fmt: skip
    views = RunViews(run)
    sample, everything = views.tree, views.tree_with_slowest
    assert 2000 < run.trace.queries <= logged(run.folder)["result_query_count"]
    assert sample.is_kind("query").sum() == run.trace.sampled_batches == 2000
    assert 2000 < everything.is_kind("query").sum() <= 2200
    # The model counts its own calls, and stalls in every thousandth.
    numbers = everything.attribute("query.number")[everything.nearest(everything.is_kind("query"))]
    stalled = np.sort(numbers[everything.name.among("stall")])
    assert set(np.diff(stalled)) == {1000}
    assert (stalled[0] < 1000, stalled[-1] >= run.trace.queries - 1000) == (True, True)
    assert "2,000 of" in views.table("stage").source


def test_the_stages_of_a_sampled_offline_query_add_up_without_a_false_wait(tmp_path):
    (tmp_path / "user.conf").write_text("min_query_count = 8000\nmin_duration = 0")
    (tmp_path / "nap.py").write_text(NAP)
    run = spanbench.run(
        f"{tmp_path}/nap.py:make", inputs="x:4:float32", count=1, scenario="Offline",
        max_batch_size=1, trace_level="model", trace_scored=True, user_conf=tmp_path / "user.conf",
    )  # fmt: skip
    assert (run.trace.queries, run.trace.batches, run.trace.sampled_batches) == (1, 8000, 2000)
    waiting, *stages = RunViews(run).table("stage").rows
    batches = run.batches().to_pydict()
    busy_ns = sum(batches["end_ns"]) - sum(batches["start_ns"])
    idle = 1 - busy_ns / (batches["end_ns"][-1] - batches["issued_ns"][0])
    assert waiting["share"] == pytest.approx(idle, abs=0.01)
    assert waiting["share"] + sum(row["share"] or 0 for row in stages) == pytest.approx(1)


def test_a_served_models_traced_pass_has_as_many_requests_as_its_scored_pass():
    with mock_server(first_token_ms=5, per_token_ms=1) as mock:
        run = spanbench.run(
            mock.openai, concurrency=4, output_tokens=2, duration=0.3, trace_level="model"
        )
    tree = RunViews(run).tree
    assert tree.is_kind("query").sum() == run.trace.queries == run.performance.samples
    assert not tree.on_accelerator
