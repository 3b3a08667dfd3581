"""What every framework's agent promises, and each one's options."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import spanbench
from spanbench.conf.inputs import parse_input
from spanbench.conf.source import Source
from spanbench.errors import DeviceUnavailableError, InputError
from spanbench.models.conversion import Conversion, convert
from spanbench.models.fetch import fetch
from tests import model_files
from tests.support import (
    SCENARIOS,
    brief,
    compiling_factory,
    factory,
    full_except,
    held_out_digits,
    load_in_process,
    responses,
    saved_outputs,
    torch_factory,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def digits_mlp():
    return fetch(Source(definition="digits-mlp"), trust_code=False)


def logits_by_hand(artifact):
    weights, x = load_file(artifact.path), held_out_digits()[0].astype(np.float64)
    for name in ("fc1", "fc2", "fc3"):
        x = np.maximum(x, 0) @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
    return x


def from_factory(reference, spec="x:64:float32"):
    return replace(fetch(Source(factory=reference), trust_code=False), inputs=(parse_input(spec),))


@pytest.mark.parametrize(
    "scenario", [pytest.param(s, marks=pytest.mark.full) if s != "Server" else s for s in SCENARIOS]
)
@pytest.mark.parametrize("backend", [pytest.param("tensorflow", marks=pytest.mark.full), "jax"])
def test_every_scenario_and_mode_with_no_compilation_while_timing(digits_mlp, backend, scenario):
    options = {"xla": True} if (backend, scenario) == ("tensorflow", "Server") else None
    run = spanbench.run(
        "digits-mlp", backend=backend, mode="both", workers=2, max_batch_size=6, options=options,
        **brief(scenario),
    )  # fmt: skip
    expected = logits_by_hand(digits_mlp).argmax(1)
    assert (run.status, run.performance.compilations) == ("ok", 0)
    assert {i: answer[0] for i, answer in responses(run.folder)} == dict(enumerate(expected))
    if scenario == "Server":
        assert run.config["padded_batch_sizes"].value == [1, 2, 4, 6]


def test_a_compilation_inside_the_timed_pass_is_reported(cli):
    done = cli(
        *("run", compiling_factory("recompiles_later"), "--backend", "pytorch"),
        *("--input", "x:4:float32", "--duration", 0.1),
    )
    assert "1 compilation" in done.out


@pytest.mark.parametrize(("backend", "options"), [("jax", {}), ("tensorflow", {"xla": "true"})])
def test_each_new_shape_counts_as_a_compilation(digits_mlp, backend, options):
    agent, pixels = load_in_process(backend, digits_mlp, options=options), held_out_digits()[0]
    counts = []
    for size in (1, 1, 3, 1):
        agent.predict([pixels[:size]])
        counts.append(agent.compilations())
    assert np.diff(counts).tolist() == [0, 1, 0]


def test_jax_results_are_awaited_inside_the_timer():
    model = compiling_factory("jax_slow_callback")
    run = spanbench.run(model, backend="jax", inputs="x:4:float32", duration=0.1)
    assert run.performance.latency_ns["min"] >= 5e6


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("backend", ["pytorch", "tensorflow", "jax"])
def test_half_precision_really_rounds(digits_mlp, backend, dtype):
    agent = load_in_process(backend, digits_mlp, dtype=dtype)
    error = np.abs(agent.predict([held_out_digits()[0]])[0] - logits_by_hand(digits_mlp)).max()
    assert agent.dtype == dtype
    assert (1e-3 < error < 0.1) if dtype == "float16" else (0.02 < error < 1)


def test_half_precision_that_would_only_be_a_label_is_refused(tmp_path, digits_mlp):
    frozen = fetch(Source(file=str(model_files.frozen_graph(tmp_path))), trust_code=False)
    exported = fetch(Source(file=str(model_files.pt2(tmp_path))), trust_code=True)
    promoted = from_factory(compiling_factory("jax_with_float32_weights"))
    for backend, artifact in (("tensorflow", frozen), ("pytorch", exported), ("jax", promoted)):
        with pytest.raises(InputError, match=r"--dtype float16.*float32"):
            load_in_process(backend, artifact, dtype="float16")
    with pytest.raises(InputError, match="bfloat16"):
        convert(digits_mlp, ["onnx"], Conversion("bfloat16"))


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_a_missing_gpu_is_refused(digits_mlp, backend):
    with pytest.raises(DeviceUnavailableError, match="cuda:99"):
        load_in_process(backend, digits_mlp, device="cuda:99")


CORES_USED = """
import json, sys, time, numpy as np
from spanbench.agents.base import ModelRequest
from spanbench.conf.inputs import parse_input
from spanbench.harness.passes.system import load_agent
from spanbench.models.artifact import Artifact
open("m.py", "w").write("def make(): return lambda x: (x @ x) @ x + (x @ (x + 1)) @ x")
model = Artifact("factory", "m.py", "make", (parse_input("x:900x900:float32"),))
agent = load_agent(sys.argv[1], ModelRequest(model, "cpu", threads=1))
x = np.ones((1, 900, 900), "f4")
agent.predict([x])
cpu_s, wall_s = time.process_time(), time.perf_counter()
for _ in range(5):
    agent.predict([x])
