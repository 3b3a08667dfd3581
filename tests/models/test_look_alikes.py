"""Test models that would run, but give a wrong number, if they were loaded naively."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import spanbench
from spanbench.conf.source import Source
from spanbench.models.definitions.digits_mlp import trained_digits_weights
from spanbench.models.fetch import fetch
from spanbench.models.local_files import files_at
from tests.support import compiling_factory, load_in_process, shortest_run

pytestmark = pytest.mark.slow


def test_a_deeper_networks_weights_are_not_run_cut_short(cli):
    weights = load_file(trained_digits_weights())
    save_file(weights | {"fc4.weight": np.ones((10, 10), np.float32)}, "deeper.safetensors")
    done = cli("run", "digits-mlp", "--backend", "numpy", "--option", "weights=deeper.safetensors")
    assert done.status == 2
    assert "'fc4.weight'" in done.error


def test_a_jax_export_keeps_the_names_that_sorting_would_swap():
    import jax

    def model(batch):
        return {"start_logits": batch["input_ids"] + 1, "end_logits": batch["attention_mask"] + 2}

    spec = jax.ShapeDtypeStruct((1, 4), np.int32)
    exported = jax.export.export(jax.jit(model))({"input_ids": spec, "attention_mask": spec})
    Path("m.jax").write_bytes(exported.serialize())
    artifact = fetch(Source(file="m.jax"), trust_code=False)
    given = {"input_ids": 10, "attention_mask": 20}
    inputs = [np.full((1, 4), given[spec.name], np.int32) for spec in artifact.inputs]
    assert [out[0, 0] for out in load_in_process("jax", artifact).predict(inputs)] == [11, 22]
    chosen = load_in_process("jax", artifact, options={"outputs": "end_logits"})
    assert [out[0, 0] for out in chosen.predict(inputs)] == [22]


def test_a_resize_does_not_decide_the_precision():
    import torch

    from spanbench.agents.pytorch.precision import product_dtype

    def call():
        torch.nn.functional.interpolate(torch.ones(1, 1, 4, 4, 4), 16, mode="trilinear")
        return torch.ones(2, 2, dtype=torch.bfloat16) @ torch.ones(2, 2, dtype=torch.bfloat16)

    assert product_dtype(call) == "bfloat16"


@pytest.mark.full
def test_tensorflows_own_scopes_are_not_layers_of_a_keras_model():
    model = compiling_factory("keras_with_inner_scopes")
    run = spanbench.run(model, trace_level="library", user_conf=shortest_run(), trace_queries=1)
    operators = [span for span in run.spans().to_pylist() if span["kind"] == "op"]
    assert {op["layer"] for op in operators} - {None} == {"net.dense", "net.norm", "net.dense_1"}
    products = sorted(op["layer"] for op in operators if "MatMul" in op["name"])
    assert products == ["net.dense", "net.dense", "net.dense_1"]


def test_an_mxnet_models_files_include_its_weights():
    for name in ("m-symbol.json", "m-0000.params", "other-0000.params"):
        Path(name).write_text("")
    assert [path.name for path in files_at("m-symbol.json")] == ["m-0000.params", "m-symbol.json"]
