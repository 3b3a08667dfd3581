"""Build a table of spans that nest, with a total and a self time for each row.

The views by layer, operator and block all use it.
"""

from dataclasses import dataclass

import numpy as np

from spanbench.analysis.table import Column, Figure, Table, Unit, rows_from
from spanbench.analysis.trace import flops as flop_counts
from spanbench.analysis.trace.columns import Labels
from spanbench.analysis.trace.grouping import Rows
from spanbench.analysis.trace.intervals import Floats, Ints, Mask, quantiles, ratios, sums
from spanbench.analysis.trace.span_tree import GPU_WORK, SpanTree, unavailable
from spanbench.conf.choices import TraceLevel
from spanbench.tracer.tree import NO_PARENT

_MEASURES = (
    Column("calls", "Calls", Unit.COUNT),
    Column("total_ns", "Total", Unit.NS),
    Column("self_ns", "Self", Unit.NS),
    Column("share", "Share", Unit.SHARE),
    Column("device_ns", "GPU", Unit.NS),
    Column("median_self_ns", "Median self", Unit.NS, optional=True),
    Column("flops_per_s", "Achieved", Unit.FLOPS_PER_S, optional=True),
    Column("flops", "FLOPs", Unit.FLOPS, optional=True),
)
_TOTAL_FLOPS = Column("total_flops", "Total FLOPs", Unit.FLOPS, optional=True)
_PHASES = ("prefill", "decode")


@dataclass(frozen=True)
class Selection:
    """The spans that a table counts, and how to name its rows."""

    kind: str
    noun: str
    heading: str
    chosen: Mask
    frames: Mask
    """The spans whose total time is 100% in the Share column."""
    names: Labels
    types: Labels | None = None
    shapes: tuple[str, Labels] | None = None
    """The title of the shapes column, and each span's shapes."""
    by_shape: bool = False


def _model_figures(tree: SpanTree) -> list[Figure]:
    """Return the model's totals. Calls and samples are None if the trace does not mark them."""
    calls = int((tree.model_calls & tree.is_kind("predict")).sum())
    samples = int(np.nansum(tree.attribute("batch.size")[tree.is_kind("batch")]))
    return [
        Figure("model_ns", "Model time", Unit.NS, float(tree.total_ns[tree.model_calls].sum())),
        Figure("model_calls", "Model calls", Unit.COUNT, calls or None),
        Figure("samples", "Samples", Unit.COUNT, samples or None),
    ]


def nested_table(tree: SpanTree, selection: Selection) -> Table:
    chosen, keys = selection.chosen, [selection.names.codes]
    shapes_title, shapes = selection.shapes or ("Shapes", None)
    if shapes and selection.by_shape:
        keys.append(shapes.codes)
    rows, owner = Rows(tree, chosen, *keys), tree.nearest(chosen)
    outermost, self_ns = rows.outermost(), tree.gathered(tree.self_ns, owner)
    frames_ns = float(tree.total_ns[selection.frames].sum())
    flops = flop_counts.count_flops(tree)
    total_flops = tree.with_descendants(flops.counted) * outermost
    calls, median_self_ns = _calls(tree, rows, selection.kind, self_ns)
    device_ns = tree.with_descendants(tree.device_ns) * outermost
    nothing, phases = [None] * rows.count, _phases(tree)
    found = rows_from(
        name=selection.names.at(rows.first),
        calls=calls,
        total_ns=rows.sum(tree.total_ns * outermost),
        self_ns=rows.sum(self_ns),
        share=ratios(rows.sum(self_ns), frames_ns),
        device_ns=rows.sum_if_any(device_ns),
        median_self_ns=median_self_ns,
        flops_per_s=_rates(tree, rows, flops, outermost, total_flops),
        flops=rows.sum_if_any(tree.gathered(flops.counted, owner)),
        total_flops=rows.sum_if_any(total_flops),
        type=rows.commonest(selection.types) if selection.types else nothing,
        shapes=rows.commonest(shapes) if shapes else nothing,
        **{f"{name}_ns": _within(tree, rows, owner, inside) for name, inside in phases.items()},
        **{
            f"{name}_device_ns": rows.sum_if_any(device_ns * inside)
            for name, inside in phases.items()
        },
    )
    described = [
        Column("type", "Type", optional=True),
        Column("shapes", shapes_title, optional=True),
    ]
    columns = [Column("name", selection.heading), *_MEASURES, *described, _TOTAL_FLOPS]
    after_share = 1 + [column.key for column in columns].index("share")
    columns[after_share:after_share] = [Column(f"{n}_ns", n.title(), Unit.NS) for n in phases]
    columns += [
        Column(f"{n}_device_ns", f"{n.title()} GPU", Unit.NS, optional=True) for n in phases
    ]
    if selection.by_shape:
        columns.remove(described[1])
        columns.insert(1, Column("shapes", shapes_title))
    outside_ns = max(0.0, frames_ns - float(self_ns.sum()))
    figures = [
        *_model_figures(tree),
        *(
            Figure(f"{name}_ns", name.title(), Unit.NS, float(tree.self_ns[inside].sum()))
            for name, inside in phases.items()
        ),
        Figure("outside_ns", f"Outside any {selection.noun}", Unit.NS, outside_ns),
        Figure("flops", "FLOPs", Unit.FLOPS, float(flops.counted[tree.in_model].sum()) or None),
    ]
    return Table(
        selection.kind,
        f"Time by {selection.noun}",
        columns,
        found,
        figures=figures,
        notes=_notes(tree, selection, bool(total_flops.any())),
    ).sorted_by("self_ns")