print(json.dumps((time.process_time() - cpu_s) / (time.perf_counter() - wall_s)))
"""


@pytest.mark.parametrize(
    "backend", full_except(["pytorch", "tensorflow", "jax", "numpy"], "pytorch", "numpy")
)
def test_one_thread_means_one_core(backend):
    environment = os.environ | {"TF_NUM_INTRAOP_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "-c", CORES_USED, backend], env=environment)
    assert json.loads(printed) < 1.15


def test_tensorflow_folds_weights_into_constants_and_xla_replaces_the_graph():
    artifact, x = from_factory(compiling_factory("tf_function")), np.ones((2, 64), np.float32)
    operators = {}
    for xla in ("false", "true"):
        agent = load_in_process("tensorflow", artifact, options={"xla": xla})
        assert np.array_equal(agent.predict([x])[0], 3 * x)
        operators[xla] = set(agent.operators_by_device([x])["CPU:0"])
    assert {"Const", "Mul"} <= operators["false"]
    assert "ReadVariableOp" not in operators["false"]
    assert "Mul" not in operators["true"]


def test_a_graph_that_xla_cannot_compile_fails_and_does_not_fall_back():
    artifact, x = from_factory(compiling_factory("tf_strings")), np.ones((1, 64), np.float32)
    assert np.array_equal(load_in_process("tensorflow", artifact).predict([x])[0], x)
    with pytest.raises(Exception, match="XLA_CPU_JIT"):
        load_in_process("tensorflow", artifact, options={"xla": "true"}).predict([x])


def test_onnx_runtimes_level_and_providers_are_applied_or_refused(digits_mlp):
    artifact = convert(digits_mlp, ["onnx"], Conversion())
    options = {"optimization": "none", "providers": "CPUExecutionProvider"}
    session = load_in_process("onnxruntime", artifact, options=options)._session
    assert session.get_session_options().graph_optimization_level.name == "ORT_DISABLE_ALL"
    for wrong in ({"optimization": "most"}, {"providers": "NoSuch,CPU"}):
        with pytest.raises(InputError, match=f"--option {next(iter(wrong))}"):
            load_in_process("onnxruntime", artifact, options=wrong)


def test_channels_last_reaches_the_weights_and_the_input():
    import torch

    artifact = from_factory(torch_factory("convolutional"), "x:3x8x8:float32")
    agent, seen = load_in_process("pytorch", artifact, options={"channels_last": "true"}), []
    agent._model[0].register_forward_pre_hook(
        lambda conv, given: seen.extend([conv.weight, *given])
    )
    agent.predict([np.ones((2, 3, 8, 8), np.float32)])
    assert [x.is_contiguous(memory_format=torch.channels_last) for x in seen] == [True, True]


@pytest.mark.full
def test_torch_compile_compiles_every_bucket_during_warm_up(digits_mlp):
    run = spanbench.run(
        "digits-mlp", options={"compile": True}, mode="both", max_batch_size=3, **brief("Server")
    )
    expected = logits_by_hand(digits_mlp).argmax(1)
    assert (run.status, run.performance.compilations) == ("ok", 0)
    assert run.config["padded_batch_sizes"].value == [1, 2, 3]
    assert {i: answer[0] for i, answer in responses(run.folder)} == dict(enumerate(expected))
    agent = load_in_process("pytorch", digits_mlp, options={"compile": "true"})
    before = agent.compilations()
    agent.predict([held_out_digits()[0][:2]])
    assert agent.compilations() == before + 1


@pytest.mark.parametrize(
    ("name", "inputs", "backend"),
    [
        ("jax_function", "x:5:float32", "jax"),
        pytest.param("keras_model", None, "tensorflow", marks=pytest.mark.full),
    ],
)
def test_a_factorys_backend_is_inferred_from_what_it_returns(name, inputs, backend):
    run = spanbench.run(compiling_factory(name), inputs=inputs, duration=0.1)
    assert (run.status, run.config["backend"].value) == ("ok", backend)


@pytest.mark.full
def test_a_framework_imported_inside_the_factory_is_seeded_too():
    import torch

    run = spanbench.run(factory("imports_torch_late"), inputs="x:4:float32", duration=0.1)
    expected = torch.rand(4, generator=torch.Generator().manual_seed(0))
    assert np.array_equal(saved_outputs(run.folder)["sample0_output0"][0], expected)
    assert any("--backend pytorch" in note for note in run.notes)


@pytest.mark.full
def test_pytorch_reports_the_type_that_it_multiplies_in():
    settings = {"backend": "pytorch", "dataset": "digits", "duration": 0.1}
    assert spanbench.run(torch_factory("quantised"), **settings).config["dtype"].value == "int8"
    with pytest.raises(InputError, match=r"--dtype float32.*bfloat16"):
        spanbench.run(torch_factory("under_autocast"), dtype="float32", **settings)


def test_keras_mixed_precision_is_not_called_float32():
    artifact = from_factory(compiling_factory("keras_mixed_precision"))
    assert load_in_process("tensorflow", artifact).dtype == "bfloat16"


@pytest.mark.parametrize(("options", "first"), [({}, 1), ({"outputs": "features"}, 0)])
def test_tensorflow_answers_with_the_first_named_output_or_the_one_chosen(options, first):
    artifact = from_factory(compiling_factory("tf_named_outputs"))
    outputs = load_in_process("tensorflow", artifact, options=options).predict(
        [np.zeros((1, 64), "f4")]
    )
    assert outputs[0][0, 0] == first
