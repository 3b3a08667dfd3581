"""NVIDIA's real binding and our live source, from start to stop, on stand-ins for the libraries."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

import spanbench
from spanbench.tracer.gpu import cupti_records
from tests.span_tree import Tree
from tests.support import ROOT, factory, register_backend, result_in, shortest_run

LIBRARIES = {"cupti": "libcupti.so.13", "cuda": "libcuda.so.1", "nvml": "libnvidia-ml.so.1"}
MODEL = [factory("sleeps_5_ms"), "--backend", "stand-in", "--input", "x:4:float32"]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    for source, library in LIBRARIES.items():
        compile_ = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library}", "-o", folder / library]
        subprocess.run([*compile_, ROOT / f"tests/stand_ins/{source}.c"], check=True)
    register_backend(folder, "stand-in", "tests.stand_ins.backend:BACKEND")
    return folder


@pytest.fixture(autouse=True)
def on_the_stand_in(libraries, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries))
    monkeypatch.setenv("LD_PRELOAD", str(libraries / LIBRARIES["cupti"]))
    monkeypatch.setenv("PYTHONPATH", f"{libraries}{os.pathsep}{ROOT}")


def traced(cli, *more):
    done = cli("run", *MODEL, "--user-conf", shortest_run(), "--out", "run", *more)
    return done, spanbench.load("run")


def in_a_child(script):
    start = (
        "import json\nfrom spanbench.tracer.gpu.cupti_source import *\n"
        "from tests.stand_ins.backend import Agent\n"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", start + script]))


@pytest.mark.slow
def test_each_kernel_is_under_its_launch_and_region_with_two_workers(cli, monkeypatch):
    monkeypatch.setenv("STAND_IN_UNLAUNCHED", "1")
    monkeypatch.setenv("STAND_IN_UNFINISHED", "2")
    offline = ["--scenario", "Offline", "--max-batch-size", 1, "--workers", 2]
    done, run = traced(cli, *offline, "--trace-level", "system", "--trace-queries", 10)
    tree = Tree(run, is_whole=False)
    chains = Counter(
        tuple(span["name"] for span in [work, *tree.ancestors(work)][:3])
        for kind in ("kernel", "memcpy", "memset")
        for work in tree.of_kind(kind)
    )
    gemm = "void at::native::gemm<float>(float*, int)"
    assert chains == {
        ("Memcpy HtoD", "cudaMemcpyAsync", "predict"): 10,
        (gemm, "cudaLaunchKernel", "runtime"): 10,
        (gemm, "cuLaunchKernel", "driver"): 10,
        (gemm, "cudaGraphLaunch", "graph"): 20,
        ("Memset", "cudaGraphLaunch", "graph"): 10,
        (gemm,): 10,
    }
    assert len(tree.of_kind("launch")) == 40
    first = tree.of_kind("kernel")[0]
    assert first["attributes"] == {
        "gpu.device": 1,
        "gpu.stream": 7,
        "kernel.grid": "4x2x1",
        "kernel.block": "128x1x1",
        "kernel.registers_per_thread": 32,
        "kernel.shared_memory_bytes": 1024,
    }
    # Each outlives its launch by far, and is neither cut nor stretched.
    assert {span["end_ns"] - span["start_ns"] for span in tree.of_kind("kernel")} == {30_000_000}

    gpu = run.trace.gpu
    assert (gpu.source, gpu.kernels, gpu.unlaunched) == ("cupti", 50, 10)
    assert gpu.clock_offset_ns == pytest.approx(7e9, abs=1e6)
    # Two in each call, and none of the warm-up's.
    assert run.trace.dropped == 20
    assert "50 kernels" in done.out
    assert "10 GPU spans" in done.out
    assert (run.environment.gpu, run.environment.gpu_driver) == (
        "Stand-in 1",
        "580.1.2 (CUDA 13.0)",
    )


@pytest.mark.slow
def test_the_overhead_includes_a_slowdown_that_outlasts_the_capture(cli, monkeypatch):
    # A call takes about 3 ms. Against calls made after attaching, the ratio would be near 1.
    monkeypatch.setenv("STAND_IN_SLOWER_ONCE_ATTACHED_S", "0.1")
    _, run = traced(cli, "--trace-level", "system", "--trace-queries", 2)
    assert run.trace.overhead.ratio > 3


@pytest.mark.slow
def test_power_and_energy_are_those_of_the_gpu_with_the_same_uuid(cli):
    done, run = traced(cli, "--duration", 3.5, "--trace-level", "full", "--trace-queries", 3)
    hardware = run.trace.hardware
    assert (hardware["gpu.clock_mhz"].value, hardware["gpu.power_w"].value) == (1980, None)
    assert "--trace-queries" in hardware["gpu.power_w"].unavailable
    assert hardware["gpu.memory_clock_mhz"].value is None
    assert "Not Supported" in done.out
    watts = hardware["gpu.energy_per_sample_j"].value * run.performance.samples_per_second
    assert watts == pytest.approx(200, rel=0.3)
    for batch in Tree(run).of_kind("batch"):
        assert batch["attributes"]["gpu.utilisation_percent"] == 87
        assert batch["attributes"]["gpu.power_w"] == 200
        assert batch["attributes"]["gpu.memory_bytes"] == 3e9


@pytest.mark.slow
def test_a_deadlock_in_cupti_ends_at_the_timeout_and_keeps_the_score(cli, monkeypatch):
    monkeypatch.setenv("STAND_IN_DEADLOCK", "1")
    done, _ = traced(cli, "--duration", 0.2, "--trace-level", "system", "--timeout", 2)
    result = result_in("run")
    assert (done.status, result["status"], result["trace"]) == (1, "failed", None)
    assert "timed out" in done.error
    assert result["performance"]["queries"] > 0
    assert "Result" in done.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "status", "why"),
    [
        ("SUBSCRIBE", 39, "another profiler"),
        pytest.param("ENABLE", 35, "administrators", marks=pytest.mark.full),
    ],
)
def test_a_refusal_by_cupti_costs_only_the_level(cli, monkeypatch, variable, status, why):
    monkeypatch.setenv(f"STAND_IN_{variable}_STATUS", str(status))
    _, run = traced(cli, "--trace-level", "system", "--trace-queries", 2)
    assert why in run.trace.unavailable["system"]
    assert run.trace.gpu is None
    assert len(Tree(run).of_kind("block")) == 6


def test_records_that_cupti_drops_are_counted(monkeypatch):
    # A call makes 11 records besides these, and the stand-in holds 4,096.
    monkeypatch.setenv("STAND_IN_UNLAUNCHED", "4200")
    script = """
