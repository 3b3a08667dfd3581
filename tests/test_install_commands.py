"""Check that every documented install can be satisfied by the wheels that PyPI gives to users.

uv resolves each command from PyPI's metadata and installs nothing. It does not read pip's
settings, so a CPU build of PyTorch on this machine cannot hide a conflict with the CUDA build.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

import pytest
import requests
from packaging.specifiers import SpecifierSet
from uv import find_uv_bin

from tests.support import ROOT

pytestmark = pytest.mark.slow

PYTHONS = ("3.11", "3.12", "3.13")
PURE_PYTHON_SDISTS = ("rouge-score", "antlr4-python3-runtime")
"""These have no wheel, but need no compiler. Every other package must have a wheel."""
CPU_TORCH_SCRIPT = ROOT / "tools/cpu-torch.sh"


def install_arguments(text):
    """Return what follows `pip install` in each command in the text."""
    found = re.findall(r"pip install ([^`#\n]+)", text.replace("\\\n", " "))
    return {shlex.join(shlex.split(arguments)) for arguments in found}


def documented_installs():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    return install_arguments("\n".join(page.read_text() for page in pages))


def makefile_installs(*targets):
    command = ["make", "--dry-run", "--always-make", "VENV=.venv", *targets]
    return install_arguments(subprocess.check_output(command, cwd=ROOT, text=True))


def resolve(arguments, python):
    """Resolve the arguments of `pip install`, and return each package's version by its name."""
    parser = argparse.ArgumentParser()
    parser.add_argument("requirements", nargs="*")
    parser.add_argument("-c", "--constraint", action="append", default=[])
    parser.add_argument("-r", "--requirement", action="append", default=[])
    parser.add_argument("-e", "--editable", action="store_true")
    parser.add_argument("--quiet", "--no-deps", action="store_true")
    # The name and version are checked against PyPI, whichever index the command names.
    parser.add_argument("--index-url")
    parser.add_argument("--python")
    pip_options = parser.parse_intermixed_args(shlex.split(arguments))

    command = [find_uv_bin(), "pip", "compile", "-", *pip_options.requirement]
    command += ["--python-version", python, "--python-platform", "x86_64-manylinux_2_28"]
    command += ["--python", sys.executable, "--only-binary", ":all:"]
    command += [f"--no-binary={name}" for name in PURE_PYTHON_SDISTS]
    command += [f"--constraint={file}" for file in pip_options.constraint]
    requirements = "\n".join(pip_options.requirements)
    done = subprocess.run(command, input=requirements, cwd=ROOT, capture_output=True, text=True)
    # A misspelt extra is only a warning, to uv as to pip.
    if done.returncode or "does not have an extra" in done.stderr:
        raise LookupError(done.stderr)
    return versions_in(done.stdout)


def pins():
    return versions_in((ROOT / "constraints.txt").read_text())


def versions_in(text):
    return dict(re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE))


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize(
    "arguments", sorted(documented_installs() | makefile_installs(".venv/.demo", ".venv/.dev"))
)
def test_an_install_command_resolves(arguments, python):
    versions = resolve(arguments, python)
    assert versions
    if "constraints.txt" in arguments:
        assert versions.keys() - pins().keys() == set(), "run `make constraints`"


def pythons_refused_by(name, version):
    """Return the Pythons for which the index offers pip no file of this release."""
    index = os.environ.get("UV_DEFAULT_INDEX", "https://pypi.org/simple").rstrip("/")
    accept = {"Accept": "application/vnd.pypi.simple.v1+json"}
    files = requests.get(f"{index}/{name}/", headers=accept, timeout=120).json()["files"]
    bounds = [
        SpecifierSet(file.get("requires-python") or "")
        for file in files
        if re.search(rf"-{re.escape(version)}(-|\.tar)", file["filename"])
    ]
    return [python for python in PYTHONS if not any(f"{python}.7" in bound for bound in bounds)]


