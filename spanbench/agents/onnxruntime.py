"""ONNX Runtime, on its CPU or CUDA execution provider."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from spanbench.agents.base import ModelRequest
from spanbench.conf.choices import Dtype
from spanbench.conf.registry import install_command
from spanbench.datasets.base import Array
from spanbench.errors import InputError, one_line

# Read when the library loads; its API switch can come after the first event is sent.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
# ONNX Runtime keeps arithmetic on shapes on the CPU by design. These are never that.
_HEAVY_OPERATORS = ("Conv", "Gemm", "MatMul", "Attention", "Pool", "Norm", "LSTM", "GRU", "Einsum")


class OnnxRuntimeAgent:
    def __init__(self, request: ModelRequest) -> None:
        self.notes: list[str] = []
        self.device = _choose_device(request.device)
        self._session = _open_session(request, self.device)
        if self.device != "cpu" and (problem := self._placement_problem()):
            if request.device != "auto":
                raise InputError(f"--device {request.device}: {problem}; use --device cpu")
            self.notes.append(f"running on the CPU: {problem}")
            self.device = "cpu"
            self._session = _open_session(request, self.device)
        self.dtype = self._checked_dtype(request)
        self._input_names = [spec.name for spec in request.model.inputs]
        self._output_names = [
            output.name
            for output in self._session.get_outputs()
            if output.type.startswith("tensor")
        ]
        if not self._output_names:
            raise InputError(f"{request.model.path} has no tensor output to answer with")

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        # `run` returns host arrays, so the device has finished.
        outputs: list[Array] = self._session.run(
            self._output_names, dict(zip(self._input_names, inputs, strict=False))
        )
        return outputs

    def _placement_problem(self) -> str | None:
        if _CUDA not in self._session.get_providers():
            return f"ONNX Runtime could not start CUDA on {self.device} (its reason is in the log)"
        operators: dict[str, Counter[str]] = {_CPU: Counter(), _CUDA: Counter()}
        for part in self._session.get_provider_graph_assignment_info():
            counts = operators.setdefault(part.ep_name, Counter())
            counts.update(node.op_type for node in part.get_nodes())
        heavy = [name for name in operators[_CPU] if any(h in name for h in _HEAVY_OPERATORS)]
        if heavy or not operators[_CUDA]:
            return f"ONNX Runtime has no CUDA kernel for {', '.join(heavy or operators[_CPU])}"
        if operators[_CPU]:
            self.notes.append(
                f"ONNX Runtime runs {operators[_CPU].total()} nodes on the CPU "
                f"({', '.join(operators[_CPU])}) and {operators[_CUDA].total()} on the GPU"
            )
        return None

    def _checked_dtype(self, request: ModelRequest) -> str | None:
        stored, asked = request.model.dtype, request.dtype
        if asked and stored != asked.replace(Dtype.TF32, Dtype.FLOAT32):
            raise InputError(
                f"{request.model.path} is stored as {stored or 'integers'}, which --dtype cannot "
                f"change; drop --dtype, or export the model as {asked}"
            )
        if self.device == "cpu" and asked in (Dtype.TF32, Dtype.FLOAT16):
            raise InputError(
                f"on the CPU, ONNX Runtime computes {asked} as float32; "
                "use --device cuda, or drop --dtype"
            )
        if self.device == "cpu" and stored == Dtype.FLOAT16:
            self.notes.append("on the CPU, ONNX Runtime computes most float16 operators as float32")
        return asked or stored


def _choose_device(asked: str) -> str:
    has_cuda = _CUDA in ort.get_available_providers()
    kind, _, number = asked.partition(":")
    if kind == "cpu" or (kind == "auto" and not has_cuda):
        return "cpu"
    if kind == "xpu":
        raise InputError("the onnxruntime backend has no xpu; use --backend pytorch")
    if not has_cuda:
        raise InputError(
            f"--device {asked}: this build of ONNX Runtime has no CUDA support; use --device cpu, "
            f"or uninstall onnxruntime and run: {install_command('onnxruntime-gpu')}"
        )
    return f"cuda:{int(number or 0)}"


def _open_session(request: ModelRequest, device: str) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = request.threads
    providers: list[Any] = [_CPU]
    if device != "cpu":
        # Finds the CUDA libraries that pip installed.
        ort.preload_dlls()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        cuda_options = {
            "device_id": device.partition(":")[2],
            "use_tf32": int(request.dtype == Dtype.TF32),
        }
        providers.insert(0, (_CUDA, cuda_options))
    try:
        session = ort.InferenceSession(request.model.path, options, providers)
    except Exception as error:
        raise InputError(
            f"ONNX Runtime cannot load {request.model.path}: {one_line(error)}"
        ) from error
    # Or a CUDA error in `run` would move the session to the CPU, and carry on.
    session.disable_fallback()
    return session
