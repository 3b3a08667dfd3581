"""Find the layer that each node of OpenVINO's compiled graph came from."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from spanbench.agents.onnxruntime.layers import load_graph, outline_of
from spanbench.agents.openvino.library import read_model
from spanbench.models.artifact import Artifact
from spanbench.tracer.fusion import GraphNode, main_member
from spanbench.tracer.operators import scopes_of

OUTLINE_KEY = "spanbench_outline"
"""An IR file that was made from ONNX keeps that graph's outline under this key."""

Outline = Mapping[str, Sequence[Any]]
"""Each original node's type, inputs, outputs and layers, by its name."""


def read_outline(artifact: Artifact) -> Outline:
    if artifact.format == "onnx":
        return outline_of(load_graph(Path(artifact.path)))
    model = read_model(artifact.path)
    if model.has_rt_info(OUTLINE_KEY):
        stored: Outline = json.loads(model.get_rt_info(OUTLINE_KEY).astype(str))
        return stored
    return {
        node.friendly_name: (
            node.get_type_name(),
            [each.node.friendly_name for each in node.input_values()],
            [node.friendly_name],
            scopes_of(node.friendly_name.removeprefix("__module.").split("/")[:-1]),
        )
        for node in model.get_ops()
    }


def scopes_by_node(
    outline: Outline, nodes: Mapping[str, Mapping[str, str]]
) -> dict[str, tuple[str, ...]]:
    """Return the layers of each compiled node, from the original nodes that it was made of."""
    producer = {tensor: name for name, (_, _, outputs, _) in outline.items() for tensor in outputs}
    graph = {
        name: GraphNode(kind, [producer.get(tensor, "") for tensor in inputs])
        for name, (kind, inputs, _, _) in outline.items()
    }

    def original(members: str) -> str:
        for member in members.split(","):
            # A node can take its output's name, and a new node gets a suffix after a slash.
            while member and member not in graph and member not in producer:
                member = member.rpartition("/")[0]
            if member:
                return member if member in graph else producer[member]
        return ""

    first = {name: original(node["originalLayersNames"]) for name, node in nodes.items()}
    ran = {first[name] for name, node in nodes.items() if node["execTimeMcs"] != "not_executed"}
    scopes = {}
    for name, node in nodes.items():
        kind = node["layerType"].replace("FullyConnected", "MatMul")
        main = main_member(kind, first[name], graph, ran)
        scopes[name] = tuple(outline[main][3]) if main else ()
    return scopes
