"""The roofline view, on a machine that does 100 FLOPs or moves 10 bytes in a nanosecond."""

import json

import pytest

from spanbench.analysis.trace.span_tree import ViewUnavailableError
from spanbench.analysis.views.registry import RunViews
from spanbench.report.html.run_sections.roofline import roofline_blocks
from spanbench.store.roof import Roof
from tests.analysis.traces import batch, cells, launch, layer, op, predict, span, table, tree

MS, MB = 1_000_000, 1_000_000
ROOF = Roof(flops_per_s={"float32": 100e9}, bytes_per_s={MB // 10: 50e9, 10 * MB: 10e9})


def product(flops, moved=MB, dtype="float32", **more):
    return {"op_flops": flops, "op_bytes": moved, "op_dtype": dtype, **more}


def model(*layers, roof=ROOF, **config):
    """Each layer is a name, a time in ms and its one operator's cost. The batch has 4 samples."""
    spans, now = [], 0
    for name, ms, cost in layers:
        start, now = now, now + round(ms * MS)
        spans.append(layer(name, start, now, op(f"{name}_op", start, now, **cost)))
    return traced(*batch("t", {0: 0}, 0, now, predict(0, now, *spans), size=4), roof=roof, **config)


def traced(*roots, roof=ROOF, **config):
    found = tree(*roots, **config)
    found.result.roof = roof
    return found


def roofline(*layers, **settings):
    return table(model(*layers, **settings), "roofline")


def test_each_layer_gets_its_bound_and_its_distance_from_it():
    found = roofline(
        ("conv", 2, product(160e6)),
        ("copy", 4, {"op_bytes": 10 * MB}),
        ("tiny", 0.05, product(1000, 1000)),
    )
    assert cells(found, "bound", "flops", "bytes", "limit_ns", "of_limit") == {
        "copy": ("memory", 0, 10 * MB, pytest.approx(MS), 0.25),
        "conv": ("compute", 160e6, MB, pytest.approx(1.6 * MS), 0.8),
        "tiny": ("overhead", 1000, 1000, pytest.approx(20), 0.0004),
    }
    assert found.figure("flops_per_sample") == 160_001_000 / 4
    assert not any("raised" in note for note in found.notes)


def test_time_in_python_and_in_views_is_overhead_and_nested_costs_count_once():
    inner = op("copy_", MS, 2 * MS, op_bytes=MB)
    linear = op("linear", 0, 3 * MS, op("addmm", MS, 3 * MS, inner, **product(100e6)), op_bytes=0)
    spans = traced(predict(0, 10 * MS, layer("fc", 0, 10 * MS, linear)))
    found = table(spans, "roofline")
    assert cells(found, "bound", "bytes", "of_limit", "overhead_ns", "uncounted_ns") == {
        "fc": ("overhead", MB, 0.1, 8 * MS + 10_000, None)
    }
    assert found.figure("flops_per_sample") is None
    assert cells(table(spans, "roofline", "op"), "time_ns", "of_limit")["addmm"] == (2 * MS, 0.5)


def test_an_unknown_cost_is_null_and_its_time_is_reported():
    found = roofline(("conv", 1, product(50e6)), ("custom", 3, {}))
    assert cells(found, "flops", "bytes", "bound", "of_limit", "uncounted_ns")["custom"] == (
        *(None, None, None, None),
        3 * MS,
    )
    assert (found.figure("uncounted_share"), found.figure("of_limit")) == (0.75, 0.5)
    assert any("75.0%" in note and "custom_op" in note for note in found.notes)
    only_copies = roofline(("copy", 1, {"op_bytes": MB}), ("custom", 3, {}))
    assert only_copies.figure("flops_per_sample") is None


def test_data_in_a_cache_is_held_to_the_caches_bandwidth_and_streamed_weights_are_not():
    gemv = product(MB // 2, op_weight_bytes=MB)
    alone = roofline(("fc", 0.1, gemv))
    assert cells(alone, "of_limit") == {"fc": 0.2}
    many = roofline(*((f"fc{number}", 0.2, gemv) for number in range(10)))
    assert set(cells(many, "bound", "of_limit").values()) == {("memory", 0.5)}


def test_a_roof_that_was_measured_too_low_is_raised_for_every_layer_with_a_note():
    found = roofline(
        ("fast", 1, product(200e6)),
        ("slow", 1, product(100e6)),
        ("stream", 1, {"op_bytes": 30 * MB}),
    )
    assert cells(found, "of_limit") == {"fast": 1, "slow": 0.5, "stream": 1}
    assert found.figure("peak_flops_per_s") == pytest.approx(200e9)
    assert found.figure("memory_bytes_per_s") == pytest.approx(30e9)
    assert any("2.00 times the float32 peak" in note for note in found.notes)
    assert any("3.00 times the bandwidth" in note for note in found.notes)


def test_a_winograd_convolution_does_not_raise_the_roof_of_a_matrix_product():
    found = roofline(("conv", 1, product(225e6, op_has_shortcut=1)), ("fc", 1, product(90e6)))
    assert cells(found, "of_limit") == {"conv": 1, "fc": 0.9}
    assert found.figure("peak_flops_per_s") == 100e9
    assert any("2.25 times" in note and "Winograd" in note for note in found.notes)


def test_each_type_has_its_own_peak_and_an_emulated_one_is_held_to_float32s():
    peaks = {"float32": 100e9, "int8": 400e9, "bfloat16": 1e9, "tf32": 800e9}
    roof = ROOF.model_copy(update={"flops_per_s": peaks})
    layers = [(dtype, 4, product(200e6, dtype=dtype)) for dtype in ("float32", "int8", "bfloat16")]
    assert cells(roofline(*layers, roof=roof), "of_limit") == {
        "float32": 0.5,
        "int8": 0.125,
        "bfloat16": 0.5,
    }
    assert cells(roofline(*layers, roof=roof, dtype="tf32"), "of_limit")["float32"] == 0.0625
    assert any("bfloat16, int8 was not measured" in note for note in roofline(*layers).notes)


def test_on_a_gpu_the_time_is_that_of_the_kernels():
    gemm = launch(10, 20, span("kernel", "gemm", MS, 3 * MS))
    stray = launch(60, 70, span("kernel", "custom", 3 * MS, 4 * MS))
    work = [
        layer("fc", 0, 50, op("mm", 0, 40, gemm, **product(100e6))),
        layer("own", 50, 80, stray),
    ]
    found = table(traced(predict(0, 5 * MS, *work), device="cuda:0"), "roofline")
    assert cells(found, "time_ns", "bound", "of_limit", "uncounted_ns") == {
        "fc": (2 * MS, "compute", 0.5, None),
        "own": (MS, None, None, MS),
    }
    with pytest.raises(ViewUnavailableError, match="--trace-level system"):
        roofline(("fc", 1, product(1e6)), device="cuda:0")


def test_a_copy_from_the_host_is_not_held_to_the_gpus_bandwidth():
    def copied(direction):
        copy = launch(1, 2, span("memcpy", "copy", MS, 3 * MS, memcpy_direction=direction))
        spans = traced(predict(0, 3 * MS, op("copy_", 0, 9, copy, op_bytes=10 * MB)), device="cuda")
        return cells(table(spans, "roofline"), "bound", "of_limit")["copy_"]

    assert (copied("DtoD"), copied("HtoD")) == (("memory", 0.5), (None, None))


def test_with_no_roof_the_counts_remain_and_with_no_counts_the_view_is_refused():
    found = roofline(("fc", 1, product(8e6)), roof=None)
    assert cells(found, "flops", "bound", "of_limit") == {"fc": (8e6, None, None)}
    with pytest.raises(ViewUnavailableError, match="no operator costs"):
        roofline(("fc", 1, {"op_flops": 8e6}))


def test_the_chart_draws_every_point_on_or_under_a_roof():
    spans = model(("conv", 1, product(225e6, op_has_shortcut=1)), ("fc", 1, product(2e6, 20 * MB)))
    views = RunViews(spans.result)
    views.open_trace = lambda: spans
    chart, _ = roofline_blocks(views)
    drawn = {trace["name"]: trace for trace in json.loads(chart.json())["data"]}
    assert (drawn["bound by compute"]["x"], drawn["bound by compute"]["y"]) == ([225], [225])
    assert (drawn["bound by memory"]["x"], drawn["bound by memory"]["y"]) == ([0.1], [2])
    assert drawn["Peak, float32 with shortcuts: 225 GFLOP/s"]["y"] == [225, 225]
    slope = drawn["Memory bandwidth: 20.0 GB/s"]
    assert slope["y"] == pytest.approx([20 * x for x in slope["x"]])
