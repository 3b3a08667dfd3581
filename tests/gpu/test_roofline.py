"""The roofline on a real CUDA device, with no network."""

import pytest

import spanbench
from spanbench.analysis.views.registry import RunViews
from tests.gpu.support import need_cuda_on
from tests.support import ROOT, brief

pytestmark = pytest.mark.gpu

ROWS, WIDTH = 512, 2048


@pytest.mark.parametrize("dtype", ["float32", "tf32", "bfloat16"])
def test_large_products_are_near_the_peak_of_their_type_by_their_kernels_time(dtype):
    need_cuda_on("pytorch")
    run = spanbench.run(
        f"{ROOT / 'tests/gpu/models.py'}:products", inputs=[f"x:{ROWS}x{WIDTH}:float32"],
        device="cuda", dtype=dtype, trace_level="system", trace_queries=20, **brief("SingleStream"),
    )  # fmt: skip
    assert run.roof, run.notes
    views = RunViews(run)
    table = views.table("roofline")
    print(run.roof, *table.figures, *table.rows, *table.notes, sep="\n")
    assert table.figure("flops_per_sample") == 2 * 2 * ROWS * WIDTH**2
    # A peak that was measured in the wrong type, or without waiting, is several times off.
    assert table.figure("peak_flops_per_s") < 1.3 * run.roof.flops_per_s[dtype]
    rows = {row["name"]: row for row in table.rows}
    kernels_ns = {row["name"]: row["busy_ns"] for row in views.table("kernel", "layer").rows}
    for name in ("0", "2"):
        assert rows[name]["bound"] == "compute"
        assert 0.2 < rows[name]["of_limit"] <= 1
        assert rows[name]["time_ns"] == pytest.approx(kernels_ns[name])
    assert rows["1"]["bound"] in ("memory", "overhead")
    assert 50e9 < table.figure("memory_bytes_per_s") < 20e12