source = CuptiSource(1)
with source.capture():
    Agent(None).predict([])
print(source.results().dropped)
"""
    assert in_a_child(script) == 4200 + 11 - 4096


def test_no_buffer_is_zeroed_inside_a_traced_call_on_any_thread():
    script = """
import threading
new_buffers, found = ctypes.CDLL(None).stand_in_new_buffers, []
def call_on_a_new_thread():
    before = new_buffers()
    (thread := threading.Thread(target=Agent(None).predict, args=([],))).start()
    thread.join()
    found.append(new_buffers() - before)
source = CuptiSource(1)
for _ in range(2):
    with source.capture():
        call_on_a_new_thread()
        source.discard_warm_up()
        call_on_a_new_thread()
print(json.dumps([found, new_buffers()]))
"""
    assert in_a_child(script) == [[0, 0, 0, 0], 4]


@pytest.mark.parametrize(
    ("variable", "version", "facts"),
    [("CUDA", 12080, ["CUDA 12.8", "580"]), ("CUPTI", 26, ["CUDA 13", "LD_PRELOAD"])],
)
def test_a_driver_or_a_loaded_cupti_of_cuda_12_is_refused(monkeypatch, variable, version, facts):
    monkeypatch.setenv(f"STAND_IN_{variable}_VERSION", str(version))
    script = """
