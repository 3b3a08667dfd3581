"""The Server section, which shows what a served model's own metrics said during the scored pass."""

import numpy as np

from spanbench.analysis.statistics.scored_pass import batch_columns
from spanbench.report.html.charts import SERIES, Chart, axis
from spanbench.report.html.page import Block, Section
from spanbench.store import layout
from spanbench.store.run_folder import Run
from spanbench.store.tables import read_table

_MAX_CHARTS = 8


def server_section(run: Run) -> Section:
    if not (path := run.folder / layout.SERVER_METRICS).is_file():
        return Section("Server", [])
    series: dict[str, list[tuple[float, float]]] = {}
    start_ns = int(batch_columns(run, "issued_ns")[0].min())
    for row in read_table(path, ["time_ns", "name", "value"]).to_pylist():
        at_s = max(0, (row["time_ns"] - start_ns) / 1e9)
        series.setdefault(row["name"], []).append((at_s, row["value"]))
    # A gauge that moved says more than one that did not.
    names = sorted(series, key=lambda name: not np.ptp([value for _, value in series[name]]))
    charts: list[Block] = [_chart(name, series[name]) for name in names[:_MAX_CHARTS]]
    return Section("Server", charts, "These are the server's own gauges, read once a second.")


def _chart(name: str, points: list[tuple[float, float]]) -> Chart:
    at_s, values = zip(*points, strict=True)
    line = {
        "mode": "lines+markers",
        "x": at_s,
        "y": values,
        "line": {"color": SERIES[0], "width": 2},
        "hovertemplate": "%{y:,.4~r} at %{x:.1f} s<extra></extra>",
    }
    axes = {"xaxis": axis("time since the first query (s)"), "yaxis": {"rangemode": "tozero"}}
    return Chart(name, [line], axes, height_px=220, half_width=True)
