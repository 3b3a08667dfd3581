"""The work that shows a device's peak FLOP/s and bandwidth through ONNX Runtime."""

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper

from spanbench.agents.base import Workload
from spanbench.agents.onnxruntime.sessions import CPU, CUDA, PROVIDER_SUFFIX
from spanbench.datasets.base import Array


class OnnxRuntimeProbe:
    def __init__(self, device: str, threads: int) -> None:
        self._kind, _, number = device.partition(":")
        self._number, self._threads = int(number or 0), threads
        if self._kind != "cpu":
            ort.preload_dlls()

    def product(self, side: int, dtype: str) -> Workload:
        right = np.ones((side, side), "float32" if dtype == "tf32" else dtype)
        # The CPU's fastest integer kernels take unsigned activations.
        left = right.astype(np.uint8) if (dtype, self._kind) == ("int8", "cpu") else right
        kind = "MatMulInteger" if dtype == "int8" else "MatMul"
        return self._one_node(kind, left, [right], tf32=dtype == "tf32"), 2 * side**3

    def streams(self, size_bytes: int) -> Sequence[Workload]:
        return [(self._one_node("Neg", np.ones(size_bytes // 8, np.float32), []), size_bytes)]

    def _one_node(
        self, kind: str, value: Array, weights: Sequence[Array], tf32: bool = False
    ) -> Callable[[], None]:
        """Return a call of a graph of one node, whose input and output stay on the device."""
        constants = [numpy_helper.from_array(each, f"w{at}") for at, each in enumerate(weights)]
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        graph = helper.make_graph(
            [helper.make_node(kind, ["x", *(each.name for each in constants)], ["y"])],
            "roof",
            [helper.make_tensor_value_info("x", element, value.shape)],
            [helper.make_empty_tensor_value_info("y")],
            constants,
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        options = ort.SessionOptions()
        options.intra_op_num_threads = self._threads
        # The idle threads of one session would take cores from the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        name, settings = CPU, {}
        if self._kind != "cpu":
            name, settings = CUDA, {"device_id": self._number, "use_tf32": int(tf32)}
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        providers = [(name + PROVIDER_SUFFIX, settings)]
        session = ort.InferenceSession(model.SerializeToString(), options, providers)
        binding = session.io_binding()
        on_device = ort.OrtValue.ortvalue_from_numpy(value, self._kind, self._number)
        binding.bind_output("y", self._kind, self._number)

        def call() -> None:
            binding.bind_ortvalue_input("x", on_device)
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return call
