import importlib.util

import pytest

from spanbench.tracer.gpu.driver import device_count


def need_cuda_on(backend, gpus=1):
    if not importlib.util.find_spec({"pytorch": "torch"}.get(backend, backend)):
        pytest.skip(f"{backend} is not installed")
    if backend == "onnxruntime" and importlib.import_module(backend).get_device() == "CPU":
        pytest.skip("ONNX Runtime is its CPU build")
    if gpus > 1 and device_count() < gpus:
        pytest.skip(f"it needs {gpus} GPUs")
