"""The findings that need a trace, which are about what happens inside the model."""

import re
from collections.abc import Iterator
from typing import Any

from spanbench.analysis.commands import command_to_repeat
from spanbench.analysis.table import Row, Unit
from spanbench.analysis.trace.grouping import MODEL, NO_LAYER, ROLE
from spanbench.analysis.trace.stage_names import GC, POSTPROCESS
from spanbench.analysis.views.registry import RunViews
from spanbench.conf.choices import TraceLevel
from spanbench.report.findings.finding import LESS_GARBAGE, MEMORY, Finding, again, named, show
from spanbench.report.units import percent, size_bytes
from spanbench.store.result import setting
from spanbench.store.traits import trace_traits

_STAGES = {
    POSTPROCESS: (0.2, "Return less from the model, or move the post-processing into it."),
    GC: (0.05, LESS_GARBAGE),
}
_LEAST_STAGE_NS = 50_000
"""A shorter stage is mostly the fixed cost of any call, and of tracing it."""
_MUCH_OVERHEAD, _MUCH_IDLENESS, _MUCH_COPYING = 0.25, 0.3, 0.2
_LEAST_TAX_NS = 500_000
"""Less than this in a call may be only the cost of entering a runtime."""
_SOME_DISPATCH = 0.05
_LARGE_LAYER, _FAR_BELOW = 0.15, 0.15
_DOMINANT, _TIMES_THE_NEXT = 0.5, 2
_SPIKE_BYTES = 50e6
_COPYING = re.compile(r"copy|clone|contiguous|transpose|concat|::cat$|reorder", re.IGNORECASE)


def stages(views: RunViews) -> Iterator[Finding]:
    for row in views.table("stage").rows:
        least, advice = _STAGES.get(row["name"], (None, ""))
        if (
            least
            and (share := row["share"] or 0) >= least
            and row["per_query_ns"] > _LEAST_STAGE_NS
        ):
            text = f"{row['name'].capitalize()} takes {percent(share)} of the mean query's latency."
            yield Finding("stage", text, advice, share, show(views.run, "stage"), "stage")


def overhead(views: RunViews) -> Iterator[Finding]:
    """Find time that goes on Python and on dispatch, which an exported graph would not spend."""
    run, table, export = views.run, views.table("tax"), _export(views)
    traced_share = tax_share = table.figure("tax_share") or 0
    is_eager = bool(trace_traits(run).overhead_advice)
    if is_eager and (limits := views.table_if_any("roofline")) and limits.figure("time_ns"):
        overhead_ns = sum(each["overhead_ns"] or 0 for each in limits.rows)
        traced_share = max(tax_share, overhead_ns / limits.figure("time_ns"))
    # The profiler's own cost counts as overhead, so all of it is taken off.
    cost = max(1, run.trace.overhead.ratio) if run.trace and run.trace.overhead else 1
    if 1 - (1 - traced_share) * cost < _MUCH_OVERHEAD or views.open_trace().on_accelerator:
        return
    text = f"{percent(tax_share)} of traced model time is outside any operator"
    advice = "An exported graph runs no Python between its operators."
    advice += "" if export else " Larger batches share that cost."
    command = again(run, "tax", **export) if export else show(run, "tax")
    leaders = (each.rows[0] for each in (table, views.table("tax", ROLE)))
    if row := next((r for r in leaders if _is_layer(r) and r["share"] > 0.6 * traced_share), None):
        text += f", most of it in layer {named(row['name'])}"
        advice = "Look in that layer for Python code, waiting or I/O."
        advice += " An export drops its Python code." * bool(export)
    elif not is_eager:
        if table.figure("tax_ns") < _LEAST_TAX_NS * views.open_trace().model_calls.sum():
            return
        advice = "Look for Python code, waiting or I/O between the operators."
    elif (dispatch := traced_share - tax_share) >= _SOME_DISPATCH:
        text += f", and {percent(dispatch)} is the fixed cost of small operators"
    saving = traced_share * _model_share(views)
    yield Finding("overhead", f"{text}.", advice, saving, command, "tax", value=tax_share)


