from collections import Counter
from itertools import pairwise

import pytest

import spanbench
from spanbench.agents.base import LevelUnavailableError
from spanbench.conf.source import Source
from spanbench.models.fetch import fetch
from tests.span_tree import Tree
from tests.support import (
    BACKENDS,
    brief,
    compiling_factory,
    full_except,
    load_in_process,
    shortest_run,
    torch_factory,
)

pytestmark = pytest.mark.slow

# ONNX Runtime's times are whole µs, and JAX's clock is accurate to about 15 µs.
SLACK_NS = 50_000
PRODUCTS = {"aten::addmm", "Gemm", "FusedGemm", "_FusedMatMul", "MatMul", "dot_general"}
# On some processors, TensorFlow uses oneDNN's kernels in place of its own.
PRODUCTS |= {"_MklNativeFusedMatMul", "_MklMatMul"}


def duration_ns(span):
    return span["end_ns"] - span["start_ns"]


@pytest.mark.parametrize("backend", full_except(BACKENDS, "pytorch", "tensorflow"))
def test_with_two_workers_under_server_load_each_batch_has_exactly_its_own_operators(backend):
    settings = brief("Server") | {"qps": 20_000}
    run = spanbench.run(
        "digits-mlp", backend=backend, workers=2, max_batch_size=2, trace_level="library",
        trace_queries=400, **settings,
    )  # fmt: skip
    tree = Tree(run, SLACK_NS)
    batches = sorted(tree.of_kind("batch"), key=lambda batch: batch["start_ns"])
    assert run.trace.unavailable == {}
    assert any(b["start_ns"] < a["end_ns"] for a, b in pairwise(batches))
    operators_by_size = {}
    for batch in batches:
        size = batch["attributes"]["batch.size"]
        operators = [span for span in tree.below(batch) if span["kind"] == "op"]
        found = Counter((op["name"], op["layer"]) for op in operators)
        assert found == operators_by_size.setdefault(size, found)
        if size == 2:
            products = [op["attributes"] for op in operators if op["name"] in PRODUCTS]
            assert len(products) == 3
            # The last layer's product has this batch's rows: two of 64 in, or two of 10 out.
            assert {"2x64", "2x10"} & {
                s for text in products[-1].values() for s in str(text).split(", ")
            }
    assert 2 in operators_by_size


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
def test_resnet50s_operator_time_is_attributed_to_its_sixteen_blocks(backend):
    run = spanbench.run(
        "resnet50", backend=backend, count=2, threads=1, user_conf=shortest_run(),
        trace_level="library", trace_queries=2,
    )  # fmt: skip
    tree = Tree(run, SLACK_NS)
    outermost = [op for op in tree.of_kind("op") if tree.parent(op)["kind"] != "op"]
    attributed_ns = sum(duration_ns(op) for op in outermost if op["layer"])
    assert attributed_ns >= 0.95 * sum(map(duration_ns, outermost))
    paths = {span["layer"] for span in tree.of_kind("layer")}
    assert {path for path in paths if path.count(".") == 5} == {
        f"resnet.encoder.stages.{stage}.layers.{block}"
        for stage, depth in enumerate((3, 4, 6, 3))
        for block in range(depth)
    }
    assert {span["attributes"].get("derived", False) for span in tree.of_kind("layer")} == {
        backend != "pytorch"
    }


def test_pytorch_operators_have_shapes_flops_and_bytes_under_the_right_layer():
    run = spanbench.run(
        torch_factory("nested"), dataset="digits", max_batch_size=8, trace_level="library",
        trace_queries=8, **brief("Offline"),
    )  # fmt: skip
    first, second = [op for op in Tree(run).of_kind("op") if op["name"] == "aten::addmm"]
    assert (first["layer"], second["layer"]) == ("0", "1.2")
    assert first["attributes"] == {
        "op.type": "aten::addmm",
        "op.input_shapes": "32, 8x64, 64x32",
        "op.flops": 2 * 8 * 64 * 32,
        "op.bytes": 4 * (32 + 8 * 64 + 64 * 32 + 8 * 32),
        "op.weight_bytes": 4 * 64 * 32,
        "op.dtype": "float32",
        "op.allocated_bytes": 8 * 32 * 4,
        "op.in_use_bytes": 0,
        "op.peak_bytes": 8 * 32 * 4,
    }


def test_our_onnx_export_has_pytorchs_layer_paths_and_framework_level_has_no_operators():
    run = spanbench.run(
        torch_factory("nested"), backend="onnxruntime", options={"optimization": "none"},
        dataset="digits", duration=0.1, trace_level="framework", trace_queries=1,
    )  # fmt: skip
    tree = Tree(run, SLACK_NS)
    assert [tree.outline(span) for span in tree.of_kind("predict")] == [
        {"predict": ["0", {"1": ["1.0", "1.2"]}]}
    ]


