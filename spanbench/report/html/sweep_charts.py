"""A sweep's charts. Only a cell with a `speed` is ever drawn as a number."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from spanbench.analysis.sweep import Speed, SweepCell, SweepResults
from spanbench.analysis.table import Unit
from spanbench.conf.vary import describe_values
from spanbench.report.findings.capacity import describe_speed
from spanbench.report.html.charts import (
    BAD,
    NEUTRAL,
    SERIES,
    TEXT,
    Chart,
    axis,
    bar_chart,
    log_axis,
    reference_line,
    shortened,
    time_unit,
)
from spanbench.report.tables.sweep import status_word
from spanbench.report.units import duration_ns, format_cell

MAX_HEAT_MAPS = 24
MAX_OPERATOR_BARS = 60
_INK = "#16191d"
"""The colour of a heat map's numbers. Its cells are light in both themes, so this is dark."""
_ROW_PX, _AXES_PX = 44, 100


@dataclass(frozen=True)
class Metric:
    field: str
    """The name of a field of `Speed`."""
    title: str
    unit: Unit
    colours: tuple[str, str]


_GREENS, _ORANGES = ("#e3f2e8", "#6fc690"), ("#fdeede", "#f2a068")
METRICS = (
    Metric("samples_per_second", "Samples/s", Unit.NUMBER, _GREENS),
    Metric("tokens_per_second", "Tokens/s", Unit.NUMBER, _GREENS),
    Metric("first_token_p99_ns", "p99 first token", Unit.NS, _ORANGES),
    Metric("per_output_token_p99_ns", "p99 per output token", Unit.NS, _ORANGES),
    Metric("p99_ns", "p99 latency", Unit.NS, _ORANGES),
    Metric("p50_ns", "p50 latency", Unit.NS, _ORANGES),
    Metric("peak_memory_bytes", "Peak memory", Unit.BYTES, ("#e6eefa", "#86aeea")),
)
PEAK_METRIC = replace(METRICS[0], field="rate", title="Peak queries/s")


def heat_maps(sweep: SweepResults, metric: Metric) -> list[Chart]:
    """Return heat maps over the two longest axes, all on one colour scale.

    There is a map for each combination of the other axes, and none if no cell has the metric.
    """
    axes = sweep.state.axes
    longest = sorted(axes, key=lambda key: -len(axes[key]))
    across, down = longest[0], next(iter(longest[1:]), None)
    facets: dict[str, list[SweepCell]] = {}
    for cell in sweep.cells:
        others = {key: cell.values[key] for key in axes if key not in (across, down)}
        facets.setdefault(describe_values(others), []).append(cell)
    shades = [shade for cell in sweep.cells if (shade := _shade(cell, metric)) is not None]
    if not shades:
        return []
    # The scale spans at least a factor of two, so that noise does not look like a difference.
    scale = min(shades), max(*shades, min(shades) + math.log10(2))
    left_out = len(facets) - MAX_HEAT_MAPS
    return [
        Chart(
            ", ".join(filter(None, (metric.title, name))),
            *_heat_map(cells, metric, across, down, scale),
            note=f"{left_out} more maps are left out."
            if number == MAX_HEAT_MAPS < len(facets)
            else "",
            height_px=_AXES_PX + _ROW_PX * (len(axes[down]) if down else 1),
            half_width=len(facets) > 1,
        )
        for number, (name, cells) in enumerate(list(facets.items())[:MAX_HEAT_MAPS], start=1)
    ]


def _shade(cell: SweepCell, metric: Metric) -> float | None:
    """Return the logarithm of the metric, because its values often span several powers of ten."""
    value = getattr(cell.speed, metric.field, None)
    return None if value is None else math.log10(max(value, 1e-9))


