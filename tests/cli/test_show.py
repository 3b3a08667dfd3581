import csv
import io
import json
import re
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import spanbench
from spanbench.analysis.trace.span_tree import ViewUnavailableError
from spanbench.analysis.views.registry import RunViews, all_views
from spanbench.cli.commands.show import show
from spanbench.errors import InputError
from spanbench.store.run_folder import write_result
from tests.analysis.traces import cells, layer, predict, stored
from tests.support import BACKENDS, ROOT, shortest_run

FORMAT_1 = ROOT / "tests/fixtures/run-format-1"


@pytest.fixture
def run(tmp_path):
    model = predict(0, 100, layer("=1+1", 0, 70), layer("<script>", 70, 90), layer("c", 90, 95))
    return stored(tmp_path / "run", model, level="framework")


def test_csv_is_alone_on_stdout_and_a_layer_named_like_a_formula_stays_text(cli, run):
    done = cli("show", run.folder, "--by", "layer", "--csv", "--sort", "self", "--top", "2")
    rows = list(csv.DictReader(io.StringIO(done.out)))
    assert [(row["name"], float(row["self_ns"]), row["flops"]) for row in rows] == [
        ("'=1+1", 70, ""),
        ("<script>", 20, ""),
    ]
    assert done.status == 0
    assert done.err.startswith("From a separate traced pass")


def test_with_no_view_it_gives_the_result_and_findings_and_imports_no_framework():
    code = (
        "import sys\nfrom spanbench.cli.main import app\n"
        f"app(['show', {str(FORMAT_1)!r}, '--json'], standalone_mode=False)\n"
        "assert not {'torch', 'tensorflow', 'jax', 'onnxruntime'} & set(sys.modules)"
    )
    shown = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    saved = json.loads((FORMAT_1 / "result.json").read_text())
    assert shown["result"]["performance"]["value"] == saved["performance"]["value"]
    assert shown["view"] == "findings"


def test_findings_follow_the_result(run, capsys):
    show(run.folder)
    assert "\n  1. Layer =1+1 takes 70.0% of model time.\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "op"}, "level framework.*--trace-level library"),
        ({"by": "memory"}, "--trace-level library"),
        ({"by": "tax"}, "--trace-level library"),
        ({"by": "kernel"}, "CPU.*--trace-level system and --device cuda"),
        ({"by": "block"}, "spanbench.block"),
        ({"by": "layer", "group": "shape"}, "--trace-level library"),
        ({"by": "lyer"}, "'lyer'.*'layer'"),
        ({"by": "layer", "group": "op"}, "name, type, shape, role"),
        ({"by": "kernel", "depth": 2}, "--group layer"),
        ({"by": "layer", "depth": 0}, "--depth.*1"),
        ({"by": "layer", "top": -1}, "--top.*0"),
        ({"depth": 1}, "--by layer"),
        ({"as_json": True, "as_csv": True}, "--json.*--csv"),
    ],
)
def test_what_cannot_be_shown_says_what_would_work(run, options, message):
    with pytest.raises(InputError, match=message):
        show(run.folder, **options)


def test_an_untraced_run_names_the_level_that_the_view_needs(run, capsys):
    write_result(
        run.folder, run.model_copy(update={"trace": None, "status": "failed", "error": "oops"})
    )
    with pytest.raises(InputError, match="--trace-level framework"):
        show(run.folder, by="layer")
    show(run.folder)
    assert re.fullmatch(r".*failed.*oops\n", capsys.readouterr().out)


def test_a_level_that_could_not_be_had_is_explained_and_not_asked_for_again(tmp_path):
    trace = {"unavailable": {"library": "this backend has no profiler"}}
    with pytest.raises(InputError, match=r"library.*this backend has no profiler"):
        show(stored(tmp_path / "other", predict(0, 1), trace=trace).folder, by="op")


def test_an_empty_trace_has_no_views(tmp_path):
    views = RunViews(stored(tmp_path / "empty"))
    for by in all_views():
        with pytest.raises(ViewUnavailableError):
            views.table(by)


@pytest.mark.parametrize("damage", ["missing", "cut short", "no column", "cycle"])
def test_a_damaged_trace_is_named(run, damage):
    path, spans = run.folder / "trace.parquet", run.spans()
    if damage == "missing":
        path.unlink()
    elif damage == "cut short":
        path.write_bytes(path.read_bytes()[:100])
    elif damage == "no column":
        pq.write_table(spans.drop_columns("kind"), path)
    else:
        pq.write_table(
            spans.drop_columns("parent_id").append_column("parent_id", spans["span_id"]), path
        )
    with pytest.raises(InputError, match=r"trace\.parquet"):
        show(run.folder, by="layer")


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "onnxruntime" else pytest.mark.full)
        for name in BACKENDS
    ],
)
def test_on_every_backend_the_views_add_up_to_the_calls(backend):
    run = spanbench.run(
        "digits-mlp", backend=backend, device="cpu", scenario="MultiStream", max_batch_size=4,
        threads=1, trace_level="library", trace_queries=20, user_conf=shortest_run(),
    )  # fmt: skip
    calls = [each for each in run.spans().to_pylist() if each["kind"] == "predict"]
    model_ns = sum(each["end_ns"] - each["start_ns"] for each in calls)
    views = RunViews(run)
    layers, operators, tax, stages = (views.table(by) for by in ("layer", "op", "tax", "stage"))
    for found in (layers, operators):
        assert sum(cells(found, "self_ns").values()) + found.figure("outside_ns") == pytest.approx(
            model_ns
        )
        assert 0 < found.figure("outside_ns") < model_ns
    assert tax.figure("tax_ns") == pytest.approx(operators.figure("outside_ns"))
    assert cells(layers, "calls")["fc3"] == len(calls) == 2 * stages.figure("queries")
    assert sum(filter(None, cells(stages, "share").values())) == pytest.approx(1)
    assert views.table("tail", "layer").figure("queries") == stages.figure("queries")
