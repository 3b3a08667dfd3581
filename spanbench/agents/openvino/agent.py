"""Run an ONNX or IR model with OpenVINO, on the CPU."""

from collections import Counter
from functools import partial
from pathlib import Path

from spanbench.agents.base import ModelRequest, OperatorProfiler
from spanbench.agents.devices import require_cpu, require_cuda_for_tf32
from spanbench.agents.openvino.compiled import PRODUCTS, CompiledModel
from spanbench.agents.openvino.properties import PRECISIONS
from spanbench.agents.openvino.reader import DTYPE_OF, port_name
from spanbench.conf.choices import Dtype
from spanbench.errors import InputError
from spanbench.models.quantization import INT8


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
