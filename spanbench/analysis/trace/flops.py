"""Count floating-point operations (FLOPs) once each, and find the time that they took."""

from dataclasses import dataclass

import numpy as np

from spanbench.analysis.trace.intervals import Floats
from spanbench.analysis.trace.span_tree import GPU_WORK, SpanTree
from spanbench.tracer.tree import NO_PARENT

NOTE = "FLOPs count convolutions and matrix products. --by roofline says what is uncounted."


@dataclass(frozen=True)
class Flops:
    counted: Floats
    """The FLOPs of each outermost operator that has a count, and 0 for every other span."""
    work_ns: Floats
    """How long each span's work took. On a GPU that is its kernels' time, or 0 if unknown."""


def count_flops(tree: SpanTree) -> Flops:
    flops = np.nan_to_num(tree.attribute("op.flops"))
    work_ns = tree.duration_ns
    if tree.on_accelerator:
        work_ns = tree.with_descendants(work_ns * tree.is_kind(*GPU_WORK))
    return Flops(flops * tree.outermost(flops > 0), work_ns)


def credited_to_workers(tree: SpanTree, flops: Flops) -> Flops:
    """Copy an operator's FLOPs and time to each span inside it that takes most of that time.

    For example, `aten::conv2d` has the count, but a nested operator or a kernel does the work. Use
    the result only for rates: a sum over nested spans would count the same FLOPs twice.
    """
    source = tree.nearest(flops.counted > 0)
    source_ns = flops.work_ns[source]
    works = (source != NO_PARENT) & (flops.work_ns > source_ns / 2)
    return Flops(flops.counted[source] * works, source_ns * works)
