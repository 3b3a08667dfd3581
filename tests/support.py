import json
import os
import pty
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("spanbench"))
BACKENDS = ("pytorch", "onnxruntime", "tensorflow", "jax")
SCENARIOS = ("SingleStream", "MultiStream", "Server", "Offline")


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The one line that a failed command ends with."""
        (line,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert self.err.endswith(line + "\n")
        return line


def real_data(name):
    """A folder of the labelled samples and recordings that the project may not ship."""
    folder = Path(os.environ.get("SPANBENCH_TEST_DATA", "/nonexistent")) / name
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"SPANBENCH_TEST_DATA does not name a folder that holds {name}/")
    return folder


def mxnet_python():
    if not (python := Path(sys.prefix) / "mxnet/bin/python").exists():
        pytest.fail("MXNet's environment is missing; run `make mxnet`")
    return python


def register_backend(folder, name, target):
    """As if a package with this entry point were installed, once `folder` is on the path."""
    (plug_in := folder / "plug_in-0.dist-info").mkdir()
    (plug_in / "METADATA").write_text("Name: plug-in\nVersion: 0\n")
    (plug_in / "entry_points.txt").write_text(f"[spanbench.backends]\n{name} = {target}\n")


def full_except(cases, *kept):
    """Return the parameters, of which only those in `kept` run in `make test`."""
    assert set(kept) <= set(cases)
    return [case if case in kept else pytest.param(case, marks=pytest.mark.full) for case in cases]


def factory(name):
    return f"{ROOT / 'tests/factories.py'}:{name}"


def torch_factory(name):
    return f"{ROOT / 'tests/torch_factories.py'}:{name}"


def brief(scenario):
    """Settings for a run whose verdict does not depend on how busy the machine is."""
    server = {"qps": 1500, "max_latency_ms": 60_000} if scenario == "Server" else {}
    return {"scenario": scenario, "duration": 0.2} | server


def result_in(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def logged(folder, part="performance"):
    """LoadGen's detail log, read without the product's parser."""
    lines = (Path(folder) / part / "mlperf_log_detail.txt").read_text().splitlines()
    entries = [json.loads(line.removeprefix(":::MLLOG ")) for line in lines]
    values = {entry["key"]: entry["value"] for entry in entries}
    values["errors"] = [entry["value"] for entry in entries if entry["metadata"]["is_error"]]
    return values


def responses(folder, part="accuracy", dtype=np.float32):
    entries = json.loads((Path(folder) / part / "mlperf_log_accuracy.json").read_text())
    return [(e["qsl_idx"], np.frombuffer(bytes.fromhex(e["data"]), dtype)) for e in entries]


def log_every_response(folder):
    """A user.conf that makes LoadGen keep a performance pass's response bytes."""
    path = Path(folder) / "user.conf"
    path.write_text("*.*.accuracy_log_sampling_target = 1000000000\n")
    return path


def held_out_digits():
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return (pixels[::5] / 16).astype(np.float32), labels[::5]


def load_in_process(backend, artifact, **request):
    """On every core, because JAX's agent would otherwise confine the test process itself."""
    from spanbench.agents.base import ModelRequest
    from spanbench.harness.passes.system import load_agent

    defaults = {"device": "cpu", "workers": os.cpu_count()}
    return load_agent(backend, ModelRequest(artifact, **defaults | request))


def saved_outputs(folder):
    with np.load(Path(folder) / "outputs.npz") as file:
        return dict(file)


def compiling_factory(name):
    return f"{ROOT / 'tests/compiling_factories.py'}:{name}"


def shortest_run():
    """A user.conf for tests that need only the trace."""
    Path("user.conf").write_text("min_query_count = 1\nmin_duration = 0")
    return "user.conf"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def write_images(folder, count):
    """All different, in the two classes of the factory `redder_or_bluer`."""
    from PIL import Image

    for number in range(count):
        pixels = np.random.default_rng(number).integers(64, size=(32, 32, 3), dtype=np.uint8)
        name, channel = ("red", 0) if number % 2 else ("blue", 2)
        pixels[..., channel] += 128
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name / f"{number}.png")


def on_a_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "NO_COLOR": ""} | variables
    command = subprocess.Popen([COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    command.wait()
    return screen
