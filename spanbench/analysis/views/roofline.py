"""What bounds each layer, and how close the layer comes to that limit."""

from collections.abc import Iterator

import numpy as np

from spanbench.analysis.table import Column, Figure, Table, Unit, rows_from
from spanbench.analysis.trace.columns import Labels
from spanbench.analysis.trace.grouping import (
    NO_LAYER,
    ROLE,
    Rows,
    as_roles,
    inherited,
    layer_paths,
    relabelled,
)
from spanbench.analysis.trace.intervals import Floats, Mask, ratios
from spanbench.analysis.trace.limits import Limits, find_limits
from spanbench.analysis.trace.span_tree import SpanTree, ViewUnavailableError, unavailable
from spanbench.analysis.views.base import View, ViewRequest, from_trace
from spanbench.conf.choices import TraceLevel
from spanbench.tracer.tree import NO_PARENT

_TOO_SMALL_NS = 1_000
"""Work that needs less than this is lost in the fixed cost of running any operator."""
_FIXED_CPU_NS, _FIXED_GPU_NS = 10_000, 3_000
"""A larger operator is allowed this much for its dispatch, or for its kernel's start."""

_MEASURES = (
    Column("time_ns", "Time", Unit.NS),
    Column("share", "Share", Unit.SHARE),
    Column("bound", "Bound"),
    Column("of_limit", "Of limit", Unit.SHARE),
    Column("flops_per_s", "Achieved", Unit.FLOPS_PER_S, optional=True),
    Column("bytes_per_s", "Bandwidth", Unit.BYTES_PER_S, optional=True),
    Column("uncounted_ns", "Uncounted", Unit.NS, optional=True),
    Column("flops_per_byte", "FLOP/B", Unit.NUMBER, optional=True),
    Column("limit_ns", "At limit", Unit.NS, optional=True),
    Column("overhead_ns", "Overhead", Unit.NS, optional=True),
    Column("flops", "FLOPs", Unit.FLOPS, optional=True),
    Column("bytes", "Bytes", Unit.BYTES, optional=True),
)


class _Work:
    """Divides the model's time into counted operators, uncounted ones, and the rest."""

    def __init__(self, tree: SpanTree) -> None:
        operators, moved = tree.is_kind("op") & tree.in_model, tree.attribute("op.bytes")
        if not operators.any():
            raise unavailable(tree.result, "operators", TraceLevel.LIBRARY)
        if np.isnan(moved[operators]).all():
            raise ViewUnavailableError(
                "this run has no operator costs: they come from `spanbench run` or `profile` with "
                "PyTorch, ONNX Runtime, TensorFlow or JAX; try --by op"
            )
        if tree.on_accelerator and not tree.device_ns.any():
            raise unavailable(tree.result, "GPU kernels", TraceLevel.SYSTEM)
        # A copy between the host and a GPU is limited by their link, which is not measured.
        crossing = tree.text_attribute("memcpy.direction").among("HtoD", "DtoH")
        crosses = tree.with_descendants(crossing.astype(float)) > 0
        self.counted: Mask = tree.outermost(operators & (moved > 0) & ~crosses)
        self.flops: Floats = np.nan_to_num(tree.attribute("op.flops")) * self.counted
        self.bytes: Floats = np.nan_to_num(moved) * self.counted
        # All the time inside an operator that has a count belongs to that operator.
        holder, spans = tree.nearest(self.counted), np.arange(tree.count)
        owner = np.where(holder == NO_PARENT, tree.nearest(operators), holder)
        own_ns = tree.device_ns if tree.on_accelerator else tree.self_ns
        self.time_ns = tree.gathered(
            own_ns * tree.in_model, np.where(owner == NO_PARENT, spans, owner)
        )
        # A kernel is work of some kind, even if no counted operator launched it.
        unknown = ~self.counted if tree.on_accelerator else operators & np.isnan(moved)
        self.uncounted_ns: Floats = self.time_ns * unknown
        self.owners: Mask = tree.in_model & ((owner == spans) | (owner == NO_PARENT))


