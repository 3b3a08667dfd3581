"""Install spanbench as a user does, in a new environment with today's releases, and run it."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

PYTHONS = ("3.11", "3.12", "3.13")
SOURCES = ("wheel", "git")
TORCH_EXTRAS = ("torch", "executorch")
BACKEND_OF = {"": "numpy", "torch": "pytorch"}
CASES = [
    *itertools.product([""], SOURCES, PYTHONS),
    # Each of these extras is installed on every Python, and from both sources.
    *(
        (extra, SOURCES[number % 2], python)
        for number, (extra, python) in enumerate(
            itertools.product(("onnxruntime", "tensorflow", "jax"), PYTHONS)
        )
    ),
    ("openvino", "wheel", "3.13"),
    # These are the largest downloads, so they are installed on one Python only.
    *itertools.product(TORCH_EXTRAS, SOURCES, ["3.11"]),
]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def requirements(tmp_path_factory):
    """Return URLs of a wheel and a git repository, both made from the working tree."""
    folder = tmp_path_factory.mktemp("shipped")
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in (name for name in listed.splitlines() if (ROOT / name).is_file()):
        (copy := folder / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy)
    git = ("git", "-C", folder / "repository", "-c", "user.name=test", "-c", "user.email=test@test")
    for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
        call(*git, *step)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "./repository", cwd=folder)
    (wheel,) = folder.glob("*.whl")
    # Older pips want a host in the URL.
    return {"wheel": wheel.as_uri(), "git": f"git+file://localhost{folder}/repository"}


@pytest.fixture
def environment(tmp_path, monkeypatch, empty_cache):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    yield tmp_path / "an énvironment"
    shutil.rmtree(tmp_path / "an énvironment", ignore_errors=True)


def interpreter(version):
    if sys.version.startswith(f"{version}."):
        return sys.executable
    if not (path := Path(sys.prefix) / f"python{version}/bin/python").exists():
        pytest.fail(f"Python {version} is missing; run `make pythons`")
    return path


@pytest.mark.parametrize(("extra", "source", "python"), CASES)
def test_a_new_environment_runs_the_main_job(requirements, environment, extra, source, python):
    call(interpreter(python), "-m", "venv", environment)
    if extra in TORCH_EXTRAS:
        call(ROOT / "tools/cpu-torch.sh", environment / "bin/python")
    install = (environment / "bin/python", "-m", "pip", "install", "--no-compile")
    call(*install, f"spanbench[{extra}] @ {requirements[source]}")

    command, backend = environment / "bin/spanbench", BACKEND_OF.get(extra, extra)
    # With no extra, the backend is the only one that there is.
    flags = ["--backend", backend] * bool(extra) + ["--mode", "both", "--duration", "1"]
    flags += ["--trace-level", "library" if extra else "model", "--out", "out"]
    run = json.loads(call(command, "run", "digits-mlp", *flags, "--json"))
    assert (run["status"], run["config"]["backend"]["value"]) == ("ok", backend)
    assert run["environment"]["versions"]["python"].startswith(f"{python}.")
    assert run["accuracy"]["metrics"]["top1"] > 95
    view = json.loads(call(command, "show", "out", "--by", "op" if extra else "stage", "--json"))
    assert view["rows"]
    assert "Latency percentiles" in Path("out/report.html").read_text()
    call(command, "export", "out", "--format", "otlp-json", "--out", "spans.json")
    assert "predict" in Path("spans.json").read_text()
