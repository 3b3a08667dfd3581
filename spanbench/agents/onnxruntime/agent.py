"""Run an ONNX model with ONNX Runtime, on the CPU or a CUDA device."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from spanbench.agents.base import ModelRequest, OperatorProfiler
from spanbench.agents.devices import device_name, heavy_operators
from spanbench.agents.onnxruntime.bfloat16 import run_with_bfloat16, uses_bfloat16
from spanbench.agents.onnxruntime.sessions import (
    CPU,
    CUDA,
    DEVICE_OF,
    PROVIDER_SUFFIX,
    TENSORRT,
    ProviderError,
    SessionPool,
    choose_providers,
    gpu_number,
    open_session,
)
from spanbench.agents.onnxruntime.snippet import optimization_level
from spanbench.conf.choices import Dtype, storage_dtype
from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.models.input_arrays import batch_size_of
from spanbench.models.quantization import INT8


class OnnxRuntimeAgent:
    """Runs a model in one session, or in one for each batch size where a new shape is costly.

    The CUDA provider keeps the plan of a convolution only for the latest shape, and TensorRT
    builds its engine again for a shape outside the range that it has seen.
    """

    def __init__(self, request: ModelRequest) -> None:
        self.notes: list[str] = []
        providers = choose_providers(request)
        try:
            self._session, operators = self._open_and_check(request, providers)
        except ProviderError as problem:
            if request.device != "auto" or "providers" in request.options:
                raise InputError(
                    f"{problem}; use --device cpu with the default providers"
                ) from problem
            self.notes.append(f"the model runs on the CPU, because {problem}")
            providers = [CPU]
            self._session, operators = self._open_and_check(request, providers)
        self.device = device_name(DEVICE_OF[providers[0]], gpu_number(request))
        self.dtype = self._checked_dtype(request)

        self._plans_convolutions = any("Conv" in name for name in operators[CUDA])
        self.compiles_per_shape = self._plans_convolutions or bool(operators[TENSORRT])
        self._planned_shapes: WeakKeyDictionary[Any, set[object]] = WeakKeyDictionary()
        self._compilations = 0
        self._open_session = partial(open_session, request, providers)
        self._size_of = (
            partial(batch_size_of, request.model.inputs) if self.compiles_per_shape else None
        )
        self._pool = SessionPool(self._session, self._open_session, self._size_of)

        self._model_path = request.model.path
        self._input_names = [spec.name for spec in request.model.inputs]
        self.output_names = [
            each.name for each in self._session.get_outputs() if each.type.startswith("tensor")
        ]
        if not self.output_names:
            raise InputError(f"{request.model.path} has no output that is a tensor")
        self._uses_bfloat16 = uses_bfloat16(self._session)

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._run(self._pool.for_batch(inputs), inputs)

    def compilations(self) -> int:
        """Return how many calls gave a session a shape for which it had no plan."""
        return self._compilations

    def operator_profiler(self, scratch: Path) -> OperatorProfiler:
        # It imports onnx, which a scored pass should not load.
        from spanbench.agents.onnxruntime.operators import OnnxRuntimeProfiler

        return OnnxRuntimeProfiler(
            self._open_session, self._run, self._size_of, self._model_path, scratch
        )

    def _run(self, session: Any, inputs: Sequence[Array]) -> Sequence[Array]:
        if self.compiles_per_shape:
            self._count_compilation(session, tuple(array.shape for array in inputs))
        feeds = dict(zip(self._input_names, inputs, strict=False))
        if self._uses_bfloat16:
            return run_with_bfloat16(session, self.output_names, feeds)
        # `run` returns host arrays, so the device has finished.
        outputs: list[Array] = session.run(self.output_names, feeds)
        return outputs

    def _count_compilation(self, session: Any, shapes: object) -> None:
        planned = self._planned_shapes.setdefault(session, set())
        if shapes not in planned:
            self._compilations += 1
            if self._plans_convolutions:
                planned.clear()
            planned.add(shapes)

    def _open_and_check(
        self, request: ModelRequest, providers: list[str]
    ) -> tuple[Any, dict[str, Counter[str]]]:
        """Open a session, and check that the first provider does the work.

        Return the session, and for each provider the count of its nodes by operator type.
        """
        session, first = open_session(request, providers), providers[0]
        operators: dict[str, Counter[str]] = defaultdict(Counter)
        if first == CPU:
            return session, operators
        for part in session.get_provider_graph_assignment_info():
            provider = part.ep_name.removesuffix(PROVIDER_SUFFIX)
            operators[provider].update(node.op_type for node in part.get_nodes())
        on_cpu = operators[CPU]
        heavy = heavy_operators(on_cpu)
        if not operators[first] or (heavy and DEVICE_OF[first] != "cpu"):
            unsupported = ", ".join(heavy or on_cpu) or "this model"
            raise ProviderError(f"ONNX Runtime has no {first} kernel for {unsupported}")
        if on_cpu:
            self.notes.append(
                f"ONNX Runtime runs {on_cpu.total()} nodes on the CPU ({', '.join(on_cpu)})"
            )
        return session, operators

    def _checked_dtype(self, request: ModelRequest) -> str | None:
        stored, asked = request.model.dtype, request.dtype
        if asked and stored != storage_dtype(asked):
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
        if stored == INT8 and optimization_level(request) in (
            "ORT_DISABLE_ALL",
            "ORT_ENABLE_BASIC",
        ):
            self.notes.append(
                "below --option optimization=extended, ONNX Runtime computes a statically "
                "quantized model's operators in float32"
            )
        return asked or stored
