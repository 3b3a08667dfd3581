"""Find the layer that each node of ONNX Runtime's optimised graph came from."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import onnx

from spanbench.models.formats import file_format
from spanbench.tracer.fusion import GraphNode, main_member
from spanbench.tracer.operators import scopes_of

LAYERS_KEY = "spanbench.layers"
"""The metadata key under which our ONNX files list a node's layers, as in `a/a.b`."""
_TORCH_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_TORCH_RULE_KEY = "pkg.onnxscript.rewriter.rule_name"


def torch_module_paths(metadata: Mapping[str, str], inputs: Sequence[str]) -> list[str]:
    """Return the paths of the modules around a node that PyTorch's exporter wrote, outermost first.

    The exporter folds a batch norm into the convolution or product before it, and lists the result
    under the batch norm. The weight keeps its name, which gives the layer that does the work.
    """
    paths = []
    with suppress(ValueError, SyntaxError, TypeError):
        # The list starts with the whole model and ends with the operator.
        paths = [str(path) for path in ast.literal_eval(metadata.get(_TORCH_SCOPES_KEY, ""))[1:-1]]
    weight = inputs[1] if len(inputs) > 1 else ""
    if "FuseBatchNormInto" in metadata.get(_TORCH_RULE_KEY, "") and weight.endswith(".weight"):
        layer = weight.removesuffix(".weight")
        return [*(path for path in paths if layer.startswith(f"{path}.")), layer]
    return paths


class OnnxLayers:
    """Maps the nodes that ran to the layers of the original file.

    Optimising drops each node's metadata, so nodes are matched by their names and outputs. If no
    optimised graph was saved, they are matched by name alone.
    """

    def __init__(self, original: onnx.GraphProto, optimized: onnx.GraphProto | None) -> None:
        nodes = dict(named_nodes(original))
        self._scopes = {name: _own_scopes(node) for name, node in nodes.items()}
        self._producer = {tensor: name for name, node in nodes.items() for tensor in node.output}
        self._graph = {
            name: GraphNode(node.op_type, [self._producer.get(each, "") for each in node.input])
            for name, node in nodes.items()
        }
        ran = named_nodes(optimized) if optimized else ()
        self._outputs = {name: list(node.output) for name, node in ran}
        self._ran = set(map(self._original, self._outputs))

    def scopes(self, node: str, kind: str) -> tuple[str, ...]:
        return self._scopes.get(self.source(node, kind), ())

    def own_scopes(self, node: str) -> tuple[str, ...] | None:
        """Return the layers of the original node that has this name, or None if there is none."""
        return self._scopes.get(self._original(node))

    def source(self, node: str, kind: str) -> str:
        """Return the name of the original node that does most of this node's work."""
        return main_member(kind, self._original(node), self._graph, self._ran)

    def _original(self, node: str) -> str:
        """Return the original node's name, or for a fused node that of one of its members."""
        names = (
            node,
            # A node that is moved to another layout, as int8 convolutions are, gets this suffix.
            re.sub(r"_token_\d+$", "", node),
            self._producer.get(node.removesuffix("_nchwc")),
            node.rstrip("/").rpartition("/")[0],
            node.partition("/")[0],
            *map(self._producer.get, self._outputs.get(node, ())),
        )
        return next((name for name in names if name and name in self._graph), "")


def copy_layers(original: onnx.GraphProto, quantized: onnx.GraphProto) -> None:
    """Give each node of a quantized graph the layers of the node that it was made from.

    A node that only converts a tensor goes with the node that reads it, or else that wrote it.
    """
    layers, nodes = OnnxLayers(original, None), list(quantized.node)
    found = [layers.own_scopes(re.sub(r"_quant(_\w+)?$", "", node.name)) for node in nodes]
    of_reader: dict[str, tuple[str, ...]] = {}
    for number, node in reversed(list(enumerate(nodes))):
        if found[number] is None:
            found[number] = next(filter(None, map(of_reader.get, node.output)), None)
        if scopes := found[number]:
            of_reader |= dict.fromkeys(node.input, scopes)
    of_writer: dict[str, tuple[str, ...]] = {}
    for node, scopes in zip(nodes, found, strict=True):
        if scopes is None:
            scopes = next(filter(None, map(of_writer.get, node.input)), ())
        of_writer |= dict.fromkeys(node.output, scopes)
        del node.metadata_props[:]
        node.metadata_props.add(key=LAYERS_KEY, value="/".join(scopes))


def outline_of(graph: onnx.GraphProto) -> dict[str, tuple[object, ...]]:
    """Return each node's type, inputs, outputs and layers by its name, in types that JSON has."""
    return {
        name: (node.op_type, list(node.input), list(node.output), _own_scopes(node))
        for name, node in named_nodes(graph)
    }


def load_graph(path: Path) -> onnx.GraphProto:
    if file_format(path) == "ort":
        from spanbench.agents.onnxruntime.ort_format import graph_outline

        return graph_outline(path)
    return onnx.load(path, format="protobuf", load_external_data=False).graph


def named_nodes(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.NodeProto]]:
    """Yield the nodes of the loops and branches in a graph, and then its own, with their names."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from named_nodes(attribute.g)
    # ONNX Runtime names an unnamed node after its type and position, once constants are weights.
    kept = (node for node in graph.node if node.op_type != "Constant")
    yield from ((node.name or f"{node.op_type}_{at}", node) for at, node in enumerate(kept))


def _own_scopes(node: onnx.NodeProto) -> tuple[str, ...]:
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    if LAYERS_KEY in metadata:
        return scopes_of(metadata[LAYERS_KEY].split("/"))
    if _TORCH_SCOPES_KEY in metadata:
        return scopes_of(torch_module_paths(metadata, node.input))
    # Other exporters put the scopes in the name.
    return scopes_of(node.name.split("/")[:-1])
