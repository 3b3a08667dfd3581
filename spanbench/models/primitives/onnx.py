"""Definitions written out as ONNX graphs. A tensor is its name; a node is named for its layer."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from spanbench.conf.inputs import FLOAT_DTYPES
from spanbench.datasets.base import Array
from spanbench.models.definitions import DEFINITIONS
from spanbench.models.primitives.base import BATCH_NORM_EPSILON, Layer, Primitives, Tensor

OPSET = 20
_IR_VERSION = 10


def build_graph(name: str, weights_path: str, dtype: str) -> onnx.ModelProto:
    """Floating-point inputs and outputs are float32 whatever `dtype` the graph computes in."""
    definition = DEFINITIONS[name]
    table = _OnnxPrimitives(weights_path, dtype)
    results = definition.build(table)(
        *(
            table.cast(spec.name, "float32", dtype) if spec.dtype in FLOAT_DTYPES else spec.name
            for spec in definition.inputs
        )
    )
    for result, output in zip(
        results if isinstance(results, tuple) else (results,), definition.outputs, strict=True
    ):
        table.nodes.append(
            helper.make_node("Identity", [table.cast(result, dtype, "float32")], [output], output)
        )
    graph = helper.make_graph(
        table.nodes,
        name,
        inputs=[
            helper.make_tensor_value_info(
                spec.name,
                _element_type(spec.dtype),
                ["batch", *(axis if isinstance(axis, int) else str(axis) for axis in spec.shape)],
            )
            for spec in definition.inputs
        ],
        outputs=[
            helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
            for output in definition.outputs
        ],
        initializer=table.constants,
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=_IR_VERSION
    )
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def _element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class _OnnxPrimitives(Primitives):
    def __init__(self, weights_path: str, dtype: str) -> None:
        super().__init__(weights_path)
        self._dtype = dtype
        self._path = ""
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def cast(self, x: str, source: str, target: str) -> str:
        return x if source == target else self._node("Cast", x, to=_element_type(target))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._node("Add", x, y)

    def block(self, path: str, forward: Layer) -> Layer:
        def scoped(*inputs: Tensor) -> Tensor:
            outer, self._path = self._path, path
            result = forward(*inputs)
            self._path = outer
            return result

        return scoped

    def linear(self, path: str) -> Layer:
        weight, bias = self.weights(path, "weight", "bias")
        return self.block(path, lambda x: self.add(self._node("MatMul", x, weight.T), bias))

    def conv(self, path: str, stride: int) -> Layer:
        (kernel,) = self.weights(path, "weight")
        return self._layer(
            path, "Conv", kernel, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4
        )

    def batch_norm(self, path: str) -> Layer:
        return self._layer(
            path, "BatchNormalization", *self.batch_norm_weights(path), epsilon=BATCH_NORM_EPSILON
        )

    def relu(self, path: str) -> Layer:
        return self._layer(path, "Relu")

    def max_pool(self, path: str) -> Layer:
        return self._layer(path, "MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def mean_pool(self, path: str) -> Layer:
        return self._layer(path, "GlobalAveragePool")

    def flatten(self, path: str) -> Layer:
        return self._layer(path, "Flatten")

    def _layer(self, path: str, operator: str, *weights: Array, **attributes: Any) -> Layer:
        return self.block(path, lambda x: self._node(operator, x, *weights, **attributes))

    def _node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        name = f"{self._path}/{operator}_{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def _constant(self, value: Array) -> str:
        name = f"{self._path}/constant_{len(self.constants)}"
        if value.dtype.kind == "f":
            value = value.astype(self._dtype)
        self.constants.append(numpy_helper.from_array(value, name))
        return name
