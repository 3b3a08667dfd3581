import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import spanbench
from tests.support import ROOT, responses


def install(example, monkeypatch):
    package = shutil.copytree(ROOT / "examples" / example, Path("package").absolute())
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "site"]
    subprocess.run([*pip, package], check=True)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    return sum(len(file.read_text().splitlines()) for file in package.glob("*.[pt]*"))


@pytest.mark.slow
def test_an_installed_package_adds_a_data_set_and_its_scorer(cli, monkeypatch):
    install("csv-dataset", monkeypatch)
    Path("table.csv").write_text("5,1,4\n9,2,9\n1,1,0.5\n3,1,0.5\n")
    Path("m.py").write_text("def make():\n    return lambda x: x[:, 0] - x[:, 1]\n")
    command = ("run", "m.py:make", "--dataset", "csv", "--mode", "accuracy", "--data-dir")
    assert cli(*command, "table.csv", "--out", "out").status == 0
    assert spanbench.load("out").accuracy.metrics == {"mean_abs_error": (0 + 2 + 0.5 + 1.5) / 4}
    assert "should be a CSV file of numbers" in cli(*command, "m.py").error


@pytest.mark.slow
def test_an_installed_package_adds_a_backend(cli, monkeypatch):
    assert install("onnx-reference-backend", monkeypatch) < 50
    assert "onnx-reference" in cli("list").out

    command = ("run", "digits-mlp", "--backend", "onnx-reference", "--mode", "both")
    assert cli(*command, "--duration", 0.2, "--out", "out").status == 0
    expected = spanbench.run("digits-mlp", backend="numpy", mode="accuracy")
    assert dict(responses("out")) == dict(responses(expected.folder))
    refused = cli(*command, "--device", "cuda")
    assert refused.status == 2
    assert "onnx-reference put the model on cpu" in refused.error
