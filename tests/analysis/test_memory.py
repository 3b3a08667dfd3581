from spanbench.tracer.allocations import Allocation, memory_attributes
from spanbench.tracer.operators import Operator
from tests.analysis.traces import cells, layer, op, predict, table, tree


def test_a_gpus_allocator_is_followed_apart_from_the_hosts():
    operators = [Operator("op", 1, *times) for times in [(10, 50), (20, 30), (60, 70)]]
    events = [(5, 100, False), (25, 900, False), (26, 7, True), (40, -900, False), (65, 30, False)]
    assert memory_attributes(operators, [Allocation(1, *event) for event in events]) == {
        1: {
            "op.allocated_bytes": 900,
            "op.in_use_bytes": 100,
            "op.peak_bytes": 1000,
            "op.host_allocated_bytes": 7,
            "op.host_in_use_bytes": 0,
            "op.host_peak_bytes": 7,
        },
        2: {"op.allocated_bytes": 30, "op.in_use_bytes": 100, "op.peak_bytes": 130},
    }


def test_each_allocator_has_its_own_rows():
    on_gpu = {"op_allocated_bytes": 900, "op_in_use_bytes": 100, "op_peak_bytes": 1000}
    on_host = {"op_host_allocated_bytes": 7, "op_host_in_use_bytes": 0, "op_host_peak_bytes": 7}
    work = layer("fc", 0, 9, op("aten::mm", 1, 2, **on_gpu, **on_host))
    rows = table(tree(predict(0, 10, work), device="cuda"), "memory").rows
    assert [(row["name"], row["memory"], row["peak_bytes"]) for row in rows] == [
        ("fc", "gpu", 900),
        ("fc", "cpu", 7),
    ]


def test_the_largest_call_counts_and_a_backend_that_reports_no_frees_has_no_peak():
    def call(at, size):
        operators = [op("Gemm", at + n, at + n + 1, op_allocated_bytes=size) for n in (1, 3)]
        return predict(at, at + 10, *operators)

    found = table(tree(call(0, 40), call(10, 100), call(20, 40)), "memory")
    assert cells(found, "allocated_bytes", "peak_bytes") == {"Gemm": (200, None)}
    assert found.figure("call_peak_bytes") is None
