import json
import os
import subprocess

import pytest

from spanbench.models.factory import call_factory
from tests.browser import chromium, open_page  # noqa: F401
from tests.support import COMMAND, Finished, real_data

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """New for each test session, and shared by its workers."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent
    os.environ["SPANBENCH_CACHE"] = str(base / "cache")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_graph_scope_left_over(monkeypatch):
    """A TensorFlow or JAX agent takes its process's blocks for good, and some tests load one."""
    monkeypatch.setattr("spanbench.tracer.regions.hooks.graph_scope", None)


@pytest.fixture(autouse=True)
def no_model_left_over():
    """A process calls each factory once, and an agent converts that model in place."""
    call_factory.cache_clear()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def imagenet_dir():
    return real_data("imagenet")


@pytest.fixture
def cli():
    """Runs the installed command, and holds it to the promise of no traceback."""

    def run(*arguments):
        done = subprocess.run(
            [COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False
        )
        assert "Traceback" not in done.stderr, done.stderr
        return Finished(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """What the spying models of `tests/factories.py` saw in the latest child."""
    path = tmp_path / "calls.jsonl"
    monkeypatch.setenv("SPY_LOG", str(path))

    def read():
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        return [row for row in rows if row["pid"] == rows[-1]["pid"]]

    return read
