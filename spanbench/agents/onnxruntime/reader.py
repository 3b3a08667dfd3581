"""Read the inputs and the precision of an ONNX file."""

import math
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from spanbench.agents.dtypes import commonest_dtype
from spanbench.conf.inputs import STRING, Axis
from spanbench.errors import InputError
from spanbench.models.artifact import Artifact
from spanbench.models.formats import cut_off_error
from spanbench.models.quantization import INT8
from spanbench.models.signature import BatchedInput, with_signature

_WEIGHT_TYPES: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.DOUBLE: "float64",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "int8",
    TensorProto.INT4: "int4",
    TensorProto.UINT4: "int4",
    TensorProto.FLOAT8E4M3FN: "float8",
    TensorProto.FLOAT8E5M2: "float8",
}


def read_onnx(unread: Artifact) -> Artifact:
    return describe_graph(unread, _load_graph(Path(unread.path)))


def describe_graph(unread: Artifact, graph: onnx.GraphProto) -> Artifact:
    path = Path(unread.path)
    weights = {tensor.name for tensor in graph.initializer}
    found = [_batched_input(value) for value in graph.input if value.name not in weights]
    artifact = with_signature(unread, found, _stored_dtype(graph))
    return replace(artifact, data_files=tuple(map(str, _data_files(path, graph))))


def _batched_input(value: onnx.ValueInfoProto) -> BatchedInput:
    is_optional = value.type.HasField("optional_type")
    kind = value.type.optional_type.elem_type if is_optional else value.type
    if not kind.HasField("tensor_type"):
        return BatchedInput(
            value.name, None, str(kind.WhichOneof("value")).removesuffix("_type"), is_optional
        )
    tensor = kind.tensor_type
    shape: list[Axis] = [
        axis.dim_value if axis.dim_value > 0 else axis.dim_param or f"{value.name}[{number}]"
        for number, axis in enumerate(tensor.shape.dim)
    ]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return BatchedInput(
        value.name,
        tuple(shape) if tensor.HasField("shape") else None,
        STRING if tensor.elem_type == TensorProto.STRING else dtype,
        is_optional,
    )


def _stored_dtype(graph: onnx.GraphProto) -> str | None:
    """Return the type that most of the weights have, or int8 if products are quantized."""
    constants = [
        attribute.t
        for node in graph.node
        if node.op_type == "Constant"
        for attribute in node.attribute
    ]
    commonest = commonest_dtype(
        (_WEIGHT_TYPES[tensor.data_type], math.prod(tensor.dims))
        for tensor in [*graph.initializer, *constants]
        if tensor.data_type in _WEIGHT_TYPES
    )
    # Embedding tables stay in float32, and can outweigh all that is quantized.
    return INT8 if commonest == "float32" and is_quantized(graph) else commonest


def is_quantized(graph: onnx.GraphProto) -> bool:
    """Return whether some convolution or matrix product has 8-bit weights."""
    return any(is_narrow for _, is_narrow in _products(graph))


def notes_on_quantized(artifact: Artifact) -> list[str]:
    """Say so if a quantized model's convolutions, which are most of a CNN's work, are not."""
    products = _products(_load_graph(Path(artifact.path)))
    if left := sum("Conv" in kind and not is_narrow for kind, is_narrow in products):
        return [f"not all of the model is int8: {left:,} of its convolutions stay in float32"]
    return []


def _products(graph: onnx.GraphProto) -> list[tuple[str, bool]]:
    """Return the type of each convolution and matrix product, and whether its weights are 8-bit."""
    narrow = {each.name for each in graph.initializer if _WEIGHT_TYPES.get(each.data_type) == INT8}
    narrow |= {
        node.output[0]
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in narrow
    }
    return [
        (node.op_type, not narrow.isdisjoint(node.input))
        for node in graph.node
        if any(kind in node.op_type for kind in ("Conv", "MatMul", "Gemm"))
    ]


def external_data_files(path: Path) -> list[Path]:
    """Return the files in which an ONNX file says that its weights are. They may not exist."""
    return sorted(_external_bytes(path, _load_graph(path)))


def _load_graph(path: Path) -> onnx.GraphProto:
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except DecodeError:
        graph = onnx.GraphProto()
    if not graph.output:
        raise cut_off_error(path, "an ONNX model")
    return graph


def _external_bytes(path: Path, graph: onnx.GraphProto) -> dict[Path, int]:
    """Return the least size of each file that holds external weights."""
    needed_bytes: dict[Path, int] = {}
    for tensor in graph.initializer:
        if place := {entry.key: entry.value for entry in tensor.external_data}:
            file = path.parent / place["location"]
            end = int(place.get("offset", 0)) + int(place.get("length", 0))
            needed_bytes[file] = max(end, needed_bytes.get(file, 0))
    return needed_bytes


def _data_files(path: Path, graph: onnx.GraphProto) -> list[Path]:
    """Return the files that hold the graph's external weights, and check that they are whole."""
    needed_bytes = _external_bytes(path, graph)
    for file, size in needed_bytes.items():
        if not file.is_file() or file.stat().st_size < size:
            raise InputError(
                f"{path} keeps its weights in {file}, which is missing or cut off; "
                "copy it beside the model"
            )
    return sorted(needed_bytes)