def copies(views: RunViews) -> Iterator[Finding]:
    run = views.run
    if views.open_trace().on_accelerator:
        table = views.table("kernel")
        share = sum(row["share"] or 0 for row in table.rows if row["kind"] == "memcpy")
        if share >= _MUCH_COPYING:
            text = f"Copies take {percent(share)} of the GPU's busy time."
            advice = "Keep data on the GPU, send smaller types, or copy from pinned memory."
            saving = share * (1 - (table.figure("idle_share") or 0))
            command = show(run, "kernel", "--group", "op")
            yield Finding("copies", text, advice, saving, command, "kernel", value=share)
        return
    rows = [row for row in views.table("op").rows if _COPYING.search(row["name"])]
    # A transposed convolution computes, whatever its name says.
    rows = [row for row in rows if "conv" not in row["name"].lower()]
    if (share := sum(row["share"] or 0 for row in rows)) >= _MUCH_COPYING:
        text = f"Copies, led by {named(rows[0]['name'])}, take {percent(share)} of model time."
        advice = "Keep one layout and type throughout, and drop copies that change nothing."
        export = _export(views)
        if export:
            advice += " An export removes some of them."
        command = again(run, "op", **export) if export else show(run, "op", "--group", "layer")
        saving = share * _model_share(views)
        yield Finding("copies", text, advice, saving, command, "op", value=share)


def below_limit(views: RunViews) -> Iterator[Finding]:
    run, table = views.run, views.table("roofline", ROLE)
    busy = 1 - _idle_share(views)
    # One slow layer would be hidden in the mean of its role.
    for row in (*table.rows, *views.table("roofline").rows):
        share, reached = row["share"] or 0, row["of_limit"]
        # Without FLOPs, the limit of a layer such as GELU is one that no kernel could reach.
        is_judged = row["bound"] in ("compute", "memory") and row["flops"]
        if is_judged and share >= _LARGE_LAYER and reached is not None and reached < _FAR_BELOW:
            text = (
                f"{table.columns[0].title} {named(row['name'])} takes {percent(share)} of model "
                f"time, and reaches only {percent(reached)} of its {row['bound']} limit."
            )
            advice, changes = _faster_kernels(views)
            command = (
                again(run, "roofline", **changes)
                if changes
                else show(run, "op", "--group", "shape")
            )
            saving = share * (1 - reached) * busy * _model_share(views)
            yield Finding("below_limit", text, advice, saving, command, "roofline", value=share)
            return


def idle_gpu(views: RunViews) -> Iterator[Finding]:
    run = views.run
    if (idle := _idle_share(views)) >= _MUCH_IDLENESS:
        text = f"The GPU is idle for {percent(idle)} of the time, waiting for the host."
        advice, command = "Larger batches give it more work for each launch.", show(run, "kernel")
        compiles = "--option compile" in (trace_traits(run).overhead_advice or "")
        if compiles and not setting(run, "generation") and setting(run, "workers") in (None, 1):
            advice = "CUDA graphs launch a whole call at once, and larger batches share the cost."
            command = again(run, "kernel", options={"compile": "reduce-overhead"})
        elif setting(run, "scenario") == "SingleStream":
            command = again(run, "kernel", scenario="Offline")
        yield Finding("idle_gpu", text, advice, idle, command, "kernel")