@pytest.mark.parametrize(
    ("model", "flags", "layers"),
    [
        (
            torch_factory("WithFunctionalRelu"),
            {"backend": "onnxruntime", "inputs": "x:16x8x8:float32"},
            ["big", "head", "side"],
        ),
        pytest.param(
            torch_factory("with_batch_norms"),
            {"backend": "onnxruntime", "inputs": "x:16x8x8:float32"},
            ["0", "3"],
            marks=pytest.mark.full,
        ),
        pytest.param(
            compiling_factory("keras_with_activations"), {}, ["net.big"], marks=pytest.mark.full
        ),
    ],
    ids=["onnxruntime", "a folded batch norm", "tensorflow"],
)
def test_a_product_that_was_fused_with_its_activation_keeps_its_own_layer(model, flags, layers):
    run = spanbench.run(model, duration=0.1, trace_level="library", trace_queries=1, **flags)
    operators = Tree(run, SLACK_NS).of_kind("op")
    assert not [op for op in operators if op["name"] == "Relu"]
    products = [op for op in operators if "Conv" in op["name"] or op["name"] in PRODUCTS]
    assert sorted(op["layer"] or "" for op in products) == layers


@pytest.mark.parametrize("level", [pytest.param("model", marks=pytest.mark.full), "library"])
def test_all_three_kinds_of_region_appear_once_as_blocks(level):
    run = spanbench.run(
        compiling_factory("torch_with_regions"), inputs="x:4:float32", duration=0.1,
        trace_level=level, trace_queries=1,
    )  # fmt: skip
    tree = Tree(run)
    ours, torchs, otels = tree.of_kind("block")
    assert [ours["name"], torchs["name"], otels["name"]] == ["ours", "torch's", "otel's"]
    assert (tree.parent(otels), tree.parent(torchs), otels["attributes"]) == (
        torchs,
        ours,
        {"step": 3},
    )
    if level == "library":
        assert [span["name"] for span in tree.children[otels["span_id"]]] == ["fc"]
        assert [span["name"] for span in tree.children[torchs["span_id"]]] == [
            "aten::sin",
            "otel's",
        ]


@pytest.mark.parametrize("backend", [pytest.param("tensorflow", marks=pytest.mark.full), "jax"])
def test_a_block_inside_a_graph_holds_its_operators(backend):
    run = spanbench.run(
        compiling_factory(f"{backend}_with_a_block"), backend=backend, inputs="x:64x64:float32",
        duration=0.1, trace_level="library", trace_queries=1,
    )  # fmt: skip
    tree = Tree(run, SLACK_NS)
    (block,) = tree.of_kind("block")
    inside = {span["name"].lower() for span in tree.below(block)}
    assert (block["name"], "sin" in inside, "cos" in inside) == ("my <block>", True, False)


@pytest.mark.full
def test_a_compiled_graph_stays_whole_and_shows_its_fused_kernels():
    run = spanbench.run(
        compiling_factory("pytorch_with_a_block"), backend="pytorch", options={"compile": True},
        inputs="x:64x64:float32", duration=0.1, trace_level="library", trace_queries=1,
    )  # fmt: skip
    names = [op["name"] for op in Tree(run).of_kind("op")]
    assert sum(name.startswith("Torch-Compiled Region") for name in names) == 1
    assert any("cpp_fused" in name and "sin" in name for name in names)
    assert "aten::sin" not in names
    assert list(run.trace.unavailable) == ["framework"]


@pytest.mark.full
def test_a_pass_too_long_for_the_profiler_runs_whole_and_every_kept_batch_has_its_operators():
    asked = {"backend": "onnxruntime", "trace_level": "library"}
    run = spanbench.run("digits-mlp", duration=0.1, trace_queries=120_000, **asked)
    kinds = Counter(run.spans()["kind"].to_pylist())
    assert (run.trace.dropped, run.trace.orphans, kinds["op"] % kinds["batch"]) == (0, 0, 0)
    assert run.trace.queries == 120_000
    assert run.trace.queries * kinds["op"] / kinds["batch"] > 300_000
    assert kinds["load"] == 2


def test_a_missing_private_api_costs_the_level_and_not_the_run(monkeypatch, tmp_path):
    import torch

    agent = load_in_process("pytorch", fetch(Source(definition="digits-mlp"), trust_code=False))
    monkeypatch.delattr(torch._C._profiler, "_RecordFunctionFast")
    with pytest.raises(LevelUnavailableError, match="_RecordFunctionFast"):
        agent.operator_profiler(tmp_path)


@pytest.mark.full
def test_a_scored_pass_too_long_for_the_profiler_is_not_cut_short():
    run = spanbench.run(
        torch_factory("nested"),
        dataset="digits",
        duration=6,
        threads=1,
        trace_level="library",
        trace_scored=True,
    )
    assert "profiler" in run.trace.unavailable["library"]
    assert run.performance.duration_s > 5.9
    assert "layer" in run.spans()["kind"].unique().to_pylist()
