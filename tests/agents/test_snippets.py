"""The lines that load a model in a user's own program give the agent's answers."""

import sys
from pathlib import Path

import numpy as np
import pytest

from spanbench.agents.lookup import get_backend
from spanbench.models.input_arrays import model_inputs
from tests import model_files
from tests.in_process import PreparedRun
from tests.support import torch_factory

pytestmark = pytest.mark.slow


@pytest.fixture
def check(monkeypatch):
    """Runs a model's lines, compares their answers with the agent's, and returns their names."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(model, **settings):
        prepared = PreparedRun(model, count=3, **settings)
        system, loaded = prepared.prepared.system, prepared.load()
        source, names = get_backend(system.backend).load_snippet(system.model), {}
        assert "import spanbench" not in source
        assert "from spanbench" not in source
        exec(source, names)
        samples = zip(*map(loaded.load_sample, range(3)), strict=True)
        inputs = model_inputs(system.model.model.inputs, list(map(np.stack, samples)))
        found = names["predict"](*inputs)
        assert isinstance(found, list)
        for ours, theirs in zip(found, loaded.agent.predict(inputs), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
        return names

    return run


@pytest.mark.parametrize("quantize", ["none", "int8-static"])
def test_onnxruntime(check, quantize):
    (folder := Path('it\'s a \\ "folder"')).mkdir()
    names = check(model_files.onnx(folder), quantize=quantize, options={"optimization": "extended"})
    options = names["session"].get_session_options()
    assert options.intra_op_num_threads == 1
    assert options.graph_optimization_level.name == "ORT_ENABLE_EXTENDED"


@pytest.mark.parametrize("settings", [{}, {"scenario": "Offline", "workers": 2}])
def test_openvino(check, settings):
    model = check("digits-mlp", backend="openvino", **settings)["model"]
    assert model.get_property("INFERENCE_PRECISION_HINT").get_type_name() == "f32"
    assert model.get_property("INFERENCE_NUM_THREADS") == settings.get("workers", 1)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("nested", {"inputs": "x:64:float32", "dtype": "bfloat16"}),
        ("in_bfloat16", {"inputs": "x:64:float32"}),
        ("plain_function", {"inputs": "x:4:float32"}),
        ("takes_keywords", {"inputs": ["mask:5:int64", "tokens:5:int64:512"]}),
        ("convolutional", {"inputs": "x:3x8x8:float32", "options": {"channels_last": True}}),
        pytest.param(
            "nested",
            {"inputs": "x:64:float32", "options": {"compile": True}},
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_pytorch_factory(check, name, settings):
    names = check(torch_factory(name), backend="pytorch", **settings)
    assert hasattr(names["model"], "_orig_mod") == ("compile" in settings.get("options", {}))


@pytest.mark.parametrize(
    "make", [model_files.pt2, model_files.torchscript, model_files.torch_pickle]
)
def test_a_pytorch_file(check, tmp_path, make):
    inputs = None if make is model_files.pt2 else "x:64:float32"
    check(make(tmp_path), trust_code=True, inputs=inputs)


@pytest.mark.full
def test_a_transformers_folder(check):
    from transformers import BertConfig, BertForQuestionAnswering

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=99, num_hidden_layers=1, max_position_embeddings=24, **sizes)
    BertForQuestionAnswering(config).save_pretrained("bert")
    check("bert")


def test_a_built_in_network_has_no_lines_for_pytorch():
    request = PreparedRun("digits-mlp", backend="pytorch").prepared.system.model
    assert get_backend("pytorch").load_snippet(request) is None