def dominant_part(views: RunViews) -> Iterator[Finding]:
    """Name a layer or block that dwarfs the rest, if nothing shows whether it has to."""
    run, on_gpu = views.run, views.open_trace().on_accelerator
    limits = views.table_if_any("roofline", "layer")
    judged = {row["name"] for row in limits.rows if row["bound"]} if limits else set()
    for noun, by, group in [("Layer", "kernel", "layer")] if on_gpu else _HOST_PARTS:
        table = views.table_if_any(by, group)
        rows = sorted(
            filter(_is_layer, table.rows if table else ()), key=lambda r: -(r["share"] or 0)
        )
        first, second = ([row["share"] or 0 for row in rows] + [0, 0])[:2]
        # A block with no other beside it may be the whole call, and a lone layer is the model.
        is_part = second or (by == "block" and first < 0.95)
        if first >= max(_DOMINANT, _TIMES_THE_NEXT * second) and is_part:
            if rows[0]["name"] in judged or rows[0]["name"] in ("prefill", "decode"):
                return
            whole = "the GPU's busy time" if on_gpu else "model time"
            text = f"{noun} {named(rows[0]['name'])} takes {percent(first)} of {whole}."
            advice, command = "Speed it up first.", show(run, "op", "--group", "layer")
            if run.trace and not TraceLevel.parse(run.trace.level).includes(TraceLevel.LIBRARY):
                advice = "A trace of its operators shows whether it computes, copies or waits."
                command = again(run, by, trace_level="library")
            saving = first * (1 - _idle_share(views)) * _model_share(views)
            yield Finding("dominant", text, advice, saving, command, by, value=first)
            return


_HOST_PARTS = [("Layer", "layer", "name"), ("Block", "block", None)]


def memory(views: RunViews) -> Iterator[Finding]:
    if not (table := views.table("memory")).rows:
        return
    row, call_bytes = table.rows[0], table.figure("call_peak_bytes")
    own_bytes = min(row["allocated_bytes"], row["peak_bytes"] or 0)
    if own_bytes >= max(_SPIKE_BYTES, (call_bytes or 0) / 2) and row["name"] != NO_LAYER:
        text = (
            f"{table.columns[0].title} {named(row['name'])} raises memory in use by "
            f"{size_bytes(row['peak_bytes'])}; a whole call's peak is {size_bytes(call_bytes)}."
        )
        advice = "Work in place or in chunks there, or use smaller batches."
        command = show(views.run, "memory", "--group", "op")
        if (largest := setting(views.run, "max_batch_size") or 1) > 1 and views.run.performance:
            command = again(views.run, "memory", max_batch_size=largest // 2)
        saving = own_bytes / max(call_bytes or 0, own_bytes)
        yield Finding(
            "memory", text, advice, saving, command, "memory", MEMORY, row["peak_bytes"], Unit.BYTES
        )


def _export(views: RunViews) -> dict[str, Any]:
    """Return the settings that run the model as an exported graph, if its backend names some."""
    run = views.run
    # A model that is a layer has the empty path. A plain function cannot be exported.
    if "" not in views.open_trace().layer.texts or command_to_repeat(run) is None:
        return {}
    target = re.search(r"--backend (\w+)", trace_traits(run).overhead_advice or "")
    if not target or setting(run, "generation") or setting(run, "dtype") == "bfloat16":
        return {}
    own_options = dict.fromkeys(("compile", "channels_last", "kernel_source"))
    return {"backend": target[1], "options": own_options}


def _faster_kernels(views: RunViews) -> tuple[str, dict[str, Any]]:
    run = views.run
    if setting(run, "device") == "cpu" and setting(run, "dtype") in ("float16", "bfloat16"):
        return "Many CPUs have no fast kernels for this precision.", {"dtype": "float32"}
    if setting(run, "device") == "cpu" and (export := _export(views)):
        return "Another backend may have a better kernel for these shapes.", export
    return "Its shapes, its layout or a small batch may keep it from a fast kernel.", {}


def _is_layer(row: Row) -> bool:
    return row["name"] not in (MODEL, NO_LAYER)


def _idle_share(views: RunViews) -> float:
    table = views.table_if_any("kernel")
    return float(table.figure("idle_share") or 0) if table else 0


def _model_share(views: RunViews) -> float:
    """Return the share of the batches' time that is spent in the model."""
    tree = views.open_trace()
    batches_ns = float(tree.total_ns[tree.is_kind("batch")].sum())
    return min(1, float(tree.total_ns[tree.model_calls].sum()) / batches_ns) if batches_ns else 1
