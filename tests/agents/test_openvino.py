"""The OpenVINO backend. Expected answers come from NumPy, or from OpenVINO called directly."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from spanbench.conf.source import Source
from spanbench.errors import DeviceUnavailableError, InputError
from spanbench.models.fetch import fetch
from tests import onnx_files
from tests.in_process import PreparedRun
from tests.support import held_out_digits, load_in_process

X = np.random.default_rng(1).uniform(size=(16, 64)).astype(np.float32)


@pytest.fixture
def ov():
    import openvino

    return openvino


@pytest.fixture
def weight():
    return onnx_files.linear(Path("m.onnx"))


def load(path="m.onnx", **request):
    return load_in_process("openvino", fetch(Source(file=path), trust_code=False), **request)


def test_it_computes_in_float32_unless_asked(weight):
    agent = load()
    assert agent.dtype == "float32"
    np.testing.assert_allclose(agent.predict([X])[0], X @ weight, atol=1e-5)


@pytest.mark.parametrize(("dtype", "capability"), [("bfloat16", "BF16"), ("float16", "FP16")])
def test_half_precision_really_rounds_or_is_refused(ov, weight, dtype, capability):
    if capability in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        agent = load(dtype=dtype)
        assert agent.dtype == dtype
        assert 1e-4 < np.abs(agent.predict([X])[0] - X @ weight).max() < 0.3
    else:
        with pytest.raises(InputError, match=f"when asked for {dtype}"):
            load(dtype=dtype)


def test_the_first_call_runs_alone_and_later_calls_run_together(ov, weight, monkeypatch):
    """Two first calls at once can deadlock in OpenVINO's binding."""
    agent, infer, events = load(workers=3), ov.InferRequest.infer, []
    both_later_calls = threading.Barrier(2, timeout=30)

    def watched(*arguments, **keywords):
        events.append("start")
        if "end" in events:
            both_later_calls.wait()
        else:
            time.sleep(0.2)
        outputs = infer(*arguments, **keywords)
        events.append("end")
        return outputs

    monkeypatch.setattr(ov.InferRequest, "infer", watched)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(agent.predict, [[X]] * 3))
    assert events == ["start", "end", "start", "start", "end", "end"]


def test_bad_requests_and_files_are_refused(weight):
    with pytest.raises(DeviceUnavailableError):
        load(device="cuda")
    with pytest.raises(InputError, match="does not compute in float64"):
        load(dtype="float64")
    Path("m.xml").write_text("<net")
    with pytest.raises(InputError, match=r"m\.bin; copy it"):
        load("m.xml")
    Path("m.bin").touch()
    with pytest.raises(InputError, match=r"OpenVINO cannot read m\.xml"):
        load("m.xml")


def test_workers_get_their_own_answers_which_later_calls_leave_alone(weight):
    agent, batches = load(workers=2), [X[: 1 + n % 3] * n for n in range(200)]
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda batch: agent.predict([batch])[0], batches))
    for batch, answer in zip(batches, answers, strict=True):
        np.testing.assert_allclose(answer, batch @ weight, rtol=1e-4, atol=1e-2)


def test_a_limit_on_threads_is_noted(weight):
    assert not load(workers=1, threads=1).notes
    assert "no more threads than" in load(workers=1, threads=os.cpu_count() + 1).notes[0]


def test_an_ir_file_runs_and_half_precision_weights_are_not_called_float16(ov, weight):
    ov.save_model(ov.Core().read_model("m.onnx"), "m.xml", compress_to_fp16=True)
    agent = load("m.xml")
    assert (agent.dtype, "stored as float16" in agent.notes[0]) == ("float32", True)
    np.testing.assert_allclose(agent.predict([X])[0], X @ weight.astype(np.float16), atol=1e-4)


