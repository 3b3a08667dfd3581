import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import spanbench
from tests.model_files import WEIGHT
from tests.span_tree import Tree
from tests.support import ROOT, brief, held_out_digits, mxnet_python, responses, saved_outputs

pytestmark = pytest.mark.full
MODELS = ROOT / "tests/agents/mxnet_models.py"
TRACED = {"trace_level": "library", "trace_queries": 20}


def test_digits_mlp_predicts_as_on_numpy_and_shows_its_operators(cli):
    expected = spanbench.run("digits-mlp", backend="numpy", mode="accuracy")
    run = spanbench.run(
        "digits-mlp",
        backend="mxnet",
        python=mxnet_python(),
        mode="both",
        **brief("Server"),
        **TRACED,
    )
    assert {i: a[0] for i, a in responses(run.folder)} == {
        i: a[0] for i, a in responses(expected.folder)
    }
    assert run.performance.compilations == 0
    assert (run.environment.versions["numpy"], run.environment.versions["mxnet"]) == (
        "1.23.5",
        "1.9.1",
    )
    assert set(saved_outputs(run.folder)) == set(saved_outputs(expected.folder))
    tree = Tree(run, slack_ns=5_000)
    for predict in tree.of_kind("predict"):
        names = Counter(op["name"].lower().replace("_", "") for op in tree.below(predict))
        assert sum(count for name, count in names.items() if "fullyconnected" in name) == 3
    assert "connected" in cli("show", run.folder, "--by", "op").out.lower()


@pytest.mark.parametrize("model", ["m-symbol.json", f"{MODELS}:hybrid", f"{MODELS}:imperative"])
def test_files_and_blocks_compute_what_was_saved_with_no_dropout(model):
    subprocess.run([mxnet_python(), MODELS, "m"], check=True)
    run = spanbench.run(
        model, python=mxnet_python(), dataset="digits", **brief("Offline"), **TRACED
    )
    assert (run.config["backend"].value, run.config["dtype"].value) == ("mxnet", "float32")
    expected = held_out_digits()[0][:1] @ WEIGHT
    np.testing.assert_allclose(saved_outputs(run.folder)["sample0_output0"], expected, atol=1e-4)
    assert any("onnected" in op["name"] for op in Tree(run, slack_ns=5_000).of_kind("op"))


@pytest.mark.parametrize("model", ["resnet50", "distilbert-squad"])
def test_a_definitions_logits_are_pytorchs(model):
    Path("user.conf").write_text("min_query_count = 1\nmin_duration = 0")
    ours, theirs = (
        saved_outputs(spanbench.run(model, count=2, user_conf="user.conf", **settings).folder)
        for settings in ({"backend": "mxnet", "python": mxnet_python()}, {"backend": "pytorch"})
    )
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, atol=1e-4)


def test_what_is_missing_is_named():
    subprocess.run([mxnet_python(), MODELS, "m"], check=True)
    with pytest.raises(spanbench.InputError, match="make mxnet"):
        spanbench.run("m-symbol.json")
    with pytest.raises(spanbench.InputError, match=r"give their symbol, .*m-symbol\.json"):
        spanbench.run("m-0007.params")
    Path("m-0007.params").write_bytes(Path("m-0007.params").read_bytes()[:100])
    with pytest.raises(spanbench.InputError, match=r"m-0007\.params is cut off"):
        spanbench.run("m-symbol.json", python=mxnet_python(), dataset="digits")