try:
    CuptiSource(1).capture().__enter__()
except CuptiUnavailableError as reason:
    print(json.dumps(str(reason)))
"""
    reason = in_a_child(script)
    assert all(fact in reason for fact in facts)


def test_cupti_is_left_alone_while_the_user_runs_the_frameworks_profiler():
    script = """
from pathlib import Path
from spanbench.agents.base import ProfilerBusyError
from spanbench.conf.choices import TraceLevel
from spanbench.harness.instruments.profilers import Profilers
class Busy(Agent):
    def operator_profiler(self, scratch):
        raise ProfilerBusyError("busy")
lost = []
profilers = Profilers(TraceLevel.SYSTEM, Busy(None), Path(), lambda _, levels: lost.extend(levels))
with profilers.capture():
    print(json.dumps(["system" in lost, ctypes.CDLL(None).stand_in_attached()]))
"""
    assert in_a_child(script) == [True, 0]


def test_the_gpu_is_named_by_the_driver_whatever_the_agent_calls_it():
    script = """
from dataclasses import astuple
from spanbench.agents.devices import identify_gpu
agent, found = Agent(None), []
agent.gpu_name, agent.gpu_driver = "its own name", "1.6"
for agent.device in ("cuda:1", "xpu:0"):
    found.append(astuple(identify_gpu(agent)))
print(json.dumps(found))
"""
    assert in_a_child(script) == [
        ["Stand-in 1", "580.1.2 (CUDA 13.0)", "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"],
        ["its own name", "1.6", None],
    ]


def test_a_failing_callback_loses_only_its_own_records_and_counts_them():
    script = """
class Full(list):
    def append(self, records):
        raise MemoryError
source, found = CuptiSource(1), []
for buffers in (Full(), []):
    with source.capture():
        source._buffers = buffers
        Agent(None).predict([])
    capture = source.results()
    found.append([capture.dropped, len(capture.gpu.records)])
print(json.dumps(found))
"""
    assert in_a_child(script) == [[11, 0], [0, 10]]


@pytest.mark.slow
def test_doctor_notices_that_its_known_kernel_did_not_arrive(cli):
    done = cli("doctor", "--backend", "numpy", "--device", "cpu", "--json")
    gpus = [each for each in json.loads(done.out)["devices"] if each["device"].startswith("cuda")]
    assert [each["name"] for each in gpus] == ["Stand-in 0", "Stand-in 1"]
    assert "reported 0" in gpus[1]["cupti"]["why"]


def test_every_field_that_is_read_is_one_of_the_real_record_classes():
    from cupti import cupti

    class Spy:
        def __init__(self, real, kind):
            self.real, self.kind = real, kind

        def __getattr__(self, field):
            assert hasattr(self.real, field), (self.real, field)
            return "k" if field == "name" else 307 if self.kind == 4 else 211

    kinds = cupti.ActivityKind
    classes = {
        kinds.CONCURRENT_KERNEL: (cupti.ActivityKernel10, "kernel"),
        kinds.MEMCPY: (cupti.ActivityMemcpy6, "memcpy"),
        kinds.MEMCPY2: (cupti.ActivityMemcpyPtoP4, "memcpy"),
        kinds.MEMSET: (cupti.ActivityMemset4, "memset"),
        kinds.RUNTIME: (cupti.ActivityAPI, "launch"),
        kinds.DRIVER: (cupti.ActivityAPI, "launch"),
    }
    assert set(classes) == set(cupti_records.KINDS)
    for kind, (real, expected) in classes.items():
        assert cupti_records.translate(Spy(real, int(kind))).kind == expected
    assert {
        each.value: each.name.replace("TO", "to")
        for each in cupti.ActivityMemcpyKind
        if "TO" in each.name
    } == cupti_records._DIRECTIONS


def test_only_mangled_names_are_demangled():
    assert [cupti_records.demangled(name) for name in ("_Z3addPfi", "f", "_Zbroken")] == [
        "add(float*, int)",
        "f",
        "_Zbroken",
    ]
