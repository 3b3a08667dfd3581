"""Check each built-in definition against Transformers' implementation, with the same weights."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from spanbench.agents.lookup import get_backend
from spanbench.models.conversion import Conversion, convert
from spanbench.models.fetch import fetch
from spanbench.models.reference import resolve_reference
from spanbench.models.signature import as_sampled
from tests.support import BACKENDS, full_except, load_in_process

pytestmark = pytest.mark.slow
OURS = r"(?:resnet|classifier|distilbert|qa_outputs)[\w.]*"


def batch_for(name):
    random = np.random.default_rng(0)
    if name == "resnet50":
        return {"pixel_values": random.normal(size=(3, 3, 224, 224)).astype(np.float32)}
    mask = (np.arange(48) < np.array([[48], [31], [7]])).astype(np.int64)
    return {"input_ids": random.integers(1, 28996, (3, 48)) * mask, "attention_mask": mask}


@pytest.fixture(scope="module", params=["resnet50", "distilbert-squad"])
def case(request):
    import transformers

    name = request.param
    source = resolve_reference(name).source_for("pytorch")
    task = "ImageClassification" if name == "resnet50" else "QuestionAnswering"
    original = getattr(transformers, f"AutoModelFor{task}").from_pretrained(source.hub).eval()
    batch = batch_for(name)
    with torch.no_grad():
        expected = original(**{key: torch.tensor(value) for key, value in batch.items()})
    artifact = fetch(source, trust_code=False)
    inputs = list(batch.values())
    artifact = replace(artifact, inputs=as_sampled(artifact.inputs, [[x[0] for x in inputs]]))
    return artifact, inputs, [value.numpy() for value in expected.values()], original


def agent_for(backend, artifact):
    if "definition" not in get_backend(backend).formats:
        artifact = convert(artifact, ["onnx"], Conversion())
    return load_in_process(backend, artifact)


@pytest.mark.parametrize("backend", full_except([*BACKENDS, "numpy"], "pytorch", "jax", "numpy"))
def test_logits_are_within_1e_4_of_transformers(case, backend):
    artifact, inputs, expected, _ = case
    agent = agent_for(backend, artifact)
    assert agent.dtype == "float32"
    for found, wanted in zip(agent.predict(inputs), expected, strict=True):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", full_except(BACKENDS, "pytorch", "jax"))
def test_scopes_are_pytorchs_module_paths(case, backend):
    artifact, inputs, _, original = case
    agent = agent_for(backend, artifact)
    if backend == "pytorch":
        scopes = dict(agent._model.named_modules())
    elif backend == "onnxruntime":
        import onnx

        nodes = onnx.load(agent._session._model_path).graph.node
        scopes = [node.name.rpartition("/")[0] for node in nodes]
    elif backend == "tensorflow":
        names = [f"/{op.name}" for op in agent._session.graph.get_operations()]
        scopes = re.findall(f"(?<=/){OURS}(?=/)", "\n".join(names))
    else:
        program = agent._jitted.lower(agent._parameters, *inputs).as_text(debug_info=True)
        scopes = re.findall(f"(?<=/){OURS}(?=/)", program)
    modules = dict(original.named_modules())
    with_weights = {
        path for path, module in modules.items() if any(module.named_parameters(recurse=False))
    }
    assert with_weights <= set(scopes) <= set(modules)
