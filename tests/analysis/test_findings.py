"""Findings, on traces and scored passes whose waste can be worked out on paper."""

import shlex
from collections import Counter

import numpy as np
import pytest

from spanbench.analysis.commands import command_to_repeat
from spanbench.analysis.views.registry import RunViews
from spanbench.report.findings.run import findings, findings_table
from spanbench.store import layout
from spanbench.store.result import Setting
from tests.analysis.scored import FAULTS, MS, computing, one_in_fifty, scored
from tests.analysis.traces import batch, launch, layer, op, predict, result, served, span, stored

ARRAYS = {"model": "m", "dataset": "arrays"}


def found_in(tmp_path, *roots, **config):
    return findings(RunViews(stored(tmp_path / "run", *roots, **config)))


def found_in_score(tmp_path, cost, **config):
    return findings(RunViews(scored(tmp_path, cost, **{"model": "m"} | config)))


def flag(finding, name):
    words = shlex.split(finding.command)
    return words[words.index(name) + 1] if name in words else None


def assert_about(finding, kind, saving, *facts):
    assert (finding.kind, finding.saving) == (kind, pytest.approx(saving, abs=0.02))
    assert all(fact in finding.text for fact in facts), finding.text


def steady(*_):
    return computing(MS)


def test_a_healthy_run_says_that_nothing_stands_out(tmp_path):
    even = served(range(0, 300_000, 1000), lambda *_: dict.fromkeys("abcdefghij", 10))
    for run in (stored(tmp_path / "traced", *even), scored(tmp_path, steady)):
        table = findings_table(RunViews(run))
        assert (table.rows, table.notes[0]) == ([], "Nothing stands out.")


def test_a_damaged_scored_pass_is_not_called_healthy(tmp_path):
    run = scored(tmp_path, one_in_fifty(FAULTS["blocked"]))
    (tmp_path / layout.COUNTERS).write_text("damaged")
    notes = " ".join(findings_table(RunViews(run)).notes)
    assert ("counters.npz" in notes, "Nothing" in notes) == (True, False)


@pytest.mark.parametrize(("threads", "kind"), [(4, "threads"), (1, "busy")])
def test_a_wait_for_a_cpu_is_blamed_on_threads_only_if_there_are_too_many(tmp_path, threads, kind):
    waits = computing(MS) + Counter(time_ns=3 * MS, cpu_wait_ns=3 * MS)
    (found,) = found_in_score(tmp_path, lambda *_: waits, threads=threads)
    assert_about(found, kind, 0.75)
    assert flag(found, "--threads") == "1"


def test_a_pool_that_every_worker_reads_counts_once(tmp_path):
    waits = computing(MS) + Counter(pool_wait_ns=MS, pool_cpu_ns=2 * MS)
    (found,) = found_in_score(tmp_path, lambda *_: waits, scenario="Offline", workers=2)
    # Each worker has 1 ms of its own work for 1 ms of the pool's wait and 2 ms of its work.
    assert found.value == pytest.approx(1 / 5, abs=0.01)
    assert flag(found, "--workers") == "1"


@pytest.mark.parametrize(("stall_ms", "kinds"), [(2000, ["recompilation"]), (0, [])])
def test_a_compilation_is_reported_if_it_cost_anything(tmp_path, stall_ms, kinds):
    found = found_in_score(
        tmp_path, lambda n, _: computing(MS + stall_ms * MS * (n == 9)),
        performance={"compilations": 1}, options={"compile": "true"},
    )  # fmt: skip
    assert [each.kind for each in found] == kinds
    for each in found:
        assert_about(each, "recompilation", 0.5, "1 time", "2.00 s")
        assert "compile" not in each.command