def _table(tree: SpanTree, request: ViewRequest) -> Table:
    work, roof = _Work(tree), tree.result.roof
    heading, names = _names(tree, request)
    rows = Rows(tree, work.owners & (work.counted | (work.time_ns > 0)), names.codes)
    time_ns, uncounted_ns = rows.sum(work.time_ns), rows.sum(work.uncounted_ns)
    known_ns, has_counts = time_ns - uncounted_ns, rows.sum(work.counted) > 0
    moved = np.where(has_counts, rows.sum(work.bytes), np.nan)
    flops = np.where(has_counts & (uncounted_ns == 0), 0, np.nan)
    flops = np.fmax(flops, rows.sum_if_any(work.flops))
    limits = find_limits(tree, work.counted, work.time_ns, roof) if roof else None
    limit_ns, overhead_ns, bounds = _judge(tree, work, rows, limits)
    limit_ns[~has_counts] = np.nan
    timed = work.time_ns > 0
    found = rows_from(
        name=names.at(rows.first),
        time_ns=time_ns,
        share=ratios(time_ns, float(time_ns.sum())),
        bound=bounds,
        # A layer that set the roof is at 1 exactly, but for the rounding of a sum.
        of_limit=ratios(limit_ns, known_ns).round(9),
        flops_per_s=1e9 * ratios(rows.sum_if_any(work.flops * timed), known_ns),
        bytes_per_s=1e9 * ratios(rows.sum_if_any(work.bytes * timed), known_ns),
        uncounted_ns=rows.sum_if_any(work.uncounted_ns),
        flops_per_byte=ratios(rows.sum_if_any(work.flops), moved),
        limit_ns=limit_ns,
        overhead_ns=overhead_ns,
        flops=flops,
        bytes=moved,
    )
    return Table(
        VIEW.name,
        f"Roofline: what bounds each {heading.lower()}",
        [Column("name", heading), *_MEASURES],
        found,
        figures=[*_model_figures(tree, work, limit_ns), *(_roof_figures(limits) if limits else ())],
        notes=list(_notes(tree, work, limits)),
    ).sorted_by("time_ns")


def _names(tree: SpanTree, request: ViewRequest) -> tuple[str, Labels]:
    """Name the rows by layer, or by operator if that was asked for or there are no layers."""
    paths = layer_paths(tree, request.depth)
    if request.group != "op" and paths.texts != [NO_LAYER]:
        return "Layer", as_roles(tree, paths) if request.group == ROLE else paths
    names = inherited(tree.name, tree.nearest(tree.is_kind("op")))
    return "Operator", relabelled(names, names.texts, "(outside any operator)")


def _judge(
    tree: SpanTree, work: _Work, rows: Rows, limits: Limits | None
) -> tuple[Floats, Floats, list[str | None]]:
    """Return each row's time at the limit, its overhead, and what bounds it."""
    if limits is None:
        return np.full(rows.count, np.nan), np.full(rows.count, np.nan), [None] * rows.count
    limit_ns = np.maximum(limits.compute_ns, limits.memory_ns)
    fixed_ns = _FIXED_GPU_NS if tree.on_accelerator else _FIXED_CPU_NS
    most_ns = np.where(limit_ns < _TOO_SMALL_NS, np.inf, fixed_ns)
    overhead_ns = rows.sum(np.clip(work.time_ns - work.uncounted_ns - limit_ns, 0, most_ns))
    by_compute = limits.compute_ns > limits.memory_ns
    half_ns, sized_ns = rows.sum(work.time_ns) / 2, work.time_ns * (limit_ns > 0)
    bounds = np.select(
        [
            overhead_ns > half_ns,
            (rows.sum(work.uncounted_ns) >= half_ns) | (rows.sum(sized_ns) == 0),
            rows.sum(sized_ns * by_compute) > rows.sum(sized_ns) / 2,
        ],
        ["overhead", "", "compute"],
        "memory",
    )
    return rows.sum(limit_ns), overhead_ns, [bound or None for bound in bounds.tolist()]


