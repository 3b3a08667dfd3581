"""Run an ONNX or IR model with OpenVINO, on the CPU."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from spanbench.agents.base import ModelRequest, OperatorProfiler
from spanbench.agents.devices import require_cpu, require_cuda_for_tf32
from spanbench.agents.openvino.library import cause_of, ov, read_model
from spanbench.agents.openvino.properties import PRECISIONS, compile_properties
from spanbench.agents.openvino.reader import DTYPE_OF, port_name
from spanbench.conf.choices import Dtype
from spanbench.conf.inputs import BFLOAT16
from spanbench.datasets.base import Array
from spanbench.errors import InputError
from spanbench.models.quantization import INT8

PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
"""The types of the compiled graph's nodes that multiply by weights."""


class CompiledModel:
    """A compiled model with an infer request for each worker, as a request serves one thread."""

    def __init__(self, request: ModelRequest, profiles: bool = False) -> None:
        model = read_model(path := request.model.path)
        if any(port.element_type == ov.Type.bf16 for port in (*model.inputs, *model.outputs)):
            raise InputError(f"{path} takes or gives {BFLOAT16}; export it with float32 for both")
        properties = compile_properties(request) | {"PERF_COUNT": profiles}
        try:
            self.compiled = ov.Core().compile_model(model, "CPU", properties)
        except RuntimeError as error:
            raise InputError(f"OpenVINO cannot compile {path}: {cause_of(error)}") from error
        places = {
            name: place
            for place, port in enumerate(model.inputs)
            for name in (port_name(port), *port.names)
        }
        # OpenVINO may drop an input that the graph never reads.
        self._places = [places.get(spec.name) for spec in request.model.inputs]
        self._idle = SimpleQueue[Any]()
        for _ in range(request.workers):
            self._idle.put(self.compiled.create_infer_request())
        self.last_request: Any = None

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        feeds = dict(zip(self._places, inputs, strict=True))
        feeds.pop(None, None)
        self.last_request = request = self._idle.get()
        try:
            # The outputs are copies, because the request's next call reuses its buffers.
            return list(request.infer(feeds, share_inputs=True, share_outputs=False).to_tuple())
        finally:
            self._idle.put(request)

    def nodes(self) -> dict[str, dict[str, str]]:
        """Return what OpenVINO says of each node of the graph that it runs, by the node's name."""
        return {
            node.friendly_name: {key: each.astype(str) for key, each in node.get_rt_info().items()}
            for node in self.compiled.get_runtime_model().get_ordered_ops()
        }


class OpenVinoAgent:
    device = "cpu"

    def __init__(self, request: ModelRequest) -> None:
        require_cpu(request.device, "openvino")
        require_cuda_for_tf32(request.dtype, "cpu")
        if request.dtype not in (None, *PRECISIONS):
            raise InputError(f"OpenVINO does not compute in {request.dtype}; drop --dtype")
        self._request, self._model = request, CompiledModel(request)
        self.predict = self._model.predict
        self.notes: list[str] = []
        self.dtype = self._checked_dtype()
        self.output_names = list(map(port_name, self._model.compiled.outputs))
        self._check_threads()

    def operator_profiler(self, scratch: Path) -> OperatorProfiler:
        # It imports onnx, which a scored pass should not load.
        from spanbench.agents.openvino.operators import OpenVinoProfiler

        return OpenVinoProfiler(partial(CompiledModel, self._request, True), self._request.model)

    def _checked_dtype(self) -> str:
        """Return the type that the compiled graph multiplies in, which a hint does not settle."""
        asked, stored = self._request.dtype or Dtype.FLOAT32.value, self._request.model.dtype
        hint = self._model.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        # A node's own `runtimePrecision` can be that of weights which are widened as they are read.
        products = Counter(
            DTYPE_OF.get(node.input_value(0).element_type.get_type_name())
            for node in self._model.compiled.get_runtime_model().get_ops()
            if node.get_rt_info()["layerType"].astype(str) in PRODUCTS
        )
        del products[None]
        computed = max(products, key=products.__getitem__, default=None) or DTYPE_OF[hint]
        if stored in (INT8, "int4", "float8"):
            if not products[INT8]:
                self.notes.append(f"OpenVINO widens this model's {stored} weights to {computed}")
            return stored
        if computed != asked:
            raise InputError(
                f"on this CPU, OpenVINO computes this model in {computed} when asked for {asked}; "
                f"use --dtype {computed}, or another --backend"
            )
        if stored not in (None, Dtype.FLOAT32, computed):
            self.notes.append(f"the model is stored as {stored}, and computed in {computed}")
        return computed

    def _check_threads(self) -> None:
        request, read = self._request, self._model.compiled.get_property
        threads, streams = int(read("INFERENCE_NUM_THREADS")), int(read("NUM_STREAMS"))
        if (threads, streams) != (request.threads * request.workers, request.workers):
            self.notes.append(
                f"OpenVINO uses {threads} threads in all and runs {streams} batches at once, "
                "because it takes no more threads than there are cores"
            )
