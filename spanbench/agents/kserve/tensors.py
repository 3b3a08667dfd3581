"""Tensors in the v2 protocol's requests and responses, as JSON or as bytes that follow it."""

import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from spanbench.conf.inputs import BFLOAT16, STRING
from spanbench.datasets.base import Array
from spanbench.models.input_arrays import array_dtype

HEADER_LENGTH = "Inference-Header-Content-Length"
DTYPES = {
    "BOOL": "bool",
    "BF16": BFLOAT16,
    "BYTES": STRING,
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": f"{kind.lower()}{bits}"
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")

Described = Sequence[tuple[str, str]]
"""The name and the protocol's datatype of each input."""


def json_request(inputs: Described, arrays: Sequence[Array]) -> tuple[bytes, dict[str, str]]:
    """Return a request's body and its headers."""
    tensors = [
        {"name": name, "shape": array.shape, "datatype": datatype, "data": _values(array, datatype)}
        for (name, datatype), array in zip(inputs, arrays, strict=True)
    ]
    body = orjson.dumps({"inputs": tensors}, option=orjson.OPT_SERIALIZE_NUMPY)
    return body, {"Content-Type": "application/json"}


def binary_request(inputs: Described, arrays: Sequence[Array]) -> tuple[bytes, dict[str, str]]:
    contents = [_bytes(array) for array in arrays]
    tensors = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": datatype,
            "parameters": {"binary_data_size": len(data)},
        }
        for (name, datatype), array, data in zip(inputs, arrays, contents, strict=True)
    ]
    header = orjson.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}})
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(header))}
    return b"".join([header, *contents]), headers


def read_outputs(body: bytes, header_length: int | None) -> dict[str, Array]:
    """Return a response's tensors by name. Raise `ValueError` if it does not hold them whole."""
    position = len(body) if header_length is None else header_length
    try:
        answer = orjson.loads(body[:position])
    except orjson.JSONDecodeError:
        # Python's servers write NaN as a bare word, which only this slower parser takes.
        answer = json.loads(body[:position])
    if not answer.get("outputs"):
        raise ValueError(answer.get("error") or "it has no outputs")
    outputs = {}
    for tensor in answer["outputs"]:
        dtype = array_dtype(DTYPES[tensor["datatype"]])
        if (size := (tensor.get("parameters") or {}).get("binary_data_size")) is None:
            array = np.array(tensor["data"], dtype)
        else:
            array = _from_bytes(memoryview(body)[position : position + size], dtype)
            position += size
        outputs[tensor["name"]] = array.reshape(tensor["shape"])
    return outputs


def _values(array: Array, datatype: str) -> Any:
    if datatype == "BYTES":
        return [each.decode() if isinstance(each, bytes) else each for each in array.flat]
    return array.astype(np.float32).ravel() if datatype in ("FP16", "BF16") else array.ravel()


def _bytes(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    encoded = [each if isinstance(each, bytes) else each.encode() for each in array.flat]
    return b"".join(_LENGTH.pack(len(each)) + each for each in encoded)


def _from_bytes(data: memoryview, dtype: np.dtype[Any]) -> Array:
    if not dtype.hasobject:
        return np.frombuffer(data, dtype)
    strings = []
    while data:
        end = _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "little")
        strings.append(bytes(data[_LENGTH.size : end]))
        data = data[end:]
    return np.array(strings, object)
