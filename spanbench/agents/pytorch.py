"""PyTorch, in inference mode."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from spanbench.agents.base import ModelRequest
from spanbench.agents.pytorch_layers import traced_layers
from spanbench.conf.choices import Dtype
from spanbench.conf.inputs import FLOAT_DTYPES
from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.models.calling import find_tensors
from spanbench.models.torch_module import (
    bind_torch_inputs,
    dtype_name,
    load_torch_model,
    weights_dtype,
)
from spanbench.tracer.recorder import Recorder


class PyTorchAgent:
    def __init__(self, request: ModelRequest) -> None:
        self._device = _choose_device(request.device)
        self.device = str(self._device)
        self._accelerator = None if self.device == "cpu" else getattr(torch, self._device.type)
        if self._accelerator:
            self._accelerator.set_device(self._device)
            self.gpu_name = self._accelerator.get_device_name(self._device)
        if request.dtype == Dtype.TF32 and self._device.type != "cuda":
            raise InputError("tf32 exists only on CUDA devices; use --dtype float32")

        self._model = load_torch_model(request.model)
        # After loading, in case the factory set any of these.
        _configure(request.threads, tf32=request.dtype == Dtype.TF32)
        asked = getattr(torch, request.dtype.replace("tf32", "float32")) if request.dtype else None
        if isinstance(self._model, torch.nn.Module):
            self._model.to(self._device, asked)
        self._float_dtype: torch.dtype | None = asked or weights_dtype(self._model)
        self.dtype = request.dtype or _found_dtype(self._float_dtype, request)
        self._call = bind_torch_inputs(self._model, request.model)

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self._accelerator:
            # The current device is per thread.
            self._accelerator.set_device(self._device)
        with torch.inference_mode():
            output = self._call(*[self._to_device(array) for array in inputs])
            tensors = find_tensors(output, torch.Tensor)
            if tensors and all(tensor.device != self._device for tensor in tensors):
                raise InputError(
                    f"the model was given inputs on {self.device} but answered on "
                    f"{tensors[0].device}; remove its own moves between devices, or change --device"
                )
            if self._accelerator:
                # Copying the outputs waits only for the current stream.
                self._accelerator.synchronize(self._device)
            return [_to_host(tensor) for tensor in tensors]

    def trace_layers(self, recorder: Recorder) -> AbstractContextManager[None]:
        return traced_layers(self._model, recorder)

    def _to_device(self, array: Array) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self._accelerator:
            tensor = tensor.to(self._device)
        if self._float_dtype not in (None, tensor.dtype) and tensor.is_floating_point():
            tensor = tensor.to(self._float_dtype)
        return tensor


def _to_host(tensor: torch.Tensor) -> Array:
    # NumPy has no bfloat16.
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _choose_device(asked: str) -> torch.device:
    if asked == "auto":
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = asked.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    count_devices: Callable[[], Any] = getattr(torch, kind).device_count
    if int(number or 0) >= (count := count_devices()):
        if getattr(torch.version, kind) is None:
            cause = f"this build of PyTorch ({torch.__version__}) has no {kind.upper()} support"
        else:
            cause = f"PyTorch finds {count} {kind.upper()} device{'' if count == 1 else 's'}"
        fix = f"{kind}:0" if count else "cpu"
        raise InputError(f"--device {asked}: {cause}; use --device {fix}")
    return torch.device(kind, int(number or 0))


def _configure(threads: int, tf32: bool) -> None:
    torch.set_num_threads(threads)
    # cuDNN uses TF32 unless told not to.
    torch.backends.cudnn.allow_tf32 = tf32
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    # ONNX Runtime also searches for its convolution algorithms; warm-up pays for both.
    torch.backends.cudnn.benchmark = True


def _found_dtype(weights: torch.dtype | None, request: ModelRequest) -> str | None:
    if weights is not None:
        return dtype_name(weights)
    return next((spec.dtype for spec in request.model.inputs if spec.dtype in FLOAT_DTYPES), None)
