"""Charts of throughput against latency, for a sweep over concurrency or rate."""

import itertools
from collections.abc import Sequence
from typing import Any

from spanbench.analysis.load_curves import LoadCurve, Point
from spanbench.analysis.sweep import Speed
from spanbench.report.findings.capacity import FIGURE_NAMES, describe_load, describe_speed
from spanbench.report.html.charts import (
    BAD,
    SERIES,
    TEXT,
    Chart,
    axis,
    log_axis,
    reference_line,
    time_unit,
)
from spanbench.report.units import duration_ns

_LINEAR_RANGE = 20
"""Times that span more than this factor get a logarithmic axis."""


def load_charts(curves: Sequence[LoadCurve]) -> list[Chart]:
    """Return a chart for each token time, and for the latency if it is bounded or is all there is.

    A cell with failed requests is not drawn, because its figures leave those requests out.
    """
    speeds = [speed for curve in curves for _, speed in curve.measured]
    figures = [name for name in FIGURE_NAMES if any(getattr(speed, name) for speed in speeds)]
    if len(figures) > 1 and not any("p99_ns" in curve.bounds.given for curve in curves):
        figures.remove("p99_ns")
    in_tokens = all(speed.tokens_per_second for speed in speeds)
    return [_chart(curves, name, in_tokens, half_width=len(figures) > 1) for name in figures]


def _chart(curves: Sequence[LoadCurve], figure: str, in_tokens: bool, half_width: bool) -> Chart:
    bounds_ns = sorted({ns for curve in curves if (ns := curve.bounds.given.get(figure))})
    drawn = [[each for each in curve.measured if getattr(each[1], figure)] for curve in curves]
    times_ns = [*bounds_ns, *(getattr(speed, figure) for points in drawn for _, speed in points)]
    unit, unit_ns = time_unit(max(times_ns))
    traces = [
        {
            "type": "scatter",
            "mode": "lines+markers+text",
            "name": curve.name,
            "x": [getattr(speed, figure) / unit_ns for _, speed in points],
            "y": [s.tokens_per_second if in_tokens else s.samples_per_second for _, s in points],
            **_styled(curve, points, colour),
        }
        for curve, points, colour in zip(curves, drawn, itertools.cycle(SERIES), strict=False)
        if points
    ]
    title = f"p99 {FIGURE_NAMES[figure]} ({unit})"
    is_wide = max(times_ns) > _LINEAR_RANGE * min(times_ns)
    layout = {
        "xaxis": log_axis(title, times_ns)
        if is_wide
        else axis(title, range=[0, 1.08 * max(times_ns) / unit_ns]),
        "yaxis": axis("tokens/s" if in_tokens else "samples/s", rangemode="tozero"),
        "shapes": [reference_line("x", bound_ns / unit_ns, BAD) for bound_ns in bounds_ns],
        "showlegend": len(curves) > 1,
    }
    load = "rate" if curves[0].key == "qps" else "number of users"
    note = f"Each point shows its {load}. A star is the best, and an open point breaks a bound."
    if bounds_ns:
        note += f" The dashed bound is {' or '.join(map(duration_ns, bounds_ns))}."
    name = f"Throughput against {FIGURE_NAMES[figure]}"
    return Chart(name, traces, layout, note, height_px=380, half_width=half_width)


def _styled(curve: LoadCurve, points: Sequence[tuple[Point, Speed]], colour: str) -> dict[str, Any]:
    best = curve.best
    symbols = [
        "star" if point is best else "circle" if point.is_within else "circle-open"
        for point, _ in points
    ]
    return {
        "text": [point.cell.values[curve.key] for point, _ in points],
        "textposition": "top left",
        "textfont": {"color": TEXT},
        "cliponaxis": False,
        "customdata": [
            f"{describe_load(curve, point)}\n{describe_speed(speed)}" for point, speed in points
        ],
        "hovertemplate": "%{customdata}<extra></extra>",
        "line": {"color": colour, "width": 1.5},
        "marker": {
            "color": colour,
            "opacity": 1,
            "symbol": symbols,
            "size": [17 if symbol == "star" else 9 for symbol in symbols],
            "line": {"color": colour, "width": 1.5},
        },
    }