def test_an_overloaded_run_is_told_half_the_rate_that_it_completed(tmp_path):
    (found,) = found_in_score(tmp_path, steady, arrivals=np.arange(2000) * MS // 2, qps=2000)
    assert_about(found, "queue", 1)
    assert float(flag(found, "--qps")) == pytest.approx(500, abs=10)


def test_a_delay_is_blamed_only_if_the_batches_do_not_fill(tmp_path):
    def kinds(name, largest):
        held = {"max_batch_size": largest, "max_batch_delay_ms": 3, "batch": largest}
        found = found_in_score(tmp_path / name, steady, arrivals=np.arange(2000) * 2 * MS, **held)
        return {each.kind: each for each in found}

    # Each pair of queries waits for 3 and 1 ms, and then takes 1 ms together.
    assert_about(found := kinds("large", 8)["batch_delay"], "batch_delay", 5 / 6, "2 of 8")
    assert found.value == pytest.approx(4 / 6, abs=0.02)
    assert flag(found, "--max-batch-delay-ms") is None
    assert not kinds("small", 2)


def test_a_fixed_batch_size_wastes_its_other_rows(tmp_path):
    (found,) = found_in_score(tmp_path, steady, padded_batch_sizes=[8])
    assert_about(found, "padding", 7 / 8, "87.5%", "batches of 8")
    assert flag(found, "--samples-per-query") == "8"


@pytest.mark.parametrize(("call_ns", "value_ns", "is_found"), [(0, 1000, True), (MS, 0, False)])
def test_padding_is_reported_only_if_length_costs_time(tmp_path, call_ns, value_ns, is_found):
    sizes = (100, 100, 100, 1000)

    def cost(_, samples):
        return computing(call_ns + value_ns * len(samples) * max(sizes[n] for n in samples))

    found = found_in_score(
        tmp_path, cost, scenario="Offline", batch=4, sizes=sizes, pads_lengths=True, **ARRAYS
    )
    assert bool(found) == is_found
    for each in found:
        # A batch holds a long sample with a chance of 1 - (3/4)^4, and the mean length is 325.
        longest = 1000 - 900 * 0.75**4
        assert each.value == pytest.approx(1 - 325 / longest, abs=0.03)
        assert flag(each, "--option") == "padding=false"


def test_more_calls_are_not_advised_if_the_cost_of_one_is_unknown(tmp_path):
    # Nearly every batch has a long sample, so all of them take the same time.
    found = found_in_score(
        tmp_path, steady, count=8000, scenario="MultiStream", batch=8, sizes=(10, 100),
        pads_lengths=True, **ARRAYS,
    )  # fmt: skip
    assert found == []


@pytest.mark.parametrize(
    ("kind", "words"), [("blocked", "blocking"), ("gc", "Garbage"), ("cpu_wait", "CPU")]
)
def test_a_tail_names_its_cause(tmp_path, kind, words):
    (found,) = found_in_score(tmp_path, one_in_fifty(FAULTS[kind]))
    assert words in found.text
    assert ("--trace-scored" in found.command) == (kind == "blocked")


def test_a_long_tail_with_no_known_cause_is_still_reported(tmp_path):
    (found,) = found_in_score(tmp_path, one_in_fifty(FAULTS["compute"]), device="cuda")
    assert_about(found, "tail", 20 / 21, "unexplained")


def test_a_tail_of_under_a_millisecond_is_left_out(tmp_path):
    cost = one_in_fifty(FAULTS["blocked"], computing(50_000), time_ns=600_000)
    assert found_in_score(tmp_path, cost) == []


def test_the_findings_of_a_trace_are_ranked_by_their_saving(tmp_path):
    spike = {"op_allocated_bytes": 3 * 10**8, "op_in_use_bytes": 0, "op_peak_bytes": 3 * 10**8}
    model = predict(
        0,
        100 * MS,
        layer("sleepy", 0, 90 * MS),
        layer("fc", 90 * MS, 100 * MS, op("aten::mm", 90 * MS, 100 * MS, **spike)),
    )
    after = span("postprocess", "postprocess", 100 * MS, 150 * MS)
    tax, memory, stage = found_in(tmp_path, *batch("t", {0: 0}, 0, 150 * MS, model, after))
    assert_about(tax, "overhead", 0.6, "90.0%", "sleepy")
    assert_about(memory, "memory", 1, "300 MB", "fc")
    assert_about(stage, "stage", 1 / 3, "33.3%", "Postprocess")


@pytest.mark.parametrize("is_module", [True, False])
def test_only_a_module_is_told_to_export(tmp_path, is_module):
    work = op("aten::mm", 0, MS)
    model = predict(0, 4 * MS, layer("", 0, 4 * MS, work) if is_module else work)
    (found,) = found_in(tmp_path, model, model="m")
    assert_about(found, "overhead", 0.75)
    assert ("--backend onnxruntime" in found.command) == is_module


@pytest.mark.parametrize(("cost", "kinds"), [(1.05, ["overhead"]), (2, [])])
def test_the_profilers_own_cost_is_not_called_overhead(tmp_path, cost, kinds):
    model = predict(0, 2 * MS, layer("", 0, 2 * MS, op("aten::mm", 0, MS)))
    overhead = {"ratio": cost, "low": cost, "high": cost, "pairs": 9, "batch_size": 1}
    found = found_in(tmp_path, model, trace={"overhead": overhead})
    assert [each.kind for each in found] == kinds


def test_on_a_gpu_the_slow_layer_is_the_one_with_the_kernels(tmp_path):
    def launching(name, start, end, *kernel):
        work = span("kernel", f"{name}_kernel", *kernel)
        return layer(name, start, end, op("aten::mm", start, end, launch(start, start + 1, work)))

    model = predict(0, 100, launching("small", 0, 50, 50, 55), launching("large", 50, 55, 55, 100))
    idle, slow_layer = found_in(tmp_path, model, device="cuda")
    assert_about(idle, "idle_gpu", 0.5, "50.0%", "idle")
    assert_about(slow_layer, "dominant", 0.45, "90.0%", "large ")


def test_a_command_keeps_the_users_flags_and_a_calibrated_load():
    run = result(model="my net.py:make", options={"a": "1", "b": "$x"}, threads=4, out="here")
    run.config["qps"] = Setting(value=250.0, source="calibration")
    run.config["workers"] = Setting(value=1, source="default")
    assert shlex.split(command_to_repeat(run, threads=None, options={"a": None})) == [
        *("spanbench", "run", "my net.py:make", "--backend", "pytorch", "--device", "cpu"),
        *("--option", "b=$x", "--scenario", "Server", "--qps", "250"),
    ]


def test_a_model_that_was_a_python_object_has_no_command():
    assert command_to_repeat(result(model=f"/tmp/x/{layout.LIVE_OBJECT}/model.toml")) is None
