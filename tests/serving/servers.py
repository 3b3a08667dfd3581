"""Real inference servers on loopback. Each context manager yields the address of its server."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import requests

from spanbench.models.definitions.digits_mlp import trained_digits_weights
from tests.tracer.export.readers import eventually
from tests.tracer.export.receivers import free_ports

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def installed(name, make_target):
    if not (path := Path(sys.prefix) / name).exists():
        raise FileNotFoundError(f"{path} is missing; run `make {make_target}`")
    return path


@contextmanager
def _serving(command, port, ready_path):
    address = f"http://127.0.0.1:{port}"
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(map(str, command), env=environment, stdout=log, stderr=log) as server,
    ):

        def is_ready():
            assert server.poll() is None, Path(log.name).read_text()[-3000:]
            return requests.get(address + ready_path, timeout=5).ok

        try:
            eventually(is_ready)
            yield address
        finally:
            server.kill()


def llama_server(*flags, slots=2):
    """Serve SmolLM2 as the model `smol`, on one thread. The prefix cache is on, as by default."""
    (port,) = free_ports(1)
    command = [installed("llama/bin/llama-server", "servers"), "--offline", "--no-ui", "--metrics"]
    command += ["--model", installed("smollm2.gguf", "servers"), "--alias", "smol"]
    command += ["--host", "127.0.0.1", "--port", port, "--threads", 1]
    command += ["--parallel", slots, "--ctx-size", 1024 * slots, *flags]
    return _serving(command, port, "/health")


def kserve_digits(*zipkin_address):
    (port,) = free_ports(1)
    command = [installed("kserve/bin/python", "servers"), "-I"]
    command += [Path(__file__).with_name("kserve_digits.py"), trained_digits_weights(), port]
    return _serving([*command, *zipkin_address], port, "/v2/models/digits/ready")


def transformers_serve():
    (port,) = free_ports(1)
    command = [installed("transformers/bin/transformers", "test-full"), "serve", SMOLLM]
    command += ["--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"]
    return _serving(command, port, "/health")
