import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanbench.analysis.trace.span_tree import ViewUnavailableError
from tests.analysis.traces import batch, cells, launch, layer, op, predict, span, table, tree


@pytest.fixture(scope="module")
def nested():
    """`h` is a list of modules, which is never called."""

    def linear(name, start, shapes):
        work = op("aten::addmm", start + 2, start + 18, op_flops=160, op_input_shapes=shapes)
        call = op("aten::linear", start + 1, start + 19, work, op_input_shapes=shapes)
        return layer(name, start, start + 20, call, layer_type="Linear")

    inner = layer(
        "h.0", 10, 60, linear("h.0.a", 10, "1x8"), linear("h.0.b", 35, "1x4"), layer_type="Seq"
    )
    model = layer("", 5, 95, inner, linear("head", 70, "1x8"), layer_type="Seq")
    return tree(
        span("load", "load model", -50, -10, op("aten::randn", -40, -20)), predict(0, 100, model)
    )


def test_a_layers_self_time_keeps_its_operators_and_leaves_out_its_layers(nested):
    found = table(nested, "layer")
    assert cells(found, "total_ns", "self_ns", "share") == {
        "(model)": (90, 20, 0.2),
        "h.0": (50, 10, 0.1),
        "h.0.a": (20, 20, 0.2),
        "h.0.b": (20, 20, 0.2),
        "head": (20, 20, 0.2),
    }
    assert (found.figure("model_ns"), found.figure("outside_ns")) == (100, 10)
    assert cells(found, "flops", "total_flops", "flops_per_s")["h.0"] == (None, 320, 6.4e9)


def test_a_type_inside_itself_is_totalled_once(nested):
    found = table(nested, "layer", "type")
    assert cells(found, "calls", "total_ns", "self_ns") == {
        "Seq": (2, 90, 30),
        "Linear": (3, 60, 60),
    }


def test_depth_folds_layers_into_a_container_that_is_never_called(nested):
    found = table(nested, "layer", depth=1)
    assert cells(found, "calls", "self_ns", "flops") == {
        "h": (1, 50, 320),
        "(model)": (1, 20, None),
        "head": (1, 20, 160),
    }


def test_operators_group_by_shape_layer_and_depth_and_loading_is_left_out(nested):
    rows = table(nested, "op", "shape").rows
    assert {(row["name"], row["shapes"]): row["self_ns"] for row in rows} == {
        ("aten::addmm", "1x8"): 32,
        ("aten::addmm", "1x4"): 16,
        ("aten::linear", "1x8"): 4,
        ("aten::linear", "1x4"): 2,
    }
    assert cells(table(nested, "op", "layer"), "total_ns") == {"h.0.a": 18, "h.0.b": 18, "head": 18}
    assert cells(table(nested, "op", depth=1), "self_ns", "flops") == {"aten::linear": (54, 480)}


def test_flops_count_once_and_the_operator_that_does_the_work_gets_the_rate():
    backend = op(
        "aten::mkldnn", 10, 90, op("aten::empty", 11, 12), op("aten::mm", 20, 30, op_flops=7)
    )
    found = table(tree(predict(0, 100, op("aten::conv2d", 0, 100, backend, op_flops=500))), "op")
    assert found.figure("flops") == 500
    assert cells(found, "flops", "flops_per_s") == {
        "aten::conv2d": (500, 5e9),
        "aten::mkldnn": (None, 5e9),
        "aten::mm": (None, None),
        "aten::empty": (None, None),
    }


def test_a_launch_time_never_passes_for_the_time_of_the_flops():
    spans = tree(predict(0, 100, op("aten::mm", 0, 1, op_flops=10**9)), device="cuda:0")
    assert cells(table(spans, "op"), "flops_per_s", "device_ns") == {"aten::mm": (None, None)}


