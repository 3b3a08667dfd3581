"""Compile a model for the CPU, and call it from several threads."""

from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

from spanbench.agents.base import ModelRequest
from spanbench.agents.openvino.library import cause_of, ov, read_model
from spanbench.agents.openvino.properties import compile_properties
from spanbench.agents.openvino.reader import port_name
from spanbench.conf.inputs import BFLOAT16
from spanbench.datasets.base import Array
from spanbench.errors import InputError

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
        # The first call runs alone. OpenVINO's binding then builds its table of NumPy types, and
        # a second thread that waits for that table holds the interpreter lock, so both hang.
        self._held_back = [self.compiled.create_infer_request() for _ in range(request.workers)]
        self._idle.put(self._held_back.pop())
        self.last_request: Any = None

    def predict(self, inputs: Sequence[Array]) -> Sequence[Array]:
        feeds = dict(zip(self._places, inputs, strict=True))
        feeds.pop(None, None)
        self.last_request = request = self._idle.get()
        try:
            # The outputs are copies, because the request's next call reuses its buffers.
            return list(request.infer(feeds, share_inputs=True, share_outputs=False).to_tuple())
        finally:
            if self._held_back:
                others, self._held_back = self._held_back, []
                for other in others:
                    self._idle.put(other)
            self._idle.put(request)

    def nodes(self) -> dict[str, dict[str, str]]:
        """Return what OpenVINO says of each node of the graph that it runs, by the node's name."""
        return {
            node.friendly_name: {key: each.astype(str) for key, each in node.get_rt_info().items()}
            for node in self.compiled.get_runtime_model().get_ordered_ops()
        }