def _model_figures(tree: SpanTree, work: _Work, limit_ns: Floats) -> Iterator[Figure]:
    batches = tree.is_kind("batch") & (tree.with_descendants(work.owners.astype(float)) > 0)
    samples = float(np.nansum(tree.attribute("batch.size")[batches]))
    time_ns, uncounted_ns = float(work.time_ns.sum()), float(work.uncounted_ns.sum())
    flops = float(work.flops.sum()) or (None if uncounted_ns else 0.0)
    moved, least_ns = float(work.bytes.sum()) or None, float(np.nansum(limit_ns)) or None

    def over(amount: float | None, whole: float) -> float | None:
        return amount / whole if whole and amount is not None else None

    yield Figure("flops_per_sample", "FLOPs per sample", Unit.FLOPS, over(flops, samples))
    yield Figure("bytes_per_sample", "Bytes per sample", Unit.BYTES, over(moved, samples))
    yield Figure("time_ns", "GPU time" if tree.on_accelerator else "Model time", Unit.NS, time_ns)
    yield Figure("of_limit", "Of limit", Unit.SHARE, over(least_ns, time_ns - uncounted_ns))
    yield Figure("uncounted_share", "Uncounted time", Unit.SHARE, over(uncounted_ns, time_ns))


def _roof_figures(limits: Limits) -> Iterator[Figure]:
    for number, (dtype, peak) in enumerate(limits.peaks.items()):
        key = f"{dtype}_peak_flops_per_s" if number else "peak_flops_per_s"
        yield Figure(key, f"Peak, {dtype}", Unit.FLOPS_PER_S, peak.used)
    for dtype, peak in limits.shortcut_peaks.items():
        title = f"Peak, {dtype} with shortcuts"
        yield Figure(f"{dtype}_shortcut_flops_per_s", title, Unit.FLOPS_PER_S, peak.used)
    rates = [bandwidth.used for bandwidth in limits.bandwidths.values()]
    yield Figure("memory_bytes_per_s", "Memory bandwidth", Unit.BYTES_PER_S, rates[-1])
    yield Figure("cache_bytes_per_s", "Fastest cache", Unit.BYTES_PER_S, rates[0])


def _notes(tree: SpanTree, work: _Work, limits: Limits | None) -> Iterator[str]:
    yield (
        "Of limit is the least time that the FLOPs and bytes need, divided by the time taken. "
        "FLOPs count only convolutions and matrix products, so a layer of costly functions, such "
        "as GELU, cannot reach 100%."
    )
    if tree.on_accelerator:
        yield "Times are those of the GPU's kernels. --by tax shows the host's overhead."
    if uncounted_ns := work.uncounted_ns.sum():
        rows = Rows(tree, work.uncounted_ns > 0, tree.name.codes)
        names = tree.name.at(rows.first[np.argsort(-rows.sum(work.uncounted_ns))])
        listed = ", ".join(str(name)[:60] for name in names[:3]) + (", …" if names[3:] else "")
        share = uncounted_ns / work.time_ns.sum()
        yield (
            f"{f'{share:.1%}' if share >= 0.001 else 'Under 0.1%'} of the time is in operators "
            f"whose cost is unknown ({listed}). The FLOPs, bytes and rates leave them out."
        )
    if limits is None or tree.result.roof is None:
        yield "This run lacks the machine's limits, so no bound is given."
        return
    if tree.result.roof.busy:
        yield "The machine was busy while its limits were measured, so they may be too low."
    yield from _notes_on_raising(limits)
    if unmeasured := limits.peaks.keys() - tree.result.roof.flops_per_s.keys():
        yield f"The peak for {', '.join(sorted(unmeasured))} was not measured; float32's is used."


def _notes_on_raising(limits: Limits) -> Iterator[str]:
    raised = {f"the {dtype} peak": peak for dtype, peak in limits.peaks.items()}
    raised["the bandwidth"] = max(
        limits.bandwidths.values(), key=lambda each: each.used / each.measured
    )
    for what, ceiling in raised.items():
        if ceiling.used > ceiling.measured:
            yield (
                f"An operator reached {ceiling.used / ceiling.measured:.2f} times {what} that was "
                "measured, so that limit is raised to what it reached."
            )
    for dtype, peak in limits.shortcut_peaks.items():
        yield (
            f"A convolution or causal attention reached {peak.used / peak.measured:.2f} times the "
            f"{dtype} peak. Such operators can skip multiplications, as Winograd's method does, so "
            "the limit is raised for them alone."
        )


VIEW = View(
    name="roofline",
    help="Does compute, memory or overhead bound each layer, and how far is it from that limit?",
    build=from_trace(_table, "operators", TraceLevel.LIBRARY),
    groups=("layer", "op", ROLE),
    depth_groups=("layer", ROLE),
    order=75,
)
