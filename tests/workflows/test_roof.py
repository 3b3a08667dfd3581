"""Measuring the machine's limits, caching them, and the roofline of real runs."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import spanbench
from spanbench.analysis.views.registry import RunViews
from spanbench.errors import RunError
from spanbench.harness.passes.roof import measure_roof
from spanbench.harness.protocol.roof import RoofJob, RoofReading
from spanbench.harness.supervisor.process import Supervisor
from spanbench.store.result import Setting
from spanbench.workflows.run import roof
from tests.analysis.traces import op, predict, stored
from tests.support import shortest_run

BACKENDS = ("onnxruntime", "pytorch", "tensorflow", "jax")


@pytest.fixture
def machine(tmp_path, monkeypatch, empty_cache):
    """A machine whose speed, load and clock the test sets. `roof()` makes one traced run."""
    state = SimpleNamespace(speed=1.0, cores=None, now_s=0, jobs=[], notes=[], runs=0)

    def measure(_supervisor, _name, job):
        state.jobs.append(job)
        if not state.speed:
            raise RunError("out of memory")
        return RoofReading(dict.fromkeys(job.dtypes, state.speed), [(1000, state.speed)])

    def add_roof(dtype="float32", threads=1, level="library", backend="numpy"):
        state.runs += 1
        work = op("mm", 0, 9, op_bytes=8, op_flops=8, op_dtype=dtype)
        run = stored(tmp_path / str(state.runs), predict(0, 9, work), level=level)
        run.environment.cpu_count = 8
        run.config["backend"] = Setting(value=backend, source="flag")
        listener = SimpleNamespace(note=state.notes.append)
        roof.add_roof(run, Supervisor(tmp_path, tmp_path, listener, threads, 1, 1), run.folder)
        return run.roof and (run.roof.flops_per_s[dtype], run.roof.busy)

    watch = SimpleNamespace(competing_cores=lambda _: state.cores)
    monkeypatch.setattr(Supervisor, "run", measure)
    monkeypatch.setattr(roof, "LoadWatch", lambda: watch)
    monkeypatch.setattr(roof, "time", SimpleNamespace(time=lambda: state.now_s))
    state.roof = add_roof
    return state


def test_the_roof_is_measured_once_for_each_type_and_thread_count(machine):
    assert machine.roof(level="framework") is None
    for _ in range(2):
        assert machine.roof() == machine.roof("int8") == machine.roof(threads=2) == (1, False)
    assert [(job.dtypes, job.threads) for job in machine.jobs] == [
        (("float32",), 1),
        (("float32", "int8"), 1),
        (("float32",), 2),
    ]


def test_a_backend_with_faster_products_raises_the_roof_for_all(machine):
    machine.roof()
    machine.speed = 2.0
    assert machine.roof(backend="onnxruntime") == machine.roof() == (2, False)
    assert len(machine.jobs) == 2


def test_a_reading_from_a_busy_machine_lasts_only_while_it_is_busy(machine):
    machine.cores = 1.5
    assert machine.roof() == machine.roof() == (1, True)
    assert len(machine.jobs) == 1
    machine.cores, machine.speed = None, 3.0
    assert machine.roof() == (3, False)


def test_a_slow_spell_does_not_stick_and_the_best_of_three_readings_stays(machine):
    found = []
    for machine.speed in (1.0, 2.0, 1.0, 5.0):
        found.append(machine.roof()[0])
        machine.now_s += 3600
    assert found == [1, 2, 2, 2]


def test_a_failure_or_a_damaged_cache_costs_no_run(machine, empty_cache):
    machine.speed = 0
    assert machine.roof() is None
    assert machine.notes == ["the machine's limits were not measured: out of memory"]
    machine.speed = 1.0
    machine.roof()
    next(empty_cache.rglob("roof.json")).write_text("{")
    machine.speed = 2.0
    assert machine.roof() == (2, False)


@pytest.mark.slow
def test_a_profile_has_a_roofline_with_the_flops_of_its_weights(cli):
    arguments = ("--backend", "onnxruntime", "--threads", 1, "--batch-size", 8, "--out", "run")
    assert cli("profile", "digits-mlp", *arguments).status == 0
    shown = json.loads(cli("show", "run", "--by", "roofline", "--json").out)
    assert shown["figures"]["flops_per_sample"] == 2 * (64 * 128 + 128 * 64 + 64 * 10)
    assert {row["name"]: row["bound"] for row in shown["rows"]}["fc3"] == "overhead"
    measured = json.loads(Path("run/result.json").read_text())["roof"]
    assert shown["figures"]["peak_flops_per_s"] >= measured["flops_per_s"]["float32"]


def measured(backend, dtype):
    job = RoofJob(backend, "cpu", 1, (dtype,))
    return measure_roof(job, SimpleNamespace(begin=lambda _: None))


@pytest.mark.full
@pytest.mark.alone
def test_the_peak_and_the_bandwidth_are_near_those_of_plain_numpy_calls():
    def best_rate(amount, call):
        starts_s = [(time.perf_counter(), call())[0] for _ in range(9)]
        return amount / np.diff(starts_s).min()

    reading, matrix, data = measured("numpy", "float32"), np.ones((999, 999), "f4"), np.ones(2**25)
    peak, bandwidth = reading.flops_per_s["float32"], max(reading.bytes_per_s)[1]
    assert 0.5 < peak / best_rate(2 * 999**3, lambda: matrix @ matrix) < 2
    assert 0.5 < bandwidth / best_rate(2 * data.nbytes, lambda: data.__imul__(1)) < 2


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend_measures_a_narrow_type(backend, cli):
    if backend == "onnxruntime":
        assert measured(backend, "int8").flops_per_s["int8"] > 1e9
        return
    arguments = ("--backend", backend, "--dtype", "bfloat16", "--threads", 1, "--out", "run")
    assert cli("profile", "digits-mlp", *arguments).status == 0
    run = spanbench.load("run")
    titles = [figure.title for figure in RunViews(run).table("roofline").figures]
    assert {f"Peak, {dtype}" for dtype in run.roof.flops_per_s} >= {
        title for title in titles if title.startswith("Peak")
    }
    # XLA turns bfloat16 into float32 on a CPU that lacks it.
    assert backend == "jax" or "Peak, bfloat16" in titles


@pytest.mark.full
def test_resnet50_has_the_published_flops_on_every_backend_and_no_layer_above_the_roof():
    found = {}
    for backend in BACKENDS:
        run = spanbench.run(
            "resnet50", backend=backend, count=2, threads=1, user_conf=shortest_run(),
            trace_level="library", trace_queries=3,
        )  # fmt: skip
        table = RunViews(run).table("roofline")
        found[backend] = table.figure("flops_per_sample")
        assert table.figure("uncounted_share") < 0.01, backend
        top = max(figure.value for figure in table.figures if figure.unit == "flop/s")
        assert all((row["flops_per_s"] or 0) <= top * (1 + 1e-9) for row in table.rows), backend
        assert all((row["of_limit"] or 0) <= 1 for row in table.rows), backend
    assert found == pytest.approx(dict.fromkeys(BACKENDS, 2 * 4.1e9), rel=0.02)
