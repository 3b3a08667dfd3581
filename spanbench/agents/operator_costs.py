"""What an operator costs in FLOPs and bytes, counted alike for every backend.

FLOPs are those of products, which are convolutions and matrix products. A multiply-add is two.
Bytes are the least that the operator can move: each input read once, and each output written once.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spanbench.tracer.recording import Attributes


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    """A name that holds the width in bits, such as `float32`. Any other counts as one byte."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True)
class Cost:
    moved_bytes: int
    flops: int = 0
    dtype: str = ""
    """The type that it multiplies in."""
    weight_bytes: int = 0
    """The part of `moved_bytes` that is weights, which no earlier operator has left in a cache."""
    has_shortcut: bool = False
    """Whether an algorithm can do without some of the FLOPs, as Winograd's convolution does."""


FREE = Cost(0)
"""The cost of an operator that only makes a view, or calls other operators."""


def cost_attributes(cost: Cost | None) -> Attributes:
    """Return a span's attributes. An operator whose cost is unknown has none."""
    if cost is None:
        return ()
    of_product: dict[str, str | int] = {
        "op.flops": cost.flops,
        "op.dtype": re.sub(r"^q?u?int8$", "int8", cost.dtype),
        "op.weight_bytes": cost.weight_bytes,
        "op.has_shortcut": int(cost.has_shortcut),
    }
    known = [(key, value) for key, value in of_product.items() if value and cost.flops]
    return (("op.bytes", cost.moved_bytes), *known)


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def matmul_cost(moved_bytes: int, left: Tensor, right: Tensor, output: Tensor) -> Cost:
    """Return the cost of a matrix product, whichever of its operands are transposed."""
    if min(len(left.shape), len(right.shape)) == 1:
        depth = min(left, right, key=lambda operand: len(operand.shape)).size
    else:
        depth = math.prod(left.shape[-2:]) // max(output.shape[-2], 1)
    weight_bytes = right.nbytes if len(right.shape) == 2 else 0
    return Cost(moved_bytes, 2 * output.size * depth, left.dtype, weight_bytes)


def convolution_cost(moved_bytes: int, weight: Tensor, positions: int, window: int) -> Cost:
    """Return the cost of a convolution that uses each weight at `positions` places.

    This holds for any number of groups, because a grouped convolution has fewer weights.
    """
    return Cost(moved_bytes, 2 * positions * weight.size, weight.dtype, weight.nbytes, window > 1)


def einsum_cost(moved_bytes: int, equation: str, operands: Sequence[Tensor]) -> Cost | None:
    """Return None for over two operands, whose cost depends on the order of the products."""
    if len(operands) != 2:
        return Cost(moved_bytes) if len(operands) == 1 else None
    sizes: dict[str | int, int] = {}
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    for term, operand in zip(terms, operands, strict=True):
        before, _, after = term.partition("...")
        unnamed = range(len(before) + len(after) - len(operand.shape), 0)
        axes: list[str | int] = [*before, *unnamed, *after]
        for axis, size in zip(axes, operand.shape, strict=True):
            sizes[axis] = max(size, sizes.get(axis, 0))
    return Cost(moved_bytes, 2 * math.prod(sizes.values()), operands[0].dtype)
