"""Which layer a node of ONNX Runtime's optimised graph came from."""

import ast
from contextlib import suppress

import onnx

from spanbench.tracer.operators import scopes_of

LAYERS_KEY = "spanbench.layers"
"""On each node of our own ONNX files: its layers' paths, outermost first, with slashes between."""
TORCH_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def torch_module_paths(name_scopes: str) -> list[str]:
    """From the PyTorch exporter's list, which starts at the model and ends with the operator."""
    with suppress(ValueError, SyntaxError, TypeError):
        return [str(path) for path in ast.literal_eval(name_scopes)[1:-1]]
    return []


class OnnxLayers:
    """Optimising drops the metadata, so it is found in the original by node and tensor names."""

    def __init__(self, original_path: str, optimized_path: str) -> None:
        self._by_node: dict[str, tuple[str, ...]] = {}
        self._by_tensor: dict[str, tuple[str, ...]] = {}
        for number, node in enumerate(_nodes(original_path)):
            scopes = _own_scopes(node)
            # ONNX Runtime's name for a node that has none.
            self._by_node[node.name or f"{node.op_type}_{number}"] = scopes
            self._by_tensor |= dict.fromkeys(node.output, scopes)
        self._optimized_outputs = {node.name: list(node.output) for node in _nodes(optimized_path)}

    def scopes(self, node: str) -> tuple[str, ...]:
        """A fused node gets the layer of one of its members."""
        for table, key in (
            (self._by_node, node),
            (self._by_tensor, node.removesuffix("_nchwc")),
            (self._by_node, node.rstrip("/").rpartition("/")[0]),
            (self._by_node, node.partition("/")[0]),
            *((self._by_tensor, tensor) for tensor in self._optimized_outputs.get(node, ())),
        ):
            if key in table:
                return table[key]
        return ()


def _nodes(path: str) -> list[onnx.NodeProto]:
    with suppress(OSError):
        return list(onnx.load(path, format="protobuf", load_external_data=False).graph.node)
    return []


def _own_scopes(node: onnx.NodeProto) -> tuple[str, ...]:
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    if LAYERS_KEY in metadata:
        return scopes_of(metadata[LAYERS_KEY].split("/"))
    if TORCH_SCOPES_KEY in metadata:
        return scopes_of(torch_module_paths(metadata[TORCH_SCOPES_KEY]))
    # Other exporters put the scopes in the name.
    return scopes_of(node.name.split("/")[:-1])
