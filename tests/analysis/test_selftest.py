import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spanbench.report.terminal.progress import ProgressDisplay
from spanbench.workflows.selftest import FAULTS, TAIL_FAULTS, check_tail, judge, record
from tests.analysis.scored import FAULTS as COUNTERS
from tests.analysis.scored import one_in_fifty, scored
from tests.analysis.traces import cells


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("selftest")
    return [record(fault, scratch, ProgressDisplay(quiet=True)) for fault in FAULTS]


def altered(runs, folder, change):
    """Copies of the runs, with `change` applied to each span."""
    for number, run in enumerate(runs):
        spans = run.spans()
        (copy := folder / str(number)).mkdir()
        rows = [row | change(row) for row in spans.to_pylist()]
        pq.write_table(pa.Table.from_pylist(rows, spans.schema), copy / "trace.parquet")
        yield run.model_copy(update={"folder": copy})


def passed(runs):
    return [row["passed"] for row in judge(list(runs)).rows]


@pytest.mark.slow
def test_each_fault_is_found_in_its_layer_within_a_tenth_and_the_control_is_clean(runs):
    found = judge(runs)
    assert list(cells(found, "found_layer", "found_ns", "found_bytes").values()) == [
        (None, None, None),
        ("h.1.attn", pytest.approx(50e6, rel=0.1), None),
        ("h.2.mlp.act", None, pytest.approx(500e6, rel=0.1)),
        ("h.3.ln_1", pytest.approx(20e6, rel=0.1), pytest.approx(200e6, rel=0.1)),
    ]
    assert found.figure("passed") is True


@pytest.mark.slow
def test_it_fails_when_spans_carry_the_wrong_layer(runs, tmp_path):
    def moved(row):
        return {"layer": row["layer"] and row["layer"].replace("h.", "h.1")}

    assert passed(altered(runs, tmp_path, moved)) == [True, False, False, False]


@pytest.mark.slow
def test_it_fails_when_times_are_a_fifth_too_long(runs, tmp_path):
    def stretched(row):
        return {key: row[key] * 6 // 5 for key in ("start_ns", "end_ns")}

    assert passed(altered(runs, tmp_path, stretched)) == [True, False, True, False]


@pytest.mark.slow
def test_it_fails_when_allocations_are_not_recorded(runs, tmp_path):
    assert passed(altered(runs, tmp_path, lambda _: {"attributes": "{}"})) == [False] * 4


@pytest.mark.slow
def test_it_fails_when_the_control_finds_something(runs):
    found = judge([runs[1], *runs[1:]])
    assert found.figure("passed") is False
    assert "in h.1.attn, where none was planted" in found.notes[0]


@pytest.mark.alone
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(each, marks=pytest.mark.slow if each.kind == "gc" else pytest.mark.full)
        for each in TAIL_FAULTS
    ],
    ids=lambda each: each.name,
)
def test_each_planted_tail_is_named_with_no_trace(fault, tmp_path):
    run = record(fault, tmp_path, ProgressDisplay(quiet=True))
    assert run.trace is None
    assert run.rows("tail")[0]["kind"] == (fault.kind or "unexplained")
    assert check_tail(fault, run)[1] == []


def test_a_tail_passes_only_for_the_fault_that_was_planted(tmp_path):
    run = scored(tmp_path, one_in_fifty(COUNTERS["gc"]))
    assert [each.kind for each in TAIL_FAULTS if check_tail(each, run)[0]["passed"]] == ["gc"]


@pytest.mark.full
def test_the_command_fails_when_the_tracer_gives_operators_to_the_wrong_layer(
    cli, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(
        "from spanbench.tracer import recorder\n"
        "add_capture = recorder.Recorder.add_capture\n"
        "def early(self, capture):\n"
        "    capture.operators[:] = [\n"
        "        op._replace(start_ns=op.start_ns - 300_000, end_ns=op.end_ns - 300_000)\n"
        "        for op in capture.operators\n"
        "    ]\n"
        "    add_capture(self, capture)\n"
        "recorder.Recorder.add_capture = early\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = cli("doctor", "--selftest", "--json")
    report = json.loads(done.out)
    assert (done.status, report["figures"]["passed"]) == (1, False)
    assert "500 MB temporary: did not find 500 MB in h.2.mlp.act." in report["notes"]
