"""Count the FLOPs and bytes of the nodes that TensorFlow ran.

TensorFlow's own FLOP counts know none of the fused operators that its optimiser makes.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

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
from spanbench.agents.tensorflow.framework import tf
from spanbench.tracer.recording import Attributes

_VARIANT = re.compile(r"^_(Mkl)?(Native)?(Fused)?|V\d$")
_NO_WORK = re.compile(
    r"Reshape|Squeeze|ExpandDims|IdentityN?|StopGradient|ShapeN?|Size|Rank|Bitcast|EnsureShape"
    r"|(Stateless)?(While|If|Case)|(Stateful)?PartitionedCall|Enter|Exit|Switch|Merge|LoopCond"
    r"|NextIteration"
)
_SELECTS = re.compile(r"Gather(Nd)?|(Strided)?Slice")
_STREAMS = re.compile(
    r"AddN?|BiasAdd|Sub|Mul|(Real|Floor)?Div(NoNan)?|FloorMod|Pow|Neg|Abs|Square|SquaredDifference"
    r"|Maximum|Minimum|R?[Ss]qrt|Reciprocal|Exp|Log|Erfc?|Sin|Cos|Tanh|Floor|Ceil|Round|Sign"
    r"|Logical\w+|(Not)?Equal|(Less|Greater)(Equal)?|Select|(Leaky)?Relu6?|S?[Ee]lu|Sigmoid|Swish"
    r"|Softplus|(Log)?Softmax|(Fused)?BatchNorm(Ex)?|LayerNorm|(Max|Avg)Pool(3D)?|Sum|Mean|Max|Min"
    r"|Prod|All|Any|Arg(Max|Min)|Cumsum|Cast|Transpose|Concat|Pack|Unpack|SplitV?|(Mirror)?Pad|Tile"
    r"|BroadcastTo|Fill|ZerosLike|Range|OneHot|Reverse|Resize\w+|ClipByValue|UnaryOpsComposition"
    r"|DepthToSpace|SpaceToDepth|SpaceToBatchND|BatchToSpaceND"
)


class GraphCosts:
    """A node's record has only its outputs, so its inputs are found in those of other nodes."""

    def __init__(self, equations: Mapping[str, str]) -> None:
        self._equations = equations
        self._outputs: dict[str, Any] = {}
        self._tensors: dict[tuple[int, bytes], Tensor] = {}
        self._known: dict[tuple[object, ...], Attributes] = {}

    def begin_call(self, nodes: Iterable[Any]) -> None:
        self._outputs = {
            f"{node.node_name}:{output.slot}": output.tensor_description
            for node in nodes
            for output in node.output
        }

    def of(self, node: Any, kind: str) -> Attributes:
        kind = _VARIANT.sub("", kind)
        if _NO_WORK.fullmatch(kind):
            return cost_attributes(FREE)
        names = node.timeline_label.rpartition("(")[2].removesuffix(")").split(", ")
        names = [name if ":" in name else f"{name}:0" for name in names if name[:1] not in "^"]
        if not node.output or any(name not in self._outputs for name in names):
            return ()
        read = [self._outputs[name] for name in names]
        written = [output.tensor_description for output in node.output]
        if _is_view(kind, read, written):
            return cost_attributes(FREE)
        inputs, outputs = tuple(map(self._tensor, read)), tuple(map(self._tensor, written))
        if (key := (node.node_name, inputs, outputs)) not in self._known:
            equation = self._equations.get(node.node_name)
            self._known[key] = cost_attributes(_cost(kind, inputs, outputs, equation))
        return self._known[key]

    def _tensor(self, description: Any) -> Tensor:
        if (key := (description.dtype, description.shape.SerializeToString())) not in self._tensors:
            shape = tuple(axis.size for axis in description.shape.dim)
            self._tensors[key] = Tensor(shape, tf.as_dtype(description.dtype).name)
        return self._tensors[key]


def _is_view(kind: str, read: Sequence[Any], written: Sequence[Any]) -> bool:
    """Return whether an operator that usually copies has passed on its input's own memory."""
    if not re.fullmatch(
        r"Transpose|Cast|(Strided)?Slice|SplitV?|Unpack|Pack|Tile|BroadcastTo|Pad", kind
    ):
        return False
    addresses = {each.allocation_description.ptr for each in read} - {0}
    return written[0].allocation_description.ptr in addresses


def _cost(
    kind: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], equation: str | None
) -> Cost | None:
    moved_bytes, output = total_bytes([*inputs, *outputs]), outputs[0]
    if _SELECTS.fullmatch(kind):
        return Cost(2 * output.nbytes)
    if _STREAMS.fullmatch(kind):
        return Cost(moved_bytes)
    if not output.size:
        return None
    if kind in ("MatMul", "BatchMatMul"):
        return matmul_cost(moved_bytes, inputs[0], inputs[1], output)
    if kind == "Einsum" and equation:
        return einsum_cost(moved_bytes, equation, inputs)
    if not re.fullmatch(r"Conv([23]D(BackpropInput)?)?|DepthwiseConv2dNative", kind):
        return None
    # A filter's axes are its window, its input channels and its output channels.
    image, weight = inputs[:2]
    window, channels = math.prod(weight.shape[:-2]), weight.shape[-1]
    if kind.endswith("BackpropInput"):
        return convolution_cost(moved_bytes, weight, inputs[2].size // channels, window)
    if kind.startswith("Depthwise"):
        channels *= weight.shape[-2]
    positions = output.size // channels
    if window == 1 and weight.shape[-2] in image.shape:
        # With a stride, it skips part of the input.
        needed = Tensor((positions, weight.shape[-2]), image.dtype)
        moved_bytes -= max(0, image.nbytes - needed.nbytes)
    return convolution_cost(moved_bytes, weight, positions, window)