@pytest.mark.parametrize("quantize", ["none", "int8-static"])
@pytest.mark.slow
def test_operators_fill_their_calls_in_order_and_the_costly_layer_leads(tmp_path, quantize):
    rng, ones = np.random.default_rng(0), np.ones(32, np.float32)
    nodes = [
        helper.make_node("Conv", ["x", "small"], ["a"], "cheap/Conv"),
        helper.make_node("Relu", ["a"], ["b"], "first/Relu"),
        helper.make_node("Conv", ["b", "large"], ["c"], "costly/Conv"),
        helper.make_node("BatchNormalization", ["c", *["ones"] * 4], ["d"], "norm/Norm"),
        helper.make_node("Relu", ["d"], ["y"], "second/Relu"),
    ]
    shapes = {"small": (32, 4, 1, 1), "large": (32, 32, 11, 11)}
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    inputs, outputs = [("x", TensorProto.FLOAT, ["batch", 4, 64, 64])], [("y", TensorProto.FLOAT)]
    onnx_files.save(Path("m.onnx"), nodes, inputs, outputs, weights | {"ones": ones})
    run = PreparedRun("m.onnx", backend="openvino", quantize=quantize, count=4)
    profiler = run.load().agent.operator_profiler(tmp_path)
    with profiler.capture() as predict:
        for _ in range(40):
            predict([np.ones((1, 4, 64, 64), np.float32)])
    operators = profiler.results().operators
    convolutions = [each for each in operators if each.name == "Convolution"]
    assert [each.scopes for each in convolutions] == [("cheap",), ("costly",)] * 40
    assert max(operators, key=lambda each: each.end_ns - each.start_ns).scopes == ("costly",)
    times_ns = [time_ns for each in operators for time_ns in (each.start_ns, each.end_ns)]
    assert times_ns == sorted(times_ns)


@pytest.mark.slow
def test_int8_is_saved_as_ir_that_openvino_runs_alike(ov):
    run, (pixels, labels) = (
        PreparedRun("digits-mlp", backend="openvino", quantize="int8-static"),
        held_out_digits(),
    )
    model, agent = run.prepared.system.model.model, run.load().agent
    assert (run.prepared.dtype, agent.notes) == ("int8", [])
    assert model.data_files == (str(Path(model.path).with_suffix(".bin")),)
    direct = ov.Core().compile_model(model.path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    found = agent.predict([pixels])[0]
    np.testing.assert_allclose(found, direct([pixels])[0], atol=1e-4)
    assert np.mean(found.argmax(1) == labels) > 0.96
    assert PreparedRun(model.path).prepared.dtype == "int8"


WATCHED = """
import sys

events = []
sys.addaudithook(lambda event, _: event.startswith(("socket.conn", "socket.getaddr", "socket.send",
    "urllib.")) and (events.append(event), sys.exit(event)))
from tests.in_process import PreparedRun

PreparedRun("m.onnx", backend="openvino", quantize="int8-static", count=4)
assert "nncf" in sys.modules and not events, events
assert not [name for name in sys.modules if name.startswith("openvino_telemetry.")]
"""


@pytest.mark.slow
def test_no_telemetry_is_sent_or_written(weight, tmp_path):
    """The hook stops any connection before it is made. In CI, telemetry would turn itself off."""
    (home := tmp_path / "home").mkdir()
    kept = {"PATH": os.environ["PATH"]}
    root = str(Path(__file__).parents[2])
    environment = kept | {"HOME": str(home), "PYTHONPATH": root, "SPANBENCH_CACHE": "cache"}
    subprocess.run([sys.executable, "-c", WATCHED], env=environment, check=True)
    assert list(home.rglob("*")) == []


@pytest.mark.slow
@pytest.mark.full
def test_a_traced_run_says_that_start_times_are_reconstructed(cli):
    flags = ("--scenario", "Offline", "--workers", 2, "--duration", 0.1, "--trace-level", "library")
    cli("run", "digits-mlp", "--backend", "openvino", *flags, "--out", "out")
    table = " ".join(cli("show", "out", "--by", "layer").out.split())
    assert "fc1" in table
    assert "only each operator's mean time" in table
