"""Whose time a fused operator is.

ONNX Runtime and TensorFlow name a convolution that has absorbed its batch norm and activation
after the last of them. Taken at its word, the slowest layer would be a ReLU, or no layer at all.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

_PRODUCTS = ("Conv", "Gemm", "MatMul")
_MOST_MEMBERS = 16


class GraphNode(NamedTuple):
    """Of the graph as it was before optimising."""

    kind: str
    producers: list[str]


def main_member(kind: str, name: str, graph: Mapping[str, GraphNode], ran: Container[str]) -> str:
    """The nearest product that feeds `name` through nodes that did not run on their own."""
    members = [name] if name in graph and _is_product(kind) else []
    for member in members:
        if _is_product(graph[member].kind):
            return member
        if len(members) < _MOST_MEMBERS:
            producers = graph[member].producers
            members += [p for p in producers if p in graph and p not in ran and p not in members]
    return name


def _is_product(kind: str) -> bool:
    return any(product in kind for product in _PRODUCTS) and "Convert" not in kind
