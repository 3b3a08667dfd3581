"""Needs a CUDA device and no network."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import spanbench
from tests import model_files
from tests.gpu.support import need_cuda_on
from tests.support import (
    BACKENDS,
    ROOT,
    SCENARIOS,
    brief,
    held_out_digits,
    responses,
    saved_outputs,
    torch_factory,
)

pytestmark = pytest.mark.gpu

SIDE_STREAM = """
import torch
def make():
    stream = torch.cuda.Stream()
    def model(x):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(40_000_000)
        return x
    return model
"""


@pytest.fixture(scope="module")
def cpu_answers(tmp_path_factory):
    out = tmp_path_factory.mktemp("cpu")
    spanbench.run("digits-mlp", backend="numpy", mode="accuracy", out=out)
    return {index: answer[0] for index, answer in responses(out)}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_cuda_is_chosen_is_valid_and_answers_as_the_cpu_does(cpu_answers, backend, scenario):
    need_cuda_on(backend)
    run = spanbench.run("digits-mlp", backend=backend, mode="both", workers=2, **brief(scenario))
    assert (run.status, run.config["device"].value) == ("ok", "cuda:0")
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    release = run.environment.gpu_driver.split()[0]
    assert f"{run.environment.gpu}, {release}" in subprocess.check_output(query, text=True)
    assert not run.performance.compilations
    assert {index: answer[0] for index, answer in responses(run.folder)} == cpu_answers


def test_the_timer_waits_for_work_on_any_stream(tmp_path):
    (tmp_path / "m.py").write_text(SIDE_STREAM)
    run = spanbench.run("m.py:make", backend="pytorch", inputs="x:4:float32", duration=0.1)
    # 40 million cycles take over 10 ms at any GPU's clock.
    assert run.performance.latency_ns["min"] > 10e6


def test_a_model_that_computes_on_the_cpu_is_refused():
    with pytest.raises(spanbench.InputError, match="answered on cpu"):
        spanbench.run(
            torch_factory("answers_on_the_cpu"),
            backend="pytorch",
            device="cuda",
            inputs="x:4:float32",
        )


@pytest.mark.parametrize("backend", BACKENDS)
def test_float32_is_not_tf32_and_each_dtype_takes_effect(backend):
    need_cuda_on(backend)
    random = np.random.default_rng(0)
    shapes = {"fc1": (2048, 64), "fc2": (2048, 2048), "fc3": (16, 2048)}
    weights = {
        f"{name}.weight": random.normal(0, shape[1] ** -0.5, shape)
        for name, shape in shapes.items()
    }
    weights |= {f"{name}.bias": np.zeros(shape[0]) for name, shape in shapes.items()}
    save_file({name: value.astype(np.float32) for name, value in weights.items()}, "w.safetensors")
    # A batch of 64, because a lone sample's products never use tensor cores.
    Path("m.toml").write_text(
        'batch_size = 64\n[sources.default]\ndefinition = "digits-mlp"\nfile = "w.safetensors"'
    )

    def output(**settings):
        run = spanbench.run("m.toml", duration=0.1, **settings)
        return saved_outputs(run.folder)["sample0_output0"]

    exact = output(backend="numpy", dtype="float64")
    error = {
        dtype: np.abs(output(backend=backend, device="cuda", dtype=dtype) - exact).max()
        for dtype in ("float32", "tf32", "float16")
    }
    assert error["float32"] < 1e-5 < min(error["tf32"], error["float16"])
    assert max(error.values()) < 0.05


def test_torch_compile_with_cuda_graphs_answers_rightly(cpu_answers):
    options = {"compile": "reduce-overhead"}
    run = spanbench.run(
        "digits-mlp", options=options, mode="both", max_batch_size=2, **brief("Server")
    )
    assert (run.status, run.performance.compilations) == ("ok", 0)
    assert run.config["device"].value == "cuda:0"
    assert {index: answer[0] for index, answer in responses(run.folder)} == cpu_answers


def test_a_model_that_compiles_itself_with_cuda_graphs_is_refused_with_two_workers():
    with pytest.raises(spanbench.InputError, match="CUDA graphs"):
        spanbench.run(
            f"{ROOT}/tests/gpu/models.py:compiled_with_cuda_graphs",
            inputs="x:2048:float32",
            workers=2,
            **brief("Offline"),
        )


def test_an_exported_program_moves_to_the_gpu(tmp_path):
    run = spanbench.run(model_files.pt2(tmp_path), trust_code=True, dataset="digits", duration=0.1)
    expected = held_out_digits()[0][:1] @ model_files.WEIGHT
    assert run.config["device"].value == "cuda:0"
    np.testing.assert_allclose(saved_outputs(run.folder)["sample0_output0"], expected, atol=1e-4)
