"""Count the FLOPs and bytes of the nodes that ONNX Runtime ran, which its profiler does not."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx

from spanbench.agents.onnxruntime.layers import named_nodes
from spanbench.agents.operator_costs import (
    FREE,
    Cost,
    Tensor,
    convolution_cost,
    cost_attributes,
    einsum_cost,
    matmul_cost,
    total_bytes,
)
from spanbench.tracer.recording import Attributes

_DTYPES = {"float": "float32", "double": "float64", "mlfloat16": "float16"}
_BLOCKED_DOMAIN = "com.microsoft.nchwc"
_CONVOLUTION = re.compile(r"(Nhwc)?(Fused)?Conv(Transpose)?|ConvInteger|QLinearConv")
_MATMUL = re.compile(
    r"(Fused|Q)?Gemm|(Fused|Transpose|QLinear|DynamicQuantize)?MatMul|MatMulInteger(ToFloat)?"
)
_RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")
_INTEGER_PRODUCT = re.compile(r"Q[A-Z]|Integer|DynamicQuantize")
_NO_WORK = re.compile(r"Reshape|Flatten|Squeeze|Unsqueeze|Identity|Dropout|Shape|Size|Loop|If|Scan")
_SELECTS = re.compile(r"Gather(Elements|ND)?|Slice")
_STREAMS = re.compile(
    r"(QLinear)?(Add|Mul|Concat|Sigmoid|LeakyRelu|Softmax|Where)|Sub|Div|Pow|Mod|Neg|Abs|Sum|Mean"
    r"|Max|Min|Sqrt|Reciprocal|Exp|Log|Erf|Sin|Cos|Tanh|Floor|Ceil|Round|Sign|Clip|Not|And|Or|Xor"
    r"|Equal|(Less|Greater)(OrEqual)?|IsNaN|IsInf|P?Relu|[CS]?[Ee]lu|\w*Gelu|Hard(Sigmoid|Swish)"
    r"|Softplus|Mish|LogSoftmax|(?!Embed)\w*Normalization|(Skip)?GroupNorm|\w*(Max|Average)Pool"
    r"|Reduce\w+|Arg(Max|Min)|CumSum|Cast|Transpose|Reorder(In|Out)put|Split|Pad|Tile|Expand|Trilu"
    r"|Resize|Upsample|DepthToSpace|SpaceToDepth|ConstantOfShape|Range|Memcpy\w+"
    r"|(Dynamic)?QuantizeLinear|DequantizeLinear"
)
_NOTHING = Tensor((0,), "")


class OnnxCosts:
    """Works out each node's cost once for each set of shapes.

    `source` names the node of the original graph that an optimised node came from.
    """

    def __init__(
        self, original: onnx.GraphProto, ran: onnx.GraphProto, source: Callable[[str, str], str]
    ) -> None:
        self._original_nodes, self._source = dict(named_nodes(original)), source
        self._original_weights, self._weights = dict(_constants(original)), dict(_constants(ran))
        nodes = [node for _, node in named_nodes(ran)]
        # An unnamed node goes by its position in the original graph, so it is found by its output.
        unnamed = {tuple(node.output): node for node in nodes if not node.name}
        self._nodes = {
            name: unnamed.get(tuple(node.output), node)
            for name, node in self._original_nodes.items()
        } | {node.name: node for node in nodes if node.name}
        self._known: dict[tuple[str, str], Attributes] = {}

    def of(self, name: str, details: dict[str, Any]) -> Attributes:
        """Return the attributes for the `args` of one of the profile's events."""
        shapes = [details.get(f"{side}_type_shape", ()) for side in ("input", "output")]
        if (key := (name, str(shapes))) not in self._known:
            try:
                cost = self._cost(name, details["op_name"], *map(_tensors, shapes))
            except (IndexError, ValueError, ZeroDivisionError):
                # The shape of an operand is in neither the profile nor the graph.
                cost = None
            self._known[key] = cost_attributes(cost)
        return self._known[key]

    def _cost(
        self, name: str, kind: str, listed: list[Tensor], outputs: list[Tensor]
    ) -> Cost | None:
        if _NO_WORK.fullmatch(kind):
            return FREE
        if _SELECTS.fullmatch(kind):
            return Cost(2 * total_bytes(outputs))
        node = self._nodes.get(name)
        inputs = self._inputs(node, listed) if node else listed
        moved_bytes = total_bytes([*inputs, *outputs])
        if _STREAMS.fullmatch(kind):
            return Cost(moved_bytes)
        if node is None or node.op_type != kind:
            return None
        if _CONVOLUTION.fullmatch(kind):
            cost = self._convolution(name, inputs, outputs[0], moved_bytes)
        else:
            cost = _product(node, inputs, outputs[0], moved_bytes)
        return replace(cost, dtype="int8") if cost and _INTEGER_PRODUCT.search(kind) else cost

    def _inputs(self, node: onnx.NodeProto, listed: list[Tensor]) -> list[Tensor]:
        """Return a tensor for each input. The profile leaves out the weights that were packed."""
        unread = listed[::-1]
        variables = sum(bool(name) and name not in self._weights for name in node.input)
        inputs = []
        for name in node.input:
            if weight := self._weights.get(name):
                if len(unread) > variables and unread[-1] == weight:
                    unread.pop()
                inputs.append(weight)
            else:
                inputs.append(unread.pop() if name else _NOTHING)
                variables -= bool(name)
        return inputs

    def _convolution(
        self, name: str, inputs: Sequence[Tensor], output: Tensor, moved_bytes: int
    ) -> Cost | None:
        node = self._nodes[name]
        image, weight = inputs[0], inputs[3 if node.op_type == "QLinearConv" else 1]
        window = math.prod(_setting(node, "kernel_shape") or weight.shape[2:])
        if node.op_type.endswith("Transpose"):
            return convolution_cost(moved_bytes, weight, image.size // weight.shape[0], window)
        positions = output.size // weight.shape[0]
        # A stride that is longer than the window skips part of the input.
        needed = (positions, weight.size // weight.shape[0], _setting(node, "group") or 1)
        moved_bytes -= max(0, image.nbytes - Tensor(needed, image.dtype).nbytes)
        cost = convolution_cost(moved_bytes, weight, positions, window)
        if node.domain != _BLOCKED_DOMAIN:
            return cost
        # The blocked layout pads the channels with zeros, which are not the model's work.
        source = self._original_nodes.get(self._source(name, node.op_type))
        if name.endswith(("_bn_nchwc", "_mul_nchwc")) or (source and "Conv" not in source.op_type):
            # This is a batch norm or a scaling, which runs as a convolution.
            return Cost(moved_bytes)
        own = self._original_weights.get(source.input[1]) if source else None
        if own and own.shape[2:] == weight.shape[2:] and own.size <= weight.size:
            return replace(cost, flops=2 * positions * own.size)
        return cost


def _product(
    node: onnx.NodeProto, inputs: Sequence[Tensor], output: Tensor, moved_bytes: int
) -> Cost | None:
    kind, first = node.op_type, inputs[0]
    if _MATMUL.fullmatch(kind):
        right = inputs[3 if kind.startswith("Q") else 1]
        if _setting(node, "transBatchA"):
            first = first._replace(shape=(*first.shape[1:-1], first.shape[0], first.shape[-1]))
        return matmul_cost(moved_bytes, first, right, output)
    if kind == "MatMulNBits":
        return Cost(moved_bytes, 2 * output.size * first.shape[-1], first.dtype, inputs[1].nbytes)
    if kind == "Einsum":
        return einsum_cost(moved_bytes, _setting(node, "equation").decode(), inputs)
    if kind in _RECURRENT:
        flops = 2 * math.prod(first.shape[:2]) * (inputs[1].size + inputs[2].size)
        return Cost(moved_bytes, flops, first.dtype, total_bytes(inputs[1:3]))
    if kind == "Attention" and node.domain and not any(each.size for each in inputs[4:5]):
        # This projects its input to queries, keys and values. The fifth input is a cache.
        rows, length, weight = math.prod(first.shape[:2]), first.shape[1], inputs[1]
        widths = (weight.shape[1] + output.shape[-1]) // 2
        flops = 2 * rows * (weight.size + length * widths)
        return Cost(moved_bytes, flops, first.dtype, weight.nbytes)
    return None


def _setting(node: onnx.NodeProto, name: str) -> Any:
    found = (onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, None)


def _tensor(shape: Sequence[int], dtype: str) -> Tensor:
    return Tensor(tuple(shape), _DTYPES.get(dtype.lower(), dtype.lower().removesuffix("_t")))


def _tensors(typed_shapes: Sequence[dict[str, list[int]]]) -> list[Tensor]:
    return [_tensor(shape, dtype) for each in typed_shapes for dtype, shape in each.items()]


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of a graph and of its loops and branches, by name."""

    def described(tensor: onnx.TensorProto) -> Tensor:
        return _tensor(tensor.dims, onnx.TensorProto.DataType.Name(tensor.data_type))

    found = {tensor.name: described(tensor) for tensor in graph.initializer}
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _constants(attribute.g)
            elif node.op_type == "Constant" and attribute.HasField("t"):
                found[node.output[0]] = described(attribute.t)
        if node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    yield from found.items()