def _heat_map(
    cells: Sequence[SweepCell],
    metric: Metric,
    across: str,
    down: str | None,
    scale: tuple[float, float],
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    by_place = {(cell.values[across], cell.values[down] if down else ""): cell for cell in cells}
    columns, rows = (list(dict.fromkeys(names)) for names in zip(*by_place, strict=True))
    grid = [[by_place[column, row] for column in columns] for row in rows]
    trace = {
        "type": "heatmap",
        "z": [[_shade(cell, metric) for cell in row] for row in grid],
        "text": [[_written(cell, metric) if cell.speed else "" for cell in row] for row in grid],
        "customdata": [[describe_values(cell.values) for cell in row] for row in grid],
        "texttemplate": "%{text}",
        "textfont": {"size": 13, "color": _INK},
        "hovertemplate": "%{customdata}: %{text}<extra></extra>",
        "hoverongaps": False,
        "colorscale": list(enumerate(metric.colours)),
        "zmin": scale[0],
        "zmax": scale[1],
        "showscale": False,
        "xgap": 3,
        "ygap": 3,
    }
    gaps = [
        {"x": x, "y": y, "text": _written(cell, metric), "showarrow": False, "font": {"color": BAD}}
        for y, row in enumerate(grid)
        for x, cell in enumerate(row)
        if not cell.speed
    ]
    layout = {
        "xaxis": _named_places(across, columns, range=[-0.5, len(columns) - 0.5]),
        "yaxis": _named_places(down or "", rows, range=[len(rows) - 0.5, -0.5]),
        "annotations": gaps,
    }
    return [trace], layout


def _written(cell: SweepCell, metric: Metric) -> str:
    if cell.speed:
        return format_cell(getattr(cell.speed, metric.field), metric.unit)
    return "not timed" if cell.status == "ok" else status_word(cell)


def _named_places(title: str, names: Sequence[str], **settings: Any) -> dict[str, Any]:
    ticks = {"tickvals": list(range(len(names))), "ticktext": [shortened(n) for n in names]}
    return axis(title, showgrid=False, zeroline=False, fixedrange=True, **ticks, **settings)


def frontier_chart(sweep: SweepResults) -> Chart:
    unit, unit_ns = time_unit(max(cell.speed.p99_ns for cell in sweep.cells if cell.speed))
    workloads, traces = sweep.workloads(), []
    for workload, colour in zip(workloads, itertools.cycle(SERIES), strict=False):
        frontier, name = workload.frontier, workload.name or "frontier"
        beaten = [each for each in workload.measured if each not in frontier]
        for points, symbol, style in (
            (
                frontier,
                "circle",
                {"mode": "lines+markers", "line": {"color": colour, "shape": "hv"}},
            ),
            (beaten, "circle-open", {"mode": "markers", "showlegend": False}),
            (workload.ranked[:1], "star", {"mode": "markers+text", "showlegend": False}),
        ):
            traces.append(
                {
                    "type": "scatter",
                    "name": name,
                    "legendgroup": name,
                    "x": [speed.p99_ns / unit_ns for _, speed in points],
                    "y": [speed.rate for _, speed in points],
                    "text": [workload.setting_of(cell) for cell, _ in points],
                    "textposition": "top center",
                    "textfont": {"color": TEXT},
                    "cliponaxis": False,
                    "customdata": [_described(cell, speed) for cell, speed in points],
                    "hovertemplate": "%{customdata}<extra></extra>",
                    "marker": {
                        "color": colour,
                        "symbol": symbol,
                        "size": 15 if symbol == "star" else 8,
                    },
                    **style,
                }
            )
    speeds = [cell.speed for cell in sweep.cells if cell.speed]
    rate = "peak queries/s" if sweep.finds_peak else "samples/s"
    layout: dict[str, Any] = {
        "xaxis": log_axis(f"p99 latency ({unit})", [each.p99_ns for each in speeds]),
        "yaxis": log_axis(rate, [each.rate for each in speeds]),
        "showlegend": len(workloads) > 1,
    }
    note = "Lines join the settings that no other beats on both axes. A star is the best"
    if bound_ms := sweep.state.bound_ms:
        layout["shapes"] = [reference_line("x", bound_ms * 1e6 / unit_ns, NEUTRAL)]
        note += f" within the dashed bound of {duration_ns(bound_ms * 1e6)}"
    drawn = [trace for trace in traces if trace["x"]]
    return Chart("Latency-throughput frontier", drawn, layout, f"{note}.", height_px=440)


def _described(cell: SweepCell, speed: Speed) -> str:
    return f"{describe_values(cell.values)}\n{describe_speed(speed)}"


def operators_chart(sweep: SweepResults) -> Chart:
    traced = [cell for cell in sweep.cells if cell.operators]
    cells = traced[:MAX_OPERATOR_BARS]
    totals: Counter[str] = Counter()
    shares = [{operator.name: operator.share for operator in cell.operators} for cell in cells]
    for of_cell in shares:
        totals.update(of_cell)
    series = {
        name: [100 * of_cell[name] if name in of_cell else None for of_cell in shares]
        for name, _ in totals.most_common(len(SERIES))
    }
    return bar_chart(
        "Where each cell's time goes",
        [describe_values(cell.values) for cell in cells],
        series,
        "% of model time",
        note=f"The first {len(cells)} of {len(traced)} cells." if cells != traced else "",
    )
