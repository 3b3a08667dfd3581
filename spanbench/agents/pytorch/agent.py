"""The agent that runs a PyTorch model in inference mode."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from spanbench.agents.base import LevelUnavailableError, ModelRequest
from spanbench.agents.devices import choose_device, device_name, require_cuda_for_tf32
from spanbench.agents.dtypes import reported_dtype
from spanbench.agents.pytorch import compiling
from spanbench.agents.pytorch.generation import Generator
from spanbench.agents.pytorch.layers import traced_layers
from spanbench.agents.pytorch.module import bind_torch_inputs, load_torch_model, weights_dtype
from spanbench.agents.pytorch.operators import KinetoProfiler, recording_record_functions
from spanbench.agents.pytorch.options import CUDA_GRAPH_MODES, compile_mode
from spanbench.agents.pytorch.precision import product_dtype
from spanbench.agents.pytorch.tensors import from_host, to_host
from spanbench.conf.choices import Dtype, storage_dtype
from spanbench.conf.option_values import one_of, switch
from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.models.calling import find_tensors, tensor_names
from spanbench.tracer.recorder import Recorder
from spanbench.tracer.regions import hooks

if TYPE_CHECKING:
    from spanbench.agents.gradients import GradientJob
    from spanbench.store.gradients import Gradients


class PyTorchAgent:
    output_names: list[str] | None = None

    def __init__(self, request: ModelRequest) -> None:
        artifact, options = request.model, request.options
        kind, number = choose_device(request.device, f"PyTorch {torch.__version__}", _device_count)
        require_cuda_for_tf32(request.dtype, kind)
        self.device = device_name(kind, number)
        self._device = torch.device(self.device)
        self._accelerator = None if kind == "cpu" else getattr(torch, kind)
        if self._accelerator:
            self._accelerator.set_device(self._device)
            self.gpu_name = self._accelerator.get_device_name(self._device)
            if kind == "xpu":
                self.gpu_driver = torch.xpu.get_device_properties(self._device).driver_version
        self._compile_mode = mode = compile_mode(options)
        self._channels_last = switch(options, "channels_last")
        self._kernel_source = one_of(options, "kernel_source", ("kineto", "cupti"), "kineto")
        if self._kernel_source == "cupti" and kind != "cuda":
            raise InputError(
                f"--option kernel_source=cupti needs a CUDA device, not {self.device}; "
                "drop the option"
            )
        self._workers = request.workers
        self._may_share_cuda_graphs = kind == "cuda" and request.workers > 1
        if self._may_share_cuda_graphs and mode in CUDA_GRAPH_MODES:
            raise compiling.shared_cuda_graphs_error(request.workers)

        hooks.is_compiling = torch.compiler.is_compiling
        self._model = load_torch_model(artifact, self._device)
        # This comes after loading, so that it overrules whatever a factory has set.
        _configure(request.threads, tf32=request.dtype == Dtype.TF32)
        # An exported graph fixes the types of its weights and of its inputs.
        converts = artifact.format != "pt2"
        asked = storage_dtype(request.dtype) if converts else None
        if isinstance(self._model, torch.nn.Module):
            if asked:
                self._model.to(getattr(torch, asked))
            if self._channels_last:
                self._model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        found = asked or weights_dtype(self._model)
        self._input_dtype: torch.dtype | None = (
            getattr(torch, found) if found and converts else None
        )
        # With no weights to look at, as for a plain function, the type is unknown.
        self.dtype = reported_dtype(request.dtype, found)

        self.compiles_per_shape = bool(self._compile_mode) or hasattr(self._model, "_orig_mod")
        if self.compiles_per_shape:
            compiling.allow_many_shapes()
        self._generator = None
        if artifact.generation is None:
            compiled = compiling.compile_model(self._model, mode) if mode else None
            self._call = bind_torch_inputs(self._model, artifact, compiled)
        elif self.compiles_per_shape:
            raise InputError("generation would compile at every step; drop --option compile")
        else:
            self._generator = Generator(
                self._model, artifact.generation, self._device, artifact.tokenizer
            )
            self.notes = self._generator.notes
            self.min_new_tokens = self._generator.min_new_tokens
            self.end_token_ids = self._generator.end_ids.tolist()

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self._accelerator:
            # Each thread has its own current device.
            self._accelerator.set_device(self._device)
        with torch.inference_mode():
            if self._generator:
                return self._generator.generate(inputs)
            output = self._call(*[self._to_device(array) for array in inputs])
            if self._may_share_cuda_graphs:
                self._refuse_shared_cuda_graphs()
            if self.output_names is None:
                self.output_names = tensor_names(output, torch.Tensor)
            tensors = find_tensors(output, torch.Tensor)
            if tensors and all(tensor.device != self._device for tensor in tensors):
                raise InputError(
                    f"the model was given inputs on {self.device} but answered on "
                    f"{tensors[0].device}; remove its own moves between devices, or change --device"
                )
            if self._accelerator:
                # The model may use other streams, and copying the outputs waits only for this one.
                self._accelerator.synchronize(self._device)
            return [to_host(tensor) for tensor in tensors]

    def observed_dtype(self, inputs: Sequence[Array]) -> str | None:
        # Watching a compiled model would run it eagerly, or compile it again.
        return None if self.compiles_per_shape else product_dtype(lambda: self.predict(inputs))

    def compilations(self) -> int:
        return compiling.compilation_count()

    def trace_layers(self, recorder: Recorder) -> AbstractContextManager[None]:
        if self._compile_mode:
            raise LevelUnavailableError("a compiled model does not call its layers")
        return traced_layers(self._model, recorder)

    def trace_regions(self, recorder: Recorder) -> AbstractContextManager[None]:
        # A compiled graph keeps no regions, and swapping their methods would recompile it.
        return nullcontext() if self.compiles_per_shape else recording_record_functions(recorder)

    def operator_profiler(self, scratch: Path) -> KinetoProfiler:
        if self._kernel_source == "cupti":
            # Kineto takes over CUPTI's callbacks even when it records only the host's events.
            raise LevelUnavailableError("--option kernel_source=cupti turns PyTorch's profiler off")
        return KinetoProfiler(self.predict, compiled=self.compiles_per_shape)

    def time_gradients(self, inputs: Sequence[Array], job: "GradientJob") -> "Gradients":
        from spanbench.agents.pytorch.gradients import time_gradients

        if self._generator:
            raise InputError("--backward: generation has no gradients; give hf:ORG/NAME instead")
        if self.compiles_per_shape:
            raise InputError("--backward: a compiled graph hides its layers; do not compile it")
        return time_gradients(self._model, self._call, list(map(self._to_device, inputs)), job)

    def _refuse_shared_cuda_graphs(self) -> None:
        """Catch the CUDA graphs of a model that compiles itself, which show only once it runs."""
        if compiling.has_run_cuda_graphs(self._device.index):
            raise compiling.shared_cuda_graphs_error(self._workers)
        self._may_share_cuda_graphs = False

    def _to_device(self, array: Array) -> torch.Tensor:
        tensor = from_host(array)
        if self._accelerator:
            tensor = tensor.to(self._device)
        if self._input_dtype not in (None, tensor.dtype) and tensor.is_floating_point():
            tensor = tensor.to(self._input_dtype)
        if self._channels_last and array.ndim == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return tensor


def _device_count(kind: str) -> int:
    return int(getattr(torch, kind).device_count()) if getattr(torch, kind).is_available() else 0


def _configure(threads: int, tf32: bool) -> None:
    torch.set_num_threads(threads)
    # cuDNN uses TF32 unless told not to.
    torch.backends.cudnn.allow_tf32 = tf32
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    # ONNX Runtime searches for the fastest convolution algorithms, so for a fair comparison
    # PyTorch does too. The search happens during warm-up.
    torch.backends.cudnn.benchmark = True
