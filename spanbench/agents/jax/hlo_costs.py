"""Count the FLOPs and bytes of each instruction in a compiled XLA program.

JAX gives XLA's own cost analysis only for a whole program.
"""

import math
import re
from dataclasses import replace
from typing import NamedTuple

from spanbench.agents.operator_costs import FREE, Cost, Tensor, matmul_cost, total_bytes

INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%?(?P<name>[\w.\-]+) = (?P<result>.*?) (?P<code>[\w\-]+)\((?P<operands>[^)]*)"
)
_ARRAY = re.compile(r"(\w+)\[([\d,<=]*)\]")
_KINDS = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}
_VIEWS = ("bitcast", "reshape", "get-tuple-element")
_NO_WORK = (*_VIEWS, "tuple", "parameter", "constant", "while", "conditional", "call")
_SELECTS = ("gather", "slice", "dynamic-slice")
_UNKNOWN = ("custom-call", "sort", "fft", "cholesky", "triangular-solve", "scatter", "ragged-dot")


class _Instruction(NamedTuple):
    name: str
    code: str
    results: list[Tensor]
    operands: list[str]
    line: str


_Computation = dict[str, _Instruction]


def instruction_costs(hlo: str) -> dict[str, Cost | None]:
    """Return each instruction's cost by its name, or None for one whose cost is unknown."""
    computations: dict[str, _Computation] = {}
    current: _Computation = {}
    for line in hlo.splitlines():
        if line.endswith("{"):
            current = computations.setdefault(line.split()[0], {})
        elif found := INSTRUCTION.match(line):
            results = [_tensor(*each) for each in _ARRAY.findall(found["result"])]
            operands = [n for n in re.findall(r"[\w.\-]+", found["operands"]) if n in current]
            name = found["name"]
            current[name] = _Instruction(name, found["code"], results, operands, line)
    return {
        name: _cost(instruction, computation, computations)
        for computation in computations.values()
        for name, instruction in computation.items()
    }


def _tensor(kind: str, sizes: str) -> Tensor:
    dtype = re.sub(r"^[a-z]+(?=\d)", lambda found: _KINDS.get(found[0], found[0]), kind)
    return Tensor(tuple(map(int, re.findall(r"\d+", sizes))), dtype)


def _cost(
    instruction: _Instruction, around: _Computation, computations: dict[str, _Computation]
) -> Cost | None:
    code, line = instruction.code, instruction.line
    if code in _NO_WORK:
        return FREE
    if code in _SELECTS:
        return Cost(2 * total_bytes(instruction.results))
    inputs = [tensor for name in instruction.operands for tensor in around[name].results]
    if code == "dynamic-update-slice":
        return Cost(2 * inputs[1].nbytes)
    if code == "fusion":
        called = re.search(r"calls=([^\s,]+)", line)
        body = computations.get(called[1]) if called else None
        return _fusion(instruction, body, computations) if body else None
    # A library's call may also return its scratch memory.
    outputs = instruction.results[:1] if code == "custom-call" else instruction.results
    moved_bytes = total_bytes([*inputs, *outputs])
    if code == "convolution" or re.search(r'custom_call_target="__cudnn\$conv\w*Forward"', line):
        return _convolution(moved_bytes, inputs, outputs[0], line)
    if code == "dot" or re.search(r'custom_call_target="__cublas\$', line):
        return _dot(moved_bytes, inputs, outputs[0], line)
    if 'custom_call_target="__onednn$matmul"' in line:
        return matmul_cost(moved_bytes, inputs[0], inputs[1], outputs[0])
    return None if code in _UNKNOWN else Cost(moved_bytes)


def _dot(moved_bytes: int, inputs: list[Tensor], output: Tensor, line: str) -> Cost | None:
    axes = re.search(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)', line)
    if axes is None or len(inputs) < 2:
        return None
    left, right = inputs[:2]
    depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes[1]))
    weight_bytes = right.nbytes if len(right.shape) == 2 else 0
    return Cost(moved_bytes, 2 * output.size * depth, left.dtype, weight_bytes)


def _convolution(moved_bytes: int, inputs: list[Tensor], output: Tensor, line: str) -> Cost | None:
    labels = re.search(r"dim_labels=\w+_(\w+)->", line)
    if labels is None or len(inputs) < 2 or not inputs[1].size:
        return None
    weight = inputs[1]
    sizes = dict(zip(labels[1], weight.shape, strict=False))
    # A transposed convolution spreads its input out with zeros, which are not the model's work.
    spread = re.search(r"lhs_dilate=([\dx]+)", line)
    zeros = math.prod(map(int, spread[1].split("x"))) if spread else 1
    flops = 2 * output.size * weight.size // (sizes["o"] * zeros)
    has_window = weight.size > sizes["i"] * sizes["o"]
    return Cost(moved_bytes, flops, weight.dtype, weight.nbytes, has_window)


def _fusion(
    fusion: _Instruction, body: _Computation, computations: dict[str, _Computation]
) -> Cost | None:
    """Add up the members' FLOPs. Only the fusion's own inputs and outputs are moved."""
    costs = [_cost(member, body, computations) for member in body.values()]
    if None in costs:
        return None
    users: dict[str, list[_Instruction]] = {name: [] for name in body}
    for member in body.values():
        for operand in member.operands:
            users[operand].append(member)

    def read_bytes(value: _Instruction) -> int:
        """Return how much of a value the members read. They may take only a slice of it."""
        whole_bytes, parts_bytes = total_bytes(value.results), 0
        for user in users[value.name]:
            is_first = user.operands[0] == value.name
            if user.code in _VIEWS:
                parts_bytes += read_bytes(user)
            elif user.code in _SELECTS and is_first:
                parts_bytes += total_bytes(user.results)
            elif not (user.code == "dynamic-update-slice" and is_first):
                return whole_bytes
        return min(whole_bytes, parts_bytes)

    *_, root = body.values()
    written = body[root.operands[1]] if root.code == "dynamic-update-slice" else fusion
    moved_bytes = total_bytes(written.results) + sum(
        read_bytes(member) for member in body.values() if member.code in ("parameter", "constant")
    )
    if not (products := [cost for cost in costs if cost and cost.flops]):
        return Cost(moved_bytes)
    return replace(
        max(products, key=lambda cost: cost.flops),
        moved_bytes=moved_bytes,
        flops=sum(cost.flops for cost in products),
        weight_bytes=min(moved_bytes, sum(cost.weight_bytes for cost in products)),
        has_shortcut=any(cost.has_shortcut for cost in products),
    )
