"""The records that an agent translates its framework's profiler events into."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from spanbench.tracer.gpu_records import GpuCapture
from spanbench.tracer.recording import BLOCK_PREFIX, Attributes

MAX_OPERATORS = 300_000
"""The most operators and GPU events in one capture. Every profiler holds at least a million."""

_NOT_A_LAYER = re.compile(
    r".*[^\w.\-].*|(Stateful)?PartitionedCall(_\d+)?|Func|ConstantFolding|ArithmeticOptimizer|"
)
_graph_blocks: list[str] = []


class Operator(NamedTuple):
    """One execution of an operator. Its times are Unix time, as from `time.time_ns()`."""

    name: str
    thread: int
    """The native id of the thread that called `predict`."""
    start_ns: int
    end_ns: int
    call_ns: int = 0
    """For an operator of a graph, this is any moment within that `predict` call.

    Leave it 0 for an operator that ran on `thread` itself. Its parent is then the span around it.
    """
    scopes: tuple[str, ...] = ()
    """The full paths of the layers around it, outermost first, as in `("a", "a.b")`."""
    attributes: Attributes = ()
    """Pairs of a key and a value, such as `op.input_shapes` and `op.flops`."""


@dataclass(frozen=True)
class Capture:
    """Everything that a profiler recorded between its start and its stop."""

    operators: list[Operator]
    dropped: int = 0
    """The number of events that the profiler lost."""
    gpu: GpuCapture | None = None

    def event_count(self) -> int:
        return len(self.operators) + (len(self.gpu.records) if self.gpu else 0)


@dataclass(frozen=True)
class TraceTraits:
    """What a view must know about a backend in order to read its traces. A run stores these."""

    fuses_into_products: bool = False
    """Whether a convolution or matrix product holds the time of the layers fused after it."""
    blocks_from_operators: bool = False
    """Whether blocks are found from the operators' scopes, and so need the `framework` level."""
    overhead_advice: str | None = None
    """What to try when much of the model's time is outside any operator."""
    caveat: str | None = None
    """What a reader of its operators' and layers' times must know."""


def scope_for_block(name: str) -> str:
    """Return the name of the scope that stands for a `spanbench.block` in a graph."""
    # The scope gets a number in place of the name, because scope names allow few characters.
    if name not in _graph_blocks:
        _graph_blocks.append(name)
    return f"spanbench_block_{_graph_blocks.index(name)}_"


def block_named_by(scope: str) -> str | None:
    """Return the name of the block that a graph's scope stands for, or None if it is no block."""
    # A framework may append a number to a scope that is opened more than once.
    found = re.fullmatch(r"spanbench_block_(\d+)_(_\d+)?", scope)
    return _graph_blocks[int(found[1])] if found and int(found[1]) < len(_graph_blocks) else None


def scopes_of(names: Iterable[str], layers: Container[str] | None = None) -> tuple[str, ...]:
    """Return the blocks, and the dotted paths of the layers, around an operator, outermost first.

    `names` are the operator's nested scopes. If `layers` is given, a scope that is not in it is
    taken to be the framework's own, and is left out.
    """
    scopes, path = [], ""
    for name in names:
        if block := block_named_by(name):
            scopes.append(BLOCK_PREFIX + block)
        elif not _NOT_A_LAYER.fullmatch(name) and (layers is None or name in layers):
            path = _extended(path, name)
            scopes.append(path)
    return tuple(scopes)


def _extended(path: str, name: str) -> str:
    """Append `name` to `path`. It may repeat the end of the path: `a.b` and `b.c` give `a.b.c`."""
    parts = path.split(".") if path else []
    for start in range(len(parts)):
        if name.startswith(".".join(parts[start:]) + "."):
            return ".".join([*parts[:start], name])
    return ".".join([*parts, name])


def shapes_text(shapes: Iterable[Iterable[int]]) -> str:
    """Return shapes as text, such as `2x8, scalar`."""
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)
