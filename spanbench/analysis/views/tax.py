"""Framework tax: the model's time outside any operator or kernel."""

import numpy as np

from spanbench.analysis.table import Column, Figure, Table, Unit, rows_from
from spanbench.analysis.trace.grouping import ROLE, Rows, as_roles, layer_paths
from spanbench.analysis.trace.intervals import Cover, Mask, ratios
from spanbench.analysis.trace.span_tree import GPU_WORK, SpanTree, ViewUnavailableError, unavailable
from spanbench.analysis.views.base import Tab, View, ViewRequest, from_trace
from spanbench.conf.choices import TraceLevel
from spanbench.tracer.tree import NO_PARENT

_COLUMNS = (
    Column("name", "Layer"),
    Column("tax_ns", "Tax", Unit.NS),
    Column("share", "Share", Unit.SHARE),
    Column("self_ns", "Self", Unit.NS),
    Column("tax_of_self", "Tax of self", Unit.SHARE),
)


def _table(tree: SpanTree, request: ViewRequest) -> Table:
    operators, gpu_work = _operators(tree), tree.is_kind(*GPU_WORK)
    if tree.on_accelerator and not gpu_work.any():
        # Without the kernels, time spent waiting for the GPU would be counted as tax.
        raise unavailable(tree.result, "GPU kernels", TraceLevel.SYSTEM)
    if not (operators | gpu_work).any():
        raise unavailable(tree.result, "operators", TraceLevel.LIBRARY)
    calls = tree.model_calls & ~tree.is_kind("op", "launch")
    if not calls.any():
        raise ViewUnavailableError(
            "this trace does not show where the model's calls start and end; record it with "
            "torch.profiler.record_function around each call"
        )
    inside = tree.nearest(calls) != NO_PARENT
    # Time spent waiting for the GPU, or for operators on another thread, is not tax.
    elsewhere = gpu_work | (operators & (tree.nearest(calls | tree.is_kind("batch")) == NO_PARENT))
    cover = Cover(tree.start_ns[elsewhere], tree.end_ns[elsewhere])
    waiting_ns = tree.without_children(cover.within(tree.start_ns, tree.end_ns).astype(float))
    tax_ns = np.clip(tree.self_ns - waiting_ns, 0, tree.self_ns)
    tax_ns *= inside & (tree.nearest(operators) == NO_PARENT)
    model_ns, names = float(tree.total_ns[calls].sum()), layer_paths(tree, request.depth)
    if request.group == ROLE:
        names = as_roles(tree, names)
    rows = Rows(tree, inside, names.codes)
    found = rows_from(
        name=names.at(rows.first),
        tax_ns=rows.sum(tax_ns),
        share=ratios(rows.sum(tax_ns), model_ns),
        self_ns=rows.sum(tree.self_ns),
        tax_of_self=ratios(rows.sum(tax_ns), rows.sum(tree.self_ns)),
    )
    total_ns = float(tax_ns.sum())
    return Table(
        VIEW.name,
        "Framework tax: model time outside any operator or kernel",
        _COLUMNS,
        found,
        figures=[
            Figure(
                "tax_share", "Framework tax", Unit.SHARE, total_ns / model_ns if model_ns else None
            ),
            Figure("tax_ns", "Tax time", Unit.NS, total_ns),
            Figure("model_ns", "Model time", Unit.NS, model_ns),
        ],
        notes=[
            "Share is Tax divided by model time. Some of the profiler's own cost falls between "
            "operators, so a high tracing overhead inflates the tax."
        ],
    ).sorted_by("tax_ns")


def _operators(tree: SpanTree) -> Mask:
    """Select the operators, except events that wrap a whole compiled or scripted graph.

    PyTorch records such events, and they would hide the gaps between the graph's operators.
    """
    operators = tree.is_kind("op")
    has_operators = tree.gathered(operators.astype(float), tree.parent) > 0
    dispatched = np.array([*("::" in name for name in tree.name.texts), False])[tree.name.codes]
    found: Mask = operators & (dispatched | ~has_operators)
    return found


VIEW = View(
    name="tax",
    help="How much model time is outside any operator or kernel?",
    build=from_trace(_table, "operators", TraceLevel.LIBRARY),
    groups=("layer", ROLE),
    depth_groups=("layer", ROLE),
    tabs=(Tab("Framework tax", "tax_ns", "Time outside operators in the whole trace"),),
    order=70,
)