def _phases(tree: SpanTree) -> dict[str, Mask]:
    """Return the spans in each phase of generation, or nothing if the model does not generate."""
    steps = tree.is_kind("step") & tree.in_model
    if not (steps & tree.name.among(*_PHASES)).any():
        return {}
    return {name: tree.nearest(steps & tree.name.among(name)) != NO_PARENT for name in _PHASES}


def _within(tree: SpanTree, rows: Rows, owner: Ints, phase: Mask) -> Floats:
    """Return the part of each row's self time that was spent in a phase."""
    return rows.sum_if_any(tree.gathered(tree.self_ns * phase, owner))


def _calls(tree: SpanTree, rows: Rows, kind: str, self_ns: Floats) -> tuple[Ints, Floats]:
    """Return each row's number of calls, and the median self time of a call."""
    spans, call = rows.spans, np.arange(tree.count)
    if kind == "op":
        # An operator that passes its work to an overload of the same name is one call.
        repeats = tree.is_kind("op") & (tree.name.codes == tree.name.codes[tree.parent])
        call = tree.nearest(~repeats | (tree.parent == NO_PARENT))
    elif (derived := tree.flag("derived")).any():
        # A compiler may interleave layers, so a layer's spans in one model call count as one call.
        pieces = Rows(tree, derived, tree.nearest(tree.model_calls), tree.name.codes)
        call[pieces.spans] = pieces.first[pieces.row]
    _, first, number = np.unique(
        rows.row * tree.count + call[spans], return_index=True, return_inverse=True
    )
    row_of_call, call_ns = rows.row[first], sums(number, self_ns[spans], len(first))
    calls = np.bincount(row_of_call, minlength=rows.count)
    return calls, quantiles(row_of_call, call_ns, rows.count, 0.5)


def _rates(
    tree: SpanTree, rows: Rows, flops: flop_counts.Flops, outermost: Mask, total_flops: Floats
) -> Floats:
    """Return each row's FLOP/s. For an operator, only the calls that have a count are used."""
    if not tree.is_kind("op")[rows.first[0]]:
        return 1e9 * ratios(rows.sum_if_any(total_flops), rows.sum(flops.work_ns * outermost))
    credited = flop_counts.credited_to_workers(tree, flops)
    own, lent = total_flops > 0, outermost & (total_flops == 0) & (credited.counted > 0)
    # An operator that is the slow part in only a few calls was delayed, and did not do the work.
    lent[rows.spans] &= (rows.sum(lent) > rows.sum(outermost) / 2)[rows.row]
    return 1e9 * ratios(
        rows.sum_if_any(total_flops + credited.counted * lent),
        rows.sum(flops.work_ns * own + credited.work_ns * lent),
    )


def operator_shapes(tree: SpanTree, required: bool) -> tuple[str, Labels]:
    """Return a column title and each operator's input shapes, or else its output shapes."""
    for side in ("input", "output"):
        if (shapes := tree.text_attribute(f"op.{side}_shapes")).texts:
            return f"{side.title()} shapes", shapes
    if required:
        raise unavailable(tree.result, "operator shapes", TraceLevel.LIBRARY)
    return "Shapes", shapes


def to_depth(tree: SpanTree, chosen: Mask, depth: int | None) -> Mask:
    """Keep only the outermost `depth` levels of the chosen spans. None keeps them all."""
    if depth is None:
        return chosen
    deeper = chosen.copy()
    while depth and deeper.any():
        deeper &= ~tree.outermost(deeper)
        depth -= 1
    return chosen & ~deeper


def _notes(tree: SpanTree, selection: Selection, has_flops: bool) -> list[str]:
    noun, whole = selection.noun, "model time"
    if selection.frames is not tree.model_calls:
        whole = "the time in batches" if tree.is_kind("batch").any() else "all the traced time"
    notes = [f"Self excludes nested {noun}s. Share is Self divided by {whole}."]
    if _phases(tree):
        notes.append(
            "Prefill is the part of Self up to the first token, and Decode the part after."
        )
    if tree.is_kind(*GPU_WORK).any():
        notes.append("Total and Self are the host's time. GPU is the work launched within Total.")
    elif tree.on_accelerator:
        notes.append(
            "These are the host's times to launch work; --trace-level system adds the GPU's."
        )
    if (tree.duration_ns > 1.01 * tree.total_ns + 2000)[selection.chosen].any():
        notes.append(f"Where {noun}s ran at the same moment, the time is split equally.")
    if selection.kind == "layer" and tree.flag("derived").any():
        notes.append(
            "Fused layers are counted under one name, which is the convolution or matrix product "
            "if that is known. --by op --group layer shows the operator time under each name."
        )
    if has_flops:
        notes.append(flop_counts.NOTE)
    framed = tree.nearest(selection.frames | tree.is_kind("load")) != NO_PARENT
    if strays := int((tree.is_kind(selection.kind) & ~framed).sum()):
        notes.append(f"Spans on other threads or outside the model are left out: {strays:,}.")
    return notes