def test_a_graphs_layer_in_several_pieces_is_one_call_and_overlap_is_shared():
    spans = tree(
        predict(
            0,
            100,
            layer("a", 0, 40, op("dot", 0, 40), derived=True),
            layer("b", 20, 70, op("add", 20, 30), op("add", 60, 70), derived=True),
            layer("a", 80, 110, op("dot", 80, 110), derived=True),
        )
    )
    # `b` has half of 20 to 30, none of its gap while `dot` runs, and all of 40 to 70.
    assert cells(table(spans, "layer"), "calls", "total_ns") == {"a": (1, 55), "b": (1, 35)}
    assert cells(table(spans, "op"), "calls", "self_ns") == {"dot": (2, 55), "add": (2, 15)}
    assert table(spans, "tax").figure("tax_ns") == 30
    with pytest.raises(ViewUnavailableError, match=r"types.*--by op"):
        table(spans, "layer", "type")


@settings(max_examples=60, deadline=None, database=None)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 40), st.integers(0, 20)), min_size=1),
        min_size=1,
        max_size=3,
    )
)
def test_overlapping_operators_get_what_counting_each_nanosecond_gives(calls):
    expected, roots = Counter(), []
    for call, operators in enumerate(calls):
        named = {f"{call}.{n}": (at, at + length) for n, (at, length) in enumerate(operators)}
        roots.append(predict(0, 50, *(op(name, *times) for name, times in named.items())))
        for moment in range(50):
            running = [name for name, (start, end) in named.items() if start <= moment < end]
            expected.update({name: 1 / len(running) for name in running})
    found = table(tree(*roots), "op")
    assert cells(found, "self_ns") == pytest.approx({n: expected[n] for n in cells(found, "calls")})
    assert found.figure("outside_ns") == pytest.approx(50 * len(calls) - expected.total())


def test_spans_on_other_threads_are_left_out_and_counted():
    found = table(tree(predict(0, 10, op("aten::mm", 0, 10)), op("aten::mm", 0, 10)), "op")
    assert cells(found, "total_ns", "share") == {"aten::mm": (10, 1)}
    assert re.search(r"threads.*\b1\b", found.notes[-1])


def test_blocks_nest_and_one_in_post_processing_makes_the_shares_of_the_batch():
    inside = span("block", "outer", 0, 40, span("block", "inner", 10, 20))
    after = span("postprocess", "postprocess", 50, 100, span("block", "decode", 50, 75))
    found = table(tree(*batch("t", {0: 0}, 0, 100, predict(0, 50, inside), after)), "block")
    assert cells(found, "total_ns", "share") == {
        "outer": (40, 0.3),
        "decode": (25, 0.25),
        "inner": (10, 0.1),
    }


def test_a_block_around_a_profiled_call_counts():
    spans = tree(span("block", "encode", 0, 30, predict(5, 25)), predict(40, 50))
    assert cells(table(spans, "block"), "total_ns", "share") == {"encode": (30, 0.75)}


def test_stages_split_the_mean_latency_and_count_a_shared_batch_once():
    collecting = predict(32, 60, span("gc", "gc", 40, 48))
    spans = tree(
        span("load", "load samples", -30, -10, span("preprocess", "preprocess", -25, -20)),
        *batch("a", {0: 0, 1: 10}, 30, 70, collecting, span("postprocess", "postprocess", 60, 66)),
    )
    found = table(spans, "stage")
    assert cells(found, "total_ns", "per_query_ns") == {
        "queue": (30, 25),
        "batching": (6, 6),
        "predict": (20, 20),
        "postprocess": (6, 6),
        "garbage collection": (8, 8),
        "load samples": (15, None),
        "preprocess": (5, None),
    }
    assert found.figure("mean_latency_ns") == 65
    assert sum(row["share"] or 0 for row in found.rows) == pytest.approx(1)


def test_a_query_larger_than_a_batch_does_not_wait_while_its_own_batches_run():
    parts = [(10, 50), (30, 70), (80, 100)]
    roots = [batch(f"t{a}", {0: 0}, a, b, predict(a, b), size=4)[0] for a, b in parts]
    found = table(tree(*roots, scenario="Offline"), "stage")
    assert (found.figure("queries"), found.figure("mean_latency_ns")) == (1, 100)
    assert cells(found, "per_query_ns") == {"queue": 20, "batching": 0, "predict": 80}


