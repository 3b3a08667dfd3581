"""Which operators launched each kernel, for the GPU's table and timeline."""

from collections import defaultdict
from dataclasses import replace

from spanbench.analysis.table import Column, Table
from spanbench.analysis.trace.columns import Labels
from spanbench.analysis.trace.grouping import Rows, inherited
from spanbench.analysis.trace.span_tree import GPU_WORK, SpanTree
from spanbench.tracer.tree import NO_PARENT


def launching_operators(tree: SpanTree) -> Labels:
    """Return the name of the innermost operator above each span, for those that have one."""
    return inherited(tree.name, tree.above(tree.is_kind("op")))


def with_launchers(kernels: Table, tree: SpanTree) -> Table:
    """Add a column of the operators that launched each kernel, the one with most time first."""
    operators = launching_operators(tree)
    work = tree.is_kind(*GPU_WORK) & (tree.nearest(tree.is_kind("load")) == NO_PARENT)
    pairs = Rows(tree, work, tree.name.codes, operators.codes)
    longest_first = pairs.first[(-pairs.sum(tree.duration_ns)).argsort(kind="stable")]
    launchers: dict[str | None, list[str]] = defaultdict(list)
    for kernel, name in zip(tree.name.at(longest_first), operators.at(longest_first), strict=True):
        if name:
            launchers[kernel].append(name)
    rows = [row | {"operators": ", ".join(launchers[row["name"]]) or None} for row in kernels.rows]
    columns = list(kernels.columns)
    columns.insert(
        [each.key for each in columns].index("share") + 1, Column("operators", "Launched by")
    )
    return replace(kernels, columns=columns, rows=rows)
