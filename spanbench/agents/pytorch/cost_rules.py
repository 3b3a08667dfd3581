"""Count a PyTorch operator's FLOPs and bytes from the arguments that Kineto recorded.

Kineto's own FLOP counts leave out attention, and every convolution but the plain one in 2-D.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from spanbench.agents.operator_costs import FREE, Cost, Tensor, convolution_cost, total_bytes

_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "long int": "int64",
    "int": "int32",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
}
_NOT_TENSORS = ("", "Scalar", "ScalarList", "GenericList")
_FIRST_FACTOR = dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm"), 0)
_FIRST_FACTOR |= dict.fromkeys(("addmm", "_addmm_activation", "baddbmm", "addmv"), 1)
_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?")
_SELECTS = ("index_select", "gather", "index", "take", "embedding")
_ONLY_WRITES = ("copy_", "fill_", "zero_")
_NO_WORK = re.compile(
    r"(new_)?empty(_like|_strided)?|resize_|_unsafe_view|_local_scalar_dense|set_|record_stream"
    r"|(as_strided|detach|squeeze|unsqueeze|transpose|t)_|unsafe_split|zeros|ones|full"
    r"|(zeros|ones|full)_like|new_(zeros|ones|full)|scalar_tensor|stack|_to_copy|clone|repeat"
)
_STREAMS = re.compile(
    r"(native|cudnn)_(batch|layer|group)_norm|_native_batch_norm_legit\w*|_fused_rms_norm"
    r"|_(log_|safe_|masked_)?softmax|_?(adaptive_)?(max|avg)_pool\dd(_with_indices)?|_?upsample_\w+"
    r"|(constant|reflection|replication)_pad\w+|cat|flip|roll|tri[lu]|cumsum|arange|glu|gelu"
    r"|hardswish|_prelu_kernel|masked_fill|where|pixel_(un)?shuffle|_transform_bias_rescale_qkv"
    r"|sum|mean|a?max|a?min|arg(max|min)|all|any|linalg_vector_norm"
)


def operator_cost(event: Any, kept_bytes: int) -> Cost | None:
    """Return the cost of a Kineto event, or None if it is unknown.

    Kineto records no outputs, so their size is `kept_bytes`: what the operator allocated and did
    not free.
    """
    library, _, name = event.name().partition("::")
    if library == "quantized" and re.fullmatch(r"linear(_relu)?(_dynamic)?", name):
        return _quantized_linear(_tensors(event)[0], kept_bytes)
    if library != "aten":
        return None
    if _NO_WORK.fullmatch(name):
        return FREE
    inputs = _tensors(event)
    # The tensors of a list have no recorded type, but they are as large as their concatenation.
    read_bytes = _stored_bytes(event) or kept_bytes * (name == "cat")
    if product := _product(name, event, inputs, read_bytes):
        return product
    if name in _SELECTS:
        return Cost(2 * kept_bytes)
    if name in _ONLY_WRITES:
        return Cost(read_bytes)
    if _STREAMS.fullmatch(name.removesuffix("_")) or _is_pointwise(name.removesuffix("_")):
        in_place = name.endswith("_") and inputs
        return Cost(read_bytes + (inputs[0].nbytes if in_place else kept_bytes))
    return FREE if _is_view_or_wrapper(name) else None


def on_gpu(cost: Cost, name: str) -> Cost:
    """Return the cost with the type that a CUDA device really multiplies in."""
    settings: Any = torch.backends.cudnn if "conv" in name else torch.backends.cuda.matmul
    precision = getattr(getattr(settings, "conv", settings), "fp32_precision", None)
    uses_tf32 = precision == "tf32" if precision else settings.allow_tf32
    return replace(cost, dtype="tf32") if uses_tf32 and cost.dtype == "float32" else cost


def _product(name: str, event: Any, inputs: Sequence[Tensor], read_bytes: int) -> Cost | None:
    if (first := _FIRST_FACTOR.get(name)) is not None and len(inputs) >= first + 2:
        left, right = inputs[first : first + 2]
        columns = right.shape[-1] if len(right.shape) > 1 else 1
        output = Tensor((*left.shape[:-1], columns), "int32" if name == "_int_mm" else left.dtype)
        moved_bytes = total_bytes([*inputs[: first + 2], output])
        weight_bytes = right.nbytes if len(right.shape) == 2 else 0
        return Cost(moved_bytes, 2 * left.size * columns, left.dtype, weight_bytes)
    if name in ("convolution", "_convolution"):
        return _convolution(inputs[0], inputs[1], event.concrete_inputs(), read_bytes)
    if _ATTENTION.fullmatch(name):
        query, key, value = inputs[:3]
        output = Tensor((*query.shape[:-1], value.shape[-1]), query.dtype)
        flops = 2 * key.shape[-2] * (query.size + output.size)
        # A causal mask lets a kernel skip half of the products.
        is_causal = any(argument is True for argument in event.concrete_inputs())
        return Cost(read_bytes + output.nbytes, flops, query.dtype, has_shortcut=is_causal)
    if name == "mkldnn_rnn_layer":
        sequence, *weights = inputs[:3]
        output = Tensor((*sequence.shape[:-1], weights[1].shape[-1]), sequence.dtype)
        flops = 2 * math.prod(sequence.shape[:-1]) * sum(weight.size for weight in weights)
        return Cost(read_bytes + output.nbytes, flops, sequence.dtype, total_bytes(weights))
    return None


def _convolution(
    image: Tensor, weight: Tensor, arguments: Sequence[Any], read_bytes: int
) -> Cost | None:
    if len(arguments) < 9 or not arguments[3]:
        return None
    window, is_transposed, groups = weight.shape[2:], arguments[6], arguments[8]
    # A list of one number stands for that number on every axis.
    settings = [(arguments[at] or [0]) * len(window) for at in (3, 4, 5, 7)]
    sides = [
        (side - 1) * stride - 2 * padding + dilation * (width - 1) + extra + 1
        if is_transposed
        else (side + 2 * padding - dilation * (width - 1) - 1) // stride + 1
        for side, width, stride, padding, dilation, extra in zip(
            image.shape[2:], window, *settings, strict=False
        )
    ]
    channels = weight.shape[1] * groups if is_transposed else weight.shape[0]
    output = Tensor((image.shape[0], channels, *sides), image.dtype)
    positions = image.shape[0] * math.prod(image.shape[2:] if is_transposed else sides)
    if not is_transposed:
        # A stride that is longer than the window skips part of the input.
        needed = Tensor((positions, image.shape[1], *window), image.dtype)
        read_bytes -= max(0, min(image.nbytes, read_bytes - weight.nbytes) - needed.nbytes)
    return convolution_cost(read_bytes + output.nbytes, weight, positions, math.prod(window))


def _quantized_linear(rows: Tensor, output_bytes: int) -> Cost | None:
    """The weight is packed and has no shape, so its width is worked out from the output."""
    if not (rows.nbytes and output_bytes):
        return None
    columns = output_bytes * rows.shape[-1] // rows.nbytes
    weight_bytes = rows.shape[-1] * columns
    moved_bytes = rows.nbytes + weight_bytes + output_bytes
    return Cost(moved_bytes, 2 * rows.size * columns, "int8", weight_bytes)


def _dtype(name: str) -> str:
    return _DTYPES.get(name, name.removeprefix("c10::").lower())


def _tensors(event: Any) -> list[Tensor]:
    return [
        Tensor(tuple(shape), _dtype(kind))
        for shape, kind in zip(event.shapes(), event.dtypes(), strict=False)
        if kind not in (*_NOT_TENSORS, "TensorList")
    ]


def _stored_bytes(event: Any) -> int:
    """Return the size of the input tensors, counting an expanded axis once."""
    described = zip(event.shapes(), event.structured_input_strides(), event.dtypes(), strict=False)
    return total_bytes(
        Tensor(
            tuple(size for size, step in zip(shape, strides or shape, strict=False) if step),
            _dtype(kind),
        )
        for shape, strides, kind in described
        if kind not in (*_NOT_TENSORS, "TensorList") and all(shape)
    )


def _overloads(name: str) -> list[Any]:
    """Return the overloads that take tensors. Others, as for two numbers, are TorchScript's."""
    packet = getattr(torch.ops.aten, name, None)
    found = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return [each for each in found if torch._C._dispatch_has_kernel(each.name())]


@cache
def _is_pointwise(name: str) -> bool:
    is_tagged = any(torch.Tag.pointwise in each.tags for each in _overloads(name))
    return is_tagged and not _is_view_or_wrapper(name)


@cache
def _is_view_or_wrapper(name: str) -> bool:
    """Return whether the operator does no work but that of the operators that it calls."""
    overloads = [
        each for each in _overloads(name) if not any(a.is_out for a in each._schema.arguments)
    ]
    return bool(overloads) and all(
        each.is_view
        or torch._C._dispatch_has_kernel_for_dispatch_key(each.name(), "CompositeImplicitAutograd")
        for each in overloads
    )
