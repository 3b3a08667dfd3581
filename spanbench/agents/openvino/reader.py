"""Read the inputs and the precision of a model in OpenVINO's own format, IR."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from spanbench.agents.dtypes import commonest_dtype
from spanbench.agents.openvino.library import read_model
from spanbench.conf.inputs import STRING
from spanbench.errors import InputError
from spanbench.models.artifact import Artifact
from spanbench.models.quantization import INT8
from spanbench.models.signature import BatchedInput, with_signature

DTYPE_OF = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f64": "float64",
    "i8": INT8,
    "u8": INT8,
    "i4": "int4",
    "u4": "int4",
}
_INPUT_DTYPES = {"bf16": "bfloat16", "string": STRING}


def read_ir(unread: Artifact) -> Artifact:
    weights = Path(unread.path).with_suffix(".bin")
    if not weights.is_file():
        raise InputError(f"{unread.path} keeps its weights in {weights}; copy it beside the model")
    model = read_model(unread.path)
    artifact = with_signature(unread, list(map(_batched_input, model.inputs)), _stored_dtype(model))
    return replace(artifact, data_files=(str(weights),))


def port_name(port: Any) -> str:
    return str(port.any_name if port.names else port.node.friendly_name)


def is_quantized(model: Any) -> bool:
    return any(node.get_type_name() == "FakeQuantize" for node in model.get_ops())


def _batched_input(port: Any) -> BatchedInput:
    name, shape, kind = port_name(port), port.partial_shape, port.element_type
    dtype = _INPUT_DTYPES.get(kind.get_type_name()) or kind.to_dtype().name
    if shape.rank.is_dynamic:
        return BatchedInput(name, None, dtype)
    axes = (axis.get_length() if axis.is_static else f"{name}[{n}]" for n, axis in enumerate(shape))
    return BatchedInput(name, tuple(axes), dtype)


def _stored_dtype(model: Any) -> str | None:
    if is_quantized(model):
        return INT8
    constants = (node for node in model.get_ops() if node.get_type_name() == "Constant")
    return commonest_dtype(
        (DTYPE_OF[kind], math.prod(node.shape))
        for node in constants
        if (kind := node.get_element_type().get_type_name()) in DTYPE_OF
    )