def test_no_pin_has_an_upper_bound_on_python_that_uv_ignores_and_pip_enforces():
    assert pythons_refused_by("backports-strenum", "1.3.1") == list(PYTHONS)
    with ThreadPoolExecutor(8) as pool:
        refused = zip(pins(), pool.map(pythons_refused_by, pins(), pins().values()), strict=True)
        assert {name: pythons for name, pythons in refused if pythons} == {}


def test_the_mxnet_environment_resolves():
    (arguments,) = makefile_installs("mxnet")
    assert "mxnet" in resolve(arguments, "3.11")


def test_a_pin_that_suits_only_the_cpu_build_of_torch_is_caught():
    Path("pins.txt").write_text("torch==2.13.0\nnvidia-cuda-cupti==13.5.76\n")
    with pytest.raises(LookupError, match=r"(?s)nvidia-cuda-cupti.*13\.5\.76"):
        resolve(shlex.join([".[torch]", "-c", str(Path("pins.txt").absolute())]), "3.11")


def test_a_misspelt_extra_is_caught():
    with pytest.raises(LookupError, match="pytorch"):
        resolve("'.[pytorch]'", "3.11")


@pytest.mark.parametrize(
    ("extra", "libraries"),
    [
        ("torch", {"nvidia-cuda-runtime", "nvidia-cudnn-cu13"}),
        ("onnxruntime-gpu", {"nvidia-cuda-runtime", "nvidia-cudnn-cu13"}),
        ("jax-gpu", {"nvidia-cuda-runtime", "nvidia-cudnn-cu13", "jax-cuda13-plugin"}),
        ("tensorflow-gpu", {"nvidia-cuda-runtime-cu12", "nvidia-cudnn-cu12"}),
    ],
)
def test_a_gpu_install_brings_cuda_and_a_matching_cupti(extra, libraries):
    (arguments,) = [each for each in documented_installs() if f"[{extra},cupti]" in each]
    versions = resolve(arguments, "3.11")
    assert libraries <= versions.keys()
    binding, library = versions["cupti-python"], versions["nvidia-cuda-cupti"]
    assert binding.split(".")[:2] == library.split(".")[:2]


@pytest.fixture
def empty_python(tmp_path, monkeypatch):
    """Return a new environment's interpreter, whose pip has none of this machine's settings."""
    venv.create(tmp_path / "environment")
    (tmp_path / "borrowed").mkdir()
    # Importing pip here would break setuptools, which torch.compile needs in other tests.
    (tmp_path / "borrowed/pip").symlink_to(distribution("pip").locate_file("pip"))
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "borrowed"))
    return tmp_path / "environment/bin/python"


def index_with_torch(folder, version):
    """Write a package index whose only file is an empty wheel of torch, and return its URL."""
    (folder / "torch").mkdir(parents=True)
    name = f"torch-{version}-py3-none-any.whl"
    with zipfile.ZipFile(folder / "torch" / name, "w") as wheel:
        info = f"torch-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    (folder / "torch/index.html").write_text(f'<!DOCTYPE html><a href="{name}">{name}</a>')
    return folder.as_uri()


def install_cpu_torch(python, index):
    environment = os.environ | {"TORCH_INDEX": index}
    done = subprocess.run([CPU_TORCH_SCRIPT, python], env=environment, capture_output=True)
    installed = [path.name for path in python.parents[1].rglob("torch-*.dist-info")]
    return done, installed


def test_the_cpu_build_of_torch_is_fetched_from_its_index_once(empty_python, tmp_path):
    version = pins()["torch"] + "+cpu"
    for index in (index_with_torch(tmp_path / "index", version), (tmp_path / "gone").as_uri()):
        done, installed = install_cpu_torch(empty_python, index)
        assert (done.returncode, installed) == (0, [f"torch-{version}.dist-info"]), done.stderr


def test_the_cuda_build_of_torch_is_never_taken_unasked(empty_python, tmp_path):
    index = index_with_torch(tmp_path / "index", pins()["torch"])
    done, installed = install_cpu_torch(empty_python, index)
    assert (done.returncode, installed) == (1, [])
    assert b"TORCH_INDEX=" in done.stderr

    done, installed = install_cpu_torch(empty_python, "")
    assert (done.returncode, installed) == (0, [])
