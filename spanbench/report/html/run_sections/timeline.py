"""A zoomable timeline of a typical query and of the slowest one, from stages down to kernels."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from spanbench.analysis.trace.intervals import Ints, Mask
from spanbench.analysis.trace.queries import find_queries
from spanbench.analysis.trace.span_tree import GPU_WORK, SpanTree
from spanbench.analysis.views.base import describe_source
from spanbench.analysis.views.registry import RunViews
from spanbench.report.html.charts import BAD, CARD, NEUTRAL, SERIES, Chart, axis, time_unit
from spanbench.report.html.labels import short_labels
from spanbench.report.html.page import Block, Section, Tabs
from spanbench.report.html.run_sections.launchers import launching_operators
from spanbench.report.units import counted, duration_ns
from spanbench.store.result import setting
from spanbench.tracer.tree import NO_PARENT, roots

MAX_HOST_SPANS = 1500
MAX_GPU_SPANS = 800
_MAX_ROWS_IN_BAND = 8
_MAX_STREAMS = 8
_TOOLTIP_CHARACTERS, _LABEL_CHARACTERS = 200, 40
_ROW_PX, _AXES_PX = 21, 70
_LEAST_QUERIES = 3
_SLOWEST = "Slowest"

_HOST_BANDS = {
    "Stages": ("query", "queue", "batch", "preprocess", "predict", "postprocess", "step"),
    "Blocks": ("block",),
    "Layers": ("layer",),
    "Operators": ("op",),
    "Launches": ("launch",),
    "Garbage": ("gc",),
}
_COLOURS = {
    "queue": SERIES[7],
    "block": SERIES[3],
    "layer": SERIES[0],
    "op": SERIES[2],
    "launch": SERIES[5],
    "kernel": SERIES[1],
    "memcpy": SERIES[4],
    "memset": SERIES[6],
    "gc": BAD,
}


@dataclass(frozen=True)
class _Band:
    name: str
    rows: list[list[int]]
    """The spans in each row."""


def timeline_section(views: RunViews) -> Section:
    if (tree := views.tree) is None:
        return Section("Timeline", [])
    chosen = {label: (tree, spans) for label, spans in _choices(tree).items()}
    # The uniform sample has the true median, but seldom the slowest query.
    if (whole := views.tree_with_slowest) and whole is not tree:
        for label, spans in _choices(whole).items():
            if label.startswith(_SLOWEST):
                chosen[label] = whole, spans
    panels = {label: [_chart(source, label, spans)] for label, (source, spans) in chosen.items()}
    blocks: list[Block] = [Tabs(panels)] if len(panels) > 1 else [*chain(*panels.values())]
    return Section("Timeline", blocks, describe_source(tree.result))


def median_of(fastest_first: Ints) -> int:
    """Return the middle one of some spans or times. Of two, it is the faster."""
    count = len(fastest_first)
    return int(fastest_first[count // 2 if count > 2 else 0])


def _choices(tree: SpanTree) -> dict[str, Mask]:
    root = roots(tree.parent)
    # A profile is about its calls, although it wraps each of them in a query.
    if tree.is_kind("batch").any() and not setting(tree.result, "calls"):
        queries = find_queries(tree)
        if queries.count >= _LEAST_QUERIES:
            served = queries.batches[queries.longest_batch[queries.by_latency()]]
            # The name sets it apart from the scored pass's median, elsewhere on the page.
            picks = _picks(served, "traced query")
            return {name: root == root[span] for name, span in picks.items()}
        # Offline has a single query, which is mostly queueing, so show batches instead.
        return _subtrees(tree, queries.batches, "traced batch")
    if len(calls := np.flatnonzero(tree.model_calls & tree.is_kind("predict"))):
        return _subtrees(tree, calls, "call")
    whole = ~tree.is_kind("load")
    choices = {"Whole trace": whole} if whole.any() else {}
    # An imported trace marks no calls, so a step that it repeats is treated as a call.
    outer = np.flatnonzero(tree.model_calls & tree.is_kind("block", "layer"))
    if len(outer) > 1:
        names = tree.name.codes[outer]
        longest = np.argmax(np.bincount(names, tree.duration_ns[outer]))
        if len(steps := outer[names == longest]) > 1:
            choices = _subtrees(tree, steps, str(tree.name[steps[0]])[:40]) | choices
    return choices


def _picks(fastest_first: Ints, noun: str) -> dict[str, int]:
    if len(fastest_first) == 1:
        return {f"The {noun}": fastest_first[0]}
    return {f"Median {noun}": median_of(fastest_first), f"{_SLOWEST} {noun}": fastest_first[-1]}


def _subtrees(tree: SpanTree, spans: Ints, noun: str) -> dict[str, Mask]:
    picks = _picks(spans[np.argsort(tree.duration_ns[spans], kind="stable")], noun)
    return {
        name: tree.nearest(np.arange(tree.count) == span) != NO_PARENT
        for name, span in picks.items()
    }


def _chart(tree: SpanTree, label: str, chosen: Mask) -> Chart:
    first_ns, last_ns = tree.start_ns[chosen].min(), tree.end_ns[chosen].max()
    trace_ids = np.unique(tree.trace_id.codes[chosen])
    # Also show garbage collection and GPU work that have no parent, as they delay the query.
    unowned = (tree.parent == NO_PARENT) & tree.is_kind("gc", *GPU_WORK)
    chosen = chosen | (unowned & (tree.end_ns > first_ns) & (tree.start_ns < last_ns))
    bands = _bands(tree, chosen)
    unit, unit_ns = time_unit(last_ns - first_ns)
    length = (last_ns - first_ns) / unit_ns

    by_colour: dict[str, list[tuple[int, float]]] = {}
    labels, position = {}, 0.0
    for band in bands:
        labels[position] = band.name
        for row in band.rows:
            for span in row:
                colour = _COLOURS.get(str(tree.kind[span]), NEUTRAL)
                by_colour.setdefault(colour, []).append((span, position))
            position += 1
        position += 0.5
    traces = [
        _bars(tree, placed, colour, first_ns, unit_ns) for colour, placed in by_colour.items()
    ]
    layout = {
        "meta": {"isTimeline": True, "narrow": {"yaxis": {"tickfont": {"size": 10}}}},
        "margin": {"t": 8},
        "barmode": "overlay",
        "showlegend": False,
        "xaxis": axis(unit, range=[0, length], minallowed=0, maxallowed=length, zeroline=False),
        "yaxis": {
            "tickvals": list(labels),
            "ticktext": list(labels.values()),
            "ticklabelstandoff": 6,
            "range": [position - 0.75, -0.75],
            "fixedrange": True,
            "showgrid": False,
            "zeroline": False,
        },
    }
    shown = [span for placed in by_colour.values() for span, _ in placed]
    note = _left_out(tree, chosen, shown)
    if len(trace_ids) == 1:
        note = f"Trace {tree.trace_id.texts[trace_ids[0]]}. {note}"
    title = f"{label}: {counted(int(chosen.sum()), 'span')} over {duration_ns(last_ns - first_ns)}"
    return Chart(title, traces, layout, note, int(_AXES_PX + _ROW_PX * position))


def _bands(tree: SpanTree, chosen: Mask) -> list[_Band]:
    on_gpu = tree.is_kind(*GPU_WORK)
    host = _longest(tree, chosen & ~on_gpu, MAX_HOST_SPANS)
    bands = [
        _Band(name, _rows(tree, host[tree.is_kind(*kinds)[host]]))
        for name, kinds in _HOST_BANDS.items()
    ]
    if len(work := _longest(tree, chosen & on_gpu, MAX_GPU_SPANS)):
        streams = np.nan_to_num(tree.attribute("gpu.stream")[work]).astype(np.int64)
        places = list(zip(tree.gpu[work].tolist(), streams.tolist(), strict=True))
        for gpu, stream in sorted(place for place, _ in Counter(places).most_common(_MAX_STREAMS)):
            spans = work[(tree.gpu[work] == gpu) & (streams == stream)]
            bands.append(_Band(f"GPU {gpu} stream {stream}", _rows(tree, spans)))
    return [band for band in bands if band.rows]


def _longest(tree: SpanTree, chosen: Mask, most: int) -> Ints:
    spans = np.flatnonzero(chosen)
    return spans[np.argsort(-tree.duration_ns[spans], kind="stable")[:most]]


def _rows(tree: SpanTree, spans: Ints) -> list[list[int]]:
    """Put each span in the first row that is free when it starts, so that nested spans stack."""
    rows: list[list[int]] = []
    for span in spans[np.lexsort((spans, -tree.end_ns[spans], tree.start_ns[spans]))].tolist():
        free = (row for row in rows if tree.end_ns[row[-1]] <= tree.start_ns[span])
        if row := next(free, None):
            row.append(span)
        elif len(rows) < _MAX_ROWS_IN_BAND:
            rows.append([span])
    return rows


def _bars(
    tree: SpanTree, placed: list[tuple[int, float]], colour: str, origin_ns: int, unit_ns: float
) -> dict[str, Any]:
    spans = np.array([span for span, _ in placed])
    whole_names, kinds = [str(name) for name in tree.name.at(spans)], tree.kind.at(spans)
    names = short_labels(whole_names, _TOOLTIP_CHARACTERS)
    shapes = tree.text_attribute("op.input_shapes").at(spans)
    operators = launching_operators(tree).at(spans)
    details = []
    for span, name, kind, layer, shape, operator in zip(
        spans, whole_names, kinds, tree.layer.at(spans), shapes, operators, strict=True
    ):
        lines = [
            f"{kind}, {duration_ns(tree.duration_ns[span])}",
            operator and kind in GPU_WORK and f"launched by {operator}",
            layer and layer != name and f"in {layer}",
            shape,
        ]
        details.append("\n".join(line[:_TOOLTIP_CHARACTERS] for line in lines if line))
    return {
        "type": "bar",
        "orientation": "h",
        "base": (tree.start_ns[spans] - origin_ns) / unit_ns,
        "x": tree.duration_ns[spans] / unit_ns,
        "y": [position for _, position in placed],
        "width": 0.92,
        "hovertext": short_labels(list(map(_label, whole_names, kinds)), _LABEL_CHARACTERS),
        "customdata": list(zip(names, details, strict=True)),
        "hovertemplate": "<b>%{customdata[0]}</b><br>%{customdata[1]}<extra></extra>",
        "textposition": "none",
        "marker": {"color": colour, "line": {"width": 0.3, "color": CARD}},
    }


def _label(name: str, kind: str | None) -> str:
    """Return a short label, because a label is shown only if it fits inside its bar."""
    if kind == "layer":
        return ".".join(name.split(".")[-2:])
    return name.removeprefix("aten::")


def _left_out(tree: SpanTree, chosen: Mask, shown: list[int]) -> str:
    hidden = chosen.copy()
    hidden[shown] = False
    if not hidden.any():
        return ""
    return (
        f"This leaves out {counted(int(hidden.sum()), 'span')} of at most "
        f"{duration_ns(tree.duration_ns[hidden].max())}, the shortest or most deeply nested."
    )
