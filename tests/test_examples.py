import shutil
import subprocess
import sys

import pytest

import spanbench
from tests.support import ROOT, responses


@pytest.mark.slow
def test_an_installed_package_adds_a_backend(cli, tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "examples/onnx-reference-backend", tmp_path / "package")
    assert sum(len(file.read_text().splitlines()) for file in package.glob("*.*")) < 50
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "site"]
    subprocess.run([*install, package], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert "onnx-reference" in cli("list").out

    command = ("run", "digits-mlp", "--backend", "onnx-reference", "--mode", "both")
    assert cli(*command, "--duration", 0.2, "--out", "out").status == 0
    expected = spanbench.run("digits-mlp", backend="numpy", mode="accuracy")
    assert dict(responses("out")) == dict(responses(expected.folder))
    refused = cli(*command, "--device", "cuda")
    assert refused.status == 2
    assert "onnx-reference put the model on cpu" in refused.error
