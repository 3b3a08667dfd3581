"""Choose ONNX Runtime's execution providers, and open sessions that really use them."""

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from spanbench.agents.base import ModelRequest
from spanbench.agents.dtypes import allows_tf32
from spanbench.agents.onnxruntime.snippet import optimization_level
from spanbench.conf.choices import Dtype
from spanbench.conf.option_values import listed
from spanbench.conf.registry import install_command
from spanbench.datasets.base import Array
from spanbench.errors import DeviceUnavailableError, InputError, one_line, unknown_name
from spanbench.models.formats import cut_off_error

# The library reads this as it loads. Its API switch can come after the first event is sent.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

PROVIDER_SUFFIX = "ExecutionProvider"
CPU, CUDA, TENSORRT = "CPU", "CUDA", "Tensorrt"
# A provider is accepted only if its device is known, so that the result can name the device.
DEVICE_OF = {CPU: "cpu", "Dnnl": "cpu", "Xnnpack": "cpu", CUDA: "cuda", TENSORRT: "cuda"}
# These replace parts of the graph with compiled nodes, which ONNX Runtime cannot save.
_COMPILING_PROVIDERS = frozenset((TENSORRT, "Dnnl"))

_Session = TypeVar("_Session")


BatchSizeOf = Callable[[Sequence[Array]], int]


class ProviderError(InputError):
    """A provider other than the default CPU one cannot run the model."""


class SessionPool(Generic[_Session]):
    """Holds one session for each batch size, or a single session if `size_of` is None.

    The first batch size gets `first`. Each further size opens a session when it first comes.
    """

    def __init__(
        self, first: _Session, open_another: Callable[[], _Session], size_of: BatchSizeOf | None
    ) -> None:
        self.sessions = [first]
        self._open_another, self._size_of = open_another, size_of
        self._by_size: dict[int, _Session] = {}
        self._opening = threading.Lock()

    def for_batch(self, inputs: Sequence[Array]) -> _Session:
        if not self._size_of:
            return self.sessions[0]
        size = self._size_of(inputs)
        if size not in self._by_size:
            with self._opening:
                if size not in self._by_size:
                    if self._by_size:
                        self.sessions.append(self._open_another())
                    self._by_size[size] = self.sessions[-1]
        return self._by_size[size]


def choose_providers(request: ModelRequest) -> list[str]:
    """Return the providers' names in order of preference, without their common suffix."""
    kind = request.device.partition(":")[0]
    if kind != "cpu":
        # This loads the CUDA libraries that pip installed. It comes before the providers are
        # listed, because a build whose CUDA provider is a plug-in registers it only then.
        ort.preload_dlls()
    available = [name.removesuffix(PROVIDER_SUFFIX) for name in ort.get_available_providers()]
    if names := listed(request.options, "providers"):
        return _named_providers(names, available)
    if kind == "cpu" or (kind == "auto" and CUDA not in available):
        return [CPU]
    if kind == "xpu":
        raise DeviceUnavailableError(
            request.device, "ONNX Runtime does not support XPU devices; use --backend pytorch"
        )
    if CUDA not in available:
        raise DeviceUnavailableError(
            request.device,
            "this build of ONNX Runtime has no CUDA support; use --device cpu, or uninstall "
            f"onnxruntime and run: {install_command('onnxruntime-gpu')}",
        )
    return [CUDA]


def _named_providers(names: list[str], available: list[str]) -> list[str]:
    usable = {name.lower(): name for name in available if name in DEVICE_OF}
    keys = [name.lower().removesuffix(PROVIDER_SUFFIX.lower()) for name in names]
    for key in set(keys) - set(usable):
        raise InputError(f"--option providers: {unknown_name('provider', key, usable.values())}")
    chosen = [usable[key] for key in keys]
    if DEVICE_OF[chosen[0]] == "cpu" and any(DEVICE_OF[name] != "cpu" for name in chosen):
        raise InputError("--option providers: list the GPU's providers first")
    return chosen


def gpu_number(request: ModelRequest) -> int:
    return int(request.device.partition(":")[2] or 0)


def open_session(
    request: ModelRequest, providers: list[str], profile_prefix: Path | None = None
) -> Any:
    """Open a session on all of `providers`, or raise.

    With `profile_prefix`, the session profiles its runs. It also saves its optimised graph under
    that prefix with the suffix `.onnx`, unless a provider compiles the graph or the file is
    optimised already.
    """
    options = _session_options(request, providers, profile_prefix)
    dtype = request.dtype or request.model.dtype
    if DEVICE_OF[providers[0]] == "cuda" and not allows_tf32(dtype):
        # The TensorRT provider has no setting for TF32, and the CUDA provider ignores its own
        # when it finds no other plan for a convolution.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    settings = {
        # With use_tf32=0, convolutions avoid the tensor cores whatever their type is.
        CUDA: {"device_id": gpu_number(request), "use_tf32": int(allows_tf32(dtype))},
        TENSORRT: {"device_id": gpu_number(request), "trt_fp16_enable": dtype == Dtype.FLOAT16},
        "Xnnpack": {"intra_op_num_threads": request.threads},
    }
    try:
        session = ort.InferenceSession(
            request.model.path,
            options,
            [(name + PROVIDER_SUFFIX, settings.get(name, {})) for name in providers],
            # By default, an error here or in `run` moves the session to the CPU.
            enable_fallback=False,
        )
    except Exception as error:
        failed = f"ONNX Runtime cannot load {request.model.path}"
        if providers == [CPU]:
            raise InputError(f"{failed}: {one_line(error)}") from error
        raise ProviderError(f"{failed} on {providers[0]}: {one_line(error, 400)}") from error
    # If a provider's libraries are missing, ONNX Runtime only logs that and leaves it out.
    for name in providers:
        if name + PROVIDER_SUFFIX not in session.get_providers():
            raise ProviderError(f"ONNX Runtime could not start {name} (its reason is in the log)")
    return session


def quantization_tools() -> Any:
    """Import the quantizer here, where the library's telemetry is sure to be off."""
    from onnxruntime import quantization

    return quantization


def require_loadable(path: Path, what: str) -> None:
    """Have ONNX Runtime verify a file, and raise if it is not `what`."""
    try:
        ort.InferenceSession(str(path), providers=[CPU + PROVIDER_SUFFIX])
    except Exception as error:
        raise cut_off_error(path, what, one_line(error, 200)) from error


def _session_options(
    request: ModelRequest, providers: list[str], profile_prefix: Path | None
) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = request.threads
    options.graph_optimization_level = getattr(
        ort.GraphOptimizationLevel, optimization_level(request)
    )
    if providers != [CPU]:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
        if _COMPILING_PROVIDERS.isdisjoint(providers) and request.model.format != "ort":
            # The nodes that optimising adds are numbered differently in each session.
            options.optimized_model_filepath = str(profile_prefix.with_suffix(".onnx"))
    return options
