"""What a machine with no GPU gives, and what it says of the rest."""

import json
import threading
import time

import pytest

import spanbench
from spanbench.report.terminal.progress import ProgressDisplay
from spanbench.tracer.hardware.cpu_counters import (
    CounterUnavailableError,
    CpuCounter,
    counted_between,
)
from spanbench.workflows.doctor import diagnose
from tests.span_tree import Tree
from tests.support import shortest_run


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def test_cpu_time_counts_old_and_new_threads_and_not_sleep():
    go = threading.Event()
    old = threading.Thread(target=lambda: go.wait() and spin(0.03))
    old.start()
    try:
        counter = CpuCounter("cpu.time_ns")
    except CounterUnavailableError as reason:
        pytest.skip(str(reason))
    finally:
        go.set()
    before, clock_before_ns = counter.read(), time.process_time_ns()
    (new := threading.Thread(target=spin, args=(0.06,))).start()
    time.sleep(0.2)
    old.join()
    new.join()
    counted_ns = counted_between(before, counter.read())
    expected_ns = time.process_time_ns() - clock_before_ns
    counter.close()
    # The two clocks treat time that the hypervisor took differently.
    assert 0.9 * expected_ns < counted_ns < 2 * expected_ns


def test_a_shared_counter_is_scaled_and_one_that_never_ran_has_no_value():
    assert counted_between([(10, 100, 100), (0, 0, 0)], [(40, 500, 200), (0, 0, 0)]) == 120
    assert counted_between([(10, 100, 100)], [(10, 500, 100)]) is None


@pytest.mark.slow
def test_full_on_the_cpu_gives_every_level_that_exists_and_lists_the_others(cli):
    settings = ["--user-conf", shortest_run(), "--trace-queries", 5, "--out", "run"]
    done = cli("run", "digits-mlp", "--backend", "onnxruntime", "--trace-level", "full", *settings)
    run = spanbench.load("run")
    tree = Tree(run, slack_ns=50_000)
    assert {span["level"] for span in tree.spans} == {
        "application",
        "model",
        "framework",
        "library",
    }
    assert "no system level: the model runs on the CPU" in done.out
    assert run.trace.hardware["gpu.power_w"].unavailable == "the model is not on an NVIDIA GPU"
    for name, reading in run.trace.hardware.items():
        assert reading.scope
        assert (reading.value is None) == bool(reading.unavailable)
        in_batches = [name in batch["attributes"] for batch in tree.of_kind("batch")]
        assert in_batches == [reading.value is not None] * 5


@pytest.mark.slow
def test_doctor_says_what_works_and_why_the_rest_does_not(cli):
    done = cli("doctor", "--backend", "onnxruntime", "--backend", "numpy", "--json")
    found = json.loads(done.out)
    states = {
        row["backend"]: [level["state"] == "works" for level in row["levels"].values()][:5]
        for row in found["backends"]
    }
    assert states == {"onnxruntime": [True] * 4 + [False], "numpy": [True] * 2 + [False] * 3}
    assert found["backends"][1]["levels"]["library"]["why"] == "this backend has no profiler"
    assert (done.status, found["devices"][1]["check"]["state"]) == (0, "unavailable")
    refused = cli("doctor", "--backend", "numpy", "--device", "cuda")
    assert "No run with numpy on cuda: " in refused.out
    assert "did you mean" in cli("doctor", "--backend", "pytoch").error.lower()


def test_doctor_leaves_out_the_backends_that_need_a_server(cli, monkeypatch):
    monkeypatch.setattr("spanbench.workflows.doctor._why_not_tried", lambda _: "it is not tried")
    listed = {each.backend for each in diagnose([], None, ProgressDisplay()).backends}
    assert {"numpy", "openai", "kserve"} & listed == {"numpy"}
    assert "spanbench run URL" in cli("doctor", "--backend", "openai").error
