import json
from pathlib import Path

import pytest

from spanbench.errors import InputError
from spanbench.tracer.export.selection import select_traces
from spanbench.tracer.export.thinning import Thinning, thinned
from spanbench.workflows.export import parse_thinning
from tests.analysis.traces import batch, launch, layer, op, predict, span, span_table, stored

LEVELS = {"layer": "framework", "op": "library", "launch": "system", "kernel": "system"}


def one_query():
    kernel = span("kernel", "gemm", 20_000, 90_000)
    product = op("mm", 10_000, 15_000, launch(11_000, 12_000, kernel))
    model = layer(
        "net", 2000, 98_000, layer("fc", 5000, 50_000, product, op("add", 20_000, 45_000))
    )
    return batch("a" * 32, {0: 0}, 1000, 100_000, predict(1000, 99_000, model))


def parents(thinning):
    table = span_table(one_query())
    levels = [LEVELS.get(kind, "application") for kind in table["kind"].to_pylist()]
    table = table.set_column(table.schema.get_field_index("level"), "level", [levels])
    rows = thinned(table, thinning).to_pylist()
    name_of = {row["span_id"]: row["name"] for row in rows} | {None: None}
    return {row["name"]: name_of[row["parent_id"]] for row in rows}


def test_what_remains_hangs_under_its_nearest_remaining_ancestor():
    top = {"query": None, "batch": "query", "predict": "batch"}
    layers = {"net": "predict", "fc": "net"}
    assert parents(Thinning(("framework", "system"))) == top | {
        "queue": "query",
        "mm": "predict",
        "add": "predict",
    }
    assert parents(Thinning(shorter_than_us=25)) == top | layers | {"add": "fc", "gemm": "fc"}
    assert parents(Thinning(shorter_than_us=1e9)) == {"query": None, "batch": "query"}


def test_the_command_counts_what_it_left_out(cli, tmp_path):
    run = stored(tmp_path / "run", *one_query())
    to_file = ("export", run.folder, "--format", "chrome", "--out", "t.json")
    done = cli(*to_file, "--min-span-us", 20)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == 7
    assert "3 of the trace's 10 spans" in done.out


@pytest.mark.parametrize(
    ("levels", "least_us"),
    [(["application"], None), (["ops"], None), ([""], None), ([], -1), ([], float("nan"))],
)
def test_a_bad_level_or_length_is_refused(levels, least_us):
    with pytest.raises(InputError, match="--skip-level" if levels else "--min-span-us"):
        parse_thinning(levels, least_us)


def test_the_median_query_comes_from_the_uniform_sample():
    roots = []
    for number, latency_ns in enumerate([10, 20, 30, 500, 600, 700, 800]):
        (root,) = batch(f"{number:032x}", {number: 0}, 0, latency_ns)
        root.attributes |= {"query.kept": "slowest"} if latency_ns > 30 else {}
        roots.append(root)
    notable = select_traces(span_table(roots)).notable_queries
    assert (notable["median"].duration_ns, notable["slowest"].duration_ns) == (20, 800)
