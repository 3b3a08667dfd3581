"""Needs a CUDA device and no network."""

import numpy as np
import pytest

import spanbench
from tests.support import SCENARIOS, brief, responses, torch_factory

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


def first_output(run):
    with np.load(run.folder / "outputs.npz") as file:
        return file["sample0_output0"]


@pytest.fixture(scope="module")
def cpu_answers(tmp_path_factory):
    out = tmp_path_factory.mktemp("cpu")
    spanbench.run("digits-mlp", backend="numpy", mode="accuracy", out=out)
    return {index: answer[0] for index, answer in responses(out)}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_pytorch_on_cuda_is_valid_and_answers_as_the_cpu_does(cpu_answers, scenario):
    run = spanbench.run("digits-mlp", backend="pytorch", mode="both", workers=2, **brief(scenario))
    assert (run.status, run.config["device"].value) == ("ok", "cuda:0")
    assert run.environment.gpu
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


def test_float32_is_not_tf32_and_each_dtype_takes_effect():
    def output(**settings):
        model, inputs = torch_factory("convolutional"), "x:3x64x64:float32"
        return first_output(spanbench.run(model, inputs=inputs, duration=0.1, **settings))

    exact = output(device="cpu", dtype="float64")
    error = {
        dtype: np.abs(output(device="cuda", dtype=dtype) - exact).max()
        for dtype in ("float32", "tf32", "bfloat16")
    }
    assert error["float32"] < 1e-5 < error["tf32"] < error["bfloat16"]
