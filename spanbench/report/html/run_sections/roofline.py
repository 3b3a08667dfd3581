"""The roofline chart, which places each layer under the machine's limits."""

from collections.abc import Sequence

from spanbench.analysis.table import Row, Table, Unit
from spanbench.analysis.views.registry import RunViews
from spanbench.report.html.charts import NEUTRAL, SERIES, TEXT, Chart, Trace, log_axis
from spanbench.report.html.page import Block, Tabs
from spanbench.report.units import format_cell

_COLOURS = {"compute": SERIES[0], "memory": SERIES[1], "overhead": SERIES[2], None: NEUTRAL}
_MARGIN = 2
"""The roofs reach past the outermost point by this factor."""


def roofline_blocks(views: RunViews) -> list[Block]:
    """Return the chart and its table, or nothing if the trace has no costs."""
    if (table := views.table_if_any("roofline")) is None:
        return []
    if roles := views.roles_if_clearer("roofline"):
        return [Tabs({"By role": _chart_and_table(roles), "By layer": _chart_and_table(table)})]
    return _chart_and_table(table)


def _chart_and_table(table: Table) -> list[Block]:
    rows = [row for row in table.rows if row["flops_per_s"] and row["flops_per_byte"]]
    return [_chart(table, rows), table] if rows and table.figure("peak_flops_per_s") else [table]


def _chart(table: Table, rows: Sequence[Row]) -> Chart:
    peaks = [each for each in table.figures if each.unit is Unit.FLOPS_PER_S]
    bandwidths = [each for each in table.figures if each.unit is Unit.BYTES_PER_S]
    top = max(table.figure(each.key) for each in peaks)
    memory, cache = table.figure("memory_bytes_per_s"), table.figure("cache_bytes_per_s")
    intensities = [row["flops_per_byte"] for row in rows]
    left = min(*intensities, table.figure("peak_flops_per_s") / cache) / _MARGIN
    right = max(*intensities, top / memory) * _MARGIN
    roofs = []
    for number, figure in enumerate([*peaks, *bandwidths]):
        rate = table.figure(figure.key)
        if figure.unit is Unit.FLOPS_PER_S:
            corners = [(max(left, rate / cache), rate), (right, rate)]
        else:
            corners = [(left, left * rate), (top / rate, top)]
        dash = ("solid", "dash", "dot", "dashdot", "longdash")[number % 5]
        roofs.append(_line(f"{figure.title}: {format_cell(rate, figure.unit)}", corners, dash))
    largest_share = max(row["share"] for row in rows)
    points = [
        _points(bound, members, largest_share)
        for bound in _COLOURS
        if (members := [row for row in rows if row["bound"] == bound])
    ]
    heights = [top, left * memory, *(row["flops_per_s"] for row in rows)]
    layout = {
        "hovermode": "closest",
        "xaxis": log_axis("FLOPs for each byte moved", [left, right]),
        "yaxis": log_axis("achieved GFLOP/s", heights),
    }
    note = (
        "A larger point takes more of the time. A point above the line of the memory has its data "
        "in a cache. Layers with no convolution or matrix product are only in the table."
    )
    return Chart("Roofline", [*roofs, *points], layout, note, height_px=440)


def _line(name: str, corners: Sequence[tuple[float, float]], dash: str) -> Trace:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": name,
        "x": [intensity for intensity, _ in corners],
        "y": [rate / 1e9 for _, rate in corners],
        "line": {"color": TEXT, "width": 1.5, "dash": dash},
        "hoverinfo": "skip",
    }


def _points(bound: str | None, rows: Sequence[Row], largest_share: float) -> Trace:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": f"bound by {bound}" if bound else "mostly uncounted",
        "x": [row["flops_per_byte"] for row in rows],
        "y": [row["flops_per_s"] / 1e9 for row in rows],
        "customdata": [
            [row["name"], *(format_cell(row[key], Unit.SHARE) for key in ("of_limit", "share"))]
            for row in rows
        ],
        "marker": {
            "color": _COLOURS[bound],
            "opacity": 0.7,
            "size": [6 + 14 * (row["share"] / largest_share) ** 0.5 for row in rows],
        },
        "hovertemplate": "<b>%{customdata[0]}</b><br>%{y:,.3~r} GFLOP/s, %{customdata[1]} of its "
        "limit<br>%{customdata[2]} of the time<extra></extra>",
    }