def test_generation_steps_are_stages():
    steps = [
        span("step", "prefill", 0, 30),
        *(span("step", "decode", at, at + 9) for at in (30, 40)),
    ]
    found = table(tree(*batch("t", {0: 0}, 0, 50, predict(0, 50, *steps))), "stage")
    assert [(row["name"], row["calls"], row["total_ns"]) for row in found.rows[2:]] == [
        ("predict, between steps", 1, 2),
        ("prefill", 1, 30),
        ("decode", 2, 18),
    ]


def test_layers_operators_and_blocks_are_split_into_prefill_and_decode():
    def step(name, start, work_ns):
        end = start + work_ns
        inside = layer("fc", start + 1, end + 3, op("aten::mm", start + 2, end + 2))
        return span("step", name, start, end + 5, span("block", "mlp", start, end + 4, inside))

    spans = tree(
        predict(0, 100, step("prefill", 0, 40), step("decode", 50, 5), step("decode", 70, 7))
    )
    columns = ("self_ns", "prefill_ns", "decode_ns")
    assert cells(table(spans, "op"), *columns) == {"aten::mm": (52, 40, 12)}
    assert cells(found := table(spans, "layer"), *columns) == {"fc": (58, 42, 16)}
    assert (found.figure("prefill_ns"), found.figure("decode_ns")) == (45, 22)
    assert cells(table(spans, "block"), *columns) == {
        "mlp": (64, 44, 20),
        "decode": (2, None, 2),
        "prefill": (1, 1, None),
    }


def test_a_model_that_does_not_generate_has_no_prefill_column(nested):
    assert "prefill_ns" not in [column.key for column in table(nested, "layer").columns]


def test_tax_is_neither_operators_nor_waiting_for_a_kernel():
    work = op("aten::mm", 10, 20, launch(12, 15, span("kernel", "gemm", 18, 70)))
    found = table(tree(predict(0, 100, layer("fc", 5, 30, work)), device="cuda"), "tax")
    assert cells(found, "tax_ns") == {"(outside any layer)": 35, "fc": 5}
    assert found.figure("tax_share") == 0.4


def test_an_event_around_a_compiled_graph_does_not_hide_the_tax_inside():
    region = op("Torch-Compiled Region: 0/0", 0, 100, op("cpp_fused_add", 10, 40))
    assert table(tree(predict(0, 100, region)), "tax").figure("tax_share") == 0.7


def test_tax_on_a_gpu_needs_its_kernels():
    with pytest.raises(ViewUnavailableError, match="--trace-level system"):
        table(tree(predict(0, 100, op("aten::mm", 0, 1)), device="cuda"), "tax")


def test_an_attribute_is_not_read_out_of_a_users_text():
    fake = op("aten::mm", 0, 10, op_node='x", "op.flops": 99, "y', op_input_shapes='é"\\')
    assert cells(table(tree(predict(0, 10, fake)), "op"), "flops", "shapes") == {
        "aten::mm": (None, 'é"\\')
    }


@pytest.mark.parametrize("by", ["layer", "tax"])
def test_repeated_blocks_are_grouped_by_role(by):
    def block(n):
        steps = (("fc1", "Linear"), ("mlp.0", "Linear"), ("mlp.1", "GELU"))
        for at, (name, kind) in enumerate(steps):
            start = 100 * n + 10 * at
            work = op("aten::mm", start, start + 1)
            yield layer(f"h.{n}.{name}", start, start + at + 1, work, layer_type=kind)

    layers = [*block(0), *block(1), *block(10), layer("head.0.fc", 1100, 1107)]
    found = cells(table(tree(predict(0, 1200, *layers)), by, "role"), "self_ns")
    found.pop("(outside any layer)", None)
    assert found == {"h.*.fc1": 3, "h.*.mlp.0": 6, "h.*.mlp.1": 9, "head.0.fc": 7}
