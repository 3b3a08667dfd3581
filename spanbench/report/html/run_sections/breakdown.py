"""The Time, Efficiency and Memory sections, which show the views as charts and tables."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from spanbench.analysis.table import Row, Table, Unit
from spanbench.analysis.trace.grouping import ROLE
from spanbench.analysis.views.base import Tab, View
from spanbench.analysis.views.registry import RunViews, all_views
from spanbench.errors import InputError
from spanbench.report.html.charts import (
    LABEL_CHARACTERS,
    Chart,
    axis,
    bar_chart,
    log_axis,
    time_unit,
)
from spanbench.report.html.labels import short_labels
from spanbench.report.html.page import Block, Paragraph, Section, Tabs
from spanbench.report.html.run_sections.launchers import with_launchers
from spanbench.report.units import format_cell
from spanbench.store import layout
from spanbench.store.result import is_served
from spanbench.store.run_folder import Run
from spanbench.store.tables import read_columns

_BARS = 12
_MAX_POINTS = 300
_COLOURED_NAMES = 7
_LEAST_TIME_SHARE = 1e-4
_TOOLTIP_CHARACTERS = 200
_KERNELS_BY_OPERATOR = Tab("Kernels by operator", "total_ns", "GPU time in the whole trace", "op")


def time_section(views: RunViews) -> Section:
    return _section_of_tabs(views, "Time")


def efficiency_section(views: RunViews) -> Section:
    charts = []
    if operators := views.table_if_any("op", "shape"):
        on_gpu = views.table_if_any("kernel") is not None
        rows = [row for row in operators.rows if row["flops"]]
        charts += _efficiency("Operator", rows, "device_ns" if on_gpu else "total_ns")
    if kernels := views.table_if_any("kernel"):
        charts += _efficiency("Kernel", list(kernels.rows), "total_ns")
    note = "Points at the lower right take long and compute slowly, so optimise them first."
    return Section("Efficiency", charts, note)


def memory_section(views: RunViews) -> Section:
    if is_served(views.run):
        # The only process that was measured is our client.
        return Section("Memory", [])
    tabs = _section_of_tabs(views, "Memory")
    note = [Paragraph(tabs.note)] if tabs.note else []
    return Section(tabs.title, [*_resident_memory(views.run), *note, *tabs.blocks])


def _section_of_tabs(views: RunViews, title: str) -> Section:
    """Return the section `title`, with each of its tabs that the run has data for."""
    tables = [
        (tab, table) for view in all_views().values() for tab, table in _tabs_of(views, view, title)
    ]
    # If all the tables describe the same pass, the section says so once.
    sources = {table.source for _, table in tables}
    shared_source = sources.pop() if len(sources) == 1 else ""
    panels: dict[str, list[Block]] = {
        tab.label: [*_bars(table, tab), replace(table, source="") if shared_source else table]
        for number, (tab, table) in enumerate(tables, 1)
        # A view may fall back to a later tab's grouping, as memory does if there are no layers.
        if all(table != later for _, later in tables[number:])
    }
    return Section(title, [Tabs(panels)] if panels else [], shared_source)


def _tabs_of(views: RunViews, view: View, section: str) -> Iterator[tuple[Tab, Table]]:
    tabs, is_gpu_view = list(view.tabs), view.name == "kernel"
    if is_gpu_view and views.tree and views.tree.is_kind("op").any():
        tabs.insert(1, _KERNELS_BY_OPERATOR)
    if ROLE in view.groups and tabs and views.roles_if_clearer(view.name):
        tabs.insert(0, replace(tabs[0], label=f"{tabs[0].label} by role", group=ROLE))
    for tab in tabs:
        if tab.section == section and (table := views.table_if_any(view.name, tab.group)):
            lists_kernels = is_gpu_view and tab.group is None
            yield tab, with_launchers(table, views.open_trace()) if lists_kernels else table


def _bars(table: Table, tab: Tab) -> list[Chart]:
    key = tab.column
    rows = [row for row in table.sorted_by(key).rows if (row.get(key) or 0) > 0]
    if len(rows) < 2:
        return []
    column = next(column for column in table.columns if column.key == key)
    unit, size = _axis_unit(column.unit, rows[0][key])
    name_key, by_shape = table.columns[0].key, table.columns[1].key == "shapes"
    labels = [
        f"{row[name_key]} {row['shapes'] or ''}" if by_shape else str(row[name_key])
        for row in rows[:_BARS]
    ]
    title = tab.chart_title
    if len(rows) > _BARS:
        title += f", top {_BARS} of {len(table.rows):,}"
    values = [row[key] / size for row in rows[:_BARS]]
    return [bar_chart(title, labels, {column.title: values}, unit)]


def _axis_unit(unit: Unit, largest: float) -> tuple[str, float]:
    """Return the unit in which to draw values of up to `largest`, and that unit's size."""
    match unit:
        case Unit.NS:
            return time_unit(largest)
        case Unit.BYTES:
            return ("MB", 1e6) if largest >= 2e6 else ("kB", 1e3)
        case Unit.SHARE:
            return "%", 0.01
    return unit.value, 1


def _efficiency(noun: str, rows: list[Row], time_key: str) -> list[Chart]:
    rows = [row for row in rows if row["flops_per_s"] and row[time_key]]
    if not rows:
        return []
    rows.sort(key=lambda row: -row[time_key])
    unit, unit_ns = time_unit(rows[0][time_key])
    shown = [r for r in rows[:_MAX_POINTS] if r[time_key] >= _LEAST_TIME_SHARE * rows[0][time_key]]
    coloured = list(dict.fromkeys(row["name"] for row in shown))[:_COLOURED_NAMES]
    labels = dict(zip(coloured, short_labels(coloured, LABEL_CHARACTERS), strict=True))
    groups: dict[str | None, list[Row]] = defaultdict(list)
    for row in shown:
        groups[row["name"] if row["name"] in coloured else None].append(row)
    traces = [
        {
            "mode": "markers",
            "name": "others" if name is None else labels[name],
            "x": [row[time_key] / unit_ns for row in members],
            "y": [row["flops_per_s"] / 1e9 for row in members],
            "text": [_describe(row, time_key) for row in members],
            "hovertemplate": "%{text}<extra></extra>",
            "marker": {"size": 9, "opacity": 0.8},
        }
        for name, members in groups.items()
    ]
    settings = {
        "showlegend": True,
        "xaxis": log_axis(f"total time ({unit})", [row[time_key] for row in shown]),
        "yaxis": log_axis("achieved GFLOP/s", [row["flops_per_s"] for row in shown]),
    }
    note = "A point is one operator at one input shape." if noun == "Operator" else ""
    if len(shown) < len(rows):
        note += f" The {len(rows) - len(shown):,} shortest are left out."
    return [Chart(f"{noun} efficiency", traces, settings, note, height_px=400, half_width=True)]


def _describe(row: Row, time_key: str) -> str:
    rate = format_cell(row["flops_per_s"], Unit.FLOPS_PER_S)
    cost = f"{rate}, {format_cell(row[time_key], Unit.NS)} in {row['calls']:,} calls"
    lines = short_labels([row["name"], row.get("shapes") or ""], _TOOLTIP_CHARACTERS)
    return "\n".join(filter(None, (*lines, cost)))


def _resident_memory(run: Run) -> list[Block]:
    path = run.folder / layout.MEMORY
    if not run.performance or not path.is_file():
        return []
    try:
        time_ns, resident = read_columns(path, "time_ns", "resident_bytes")
    except InputError as error:
        return [Paragraph(f"No memory to draw: {error}.", "warn")]
    if len(time_ns) < 3:
        return []
    windows = np.array_split(np.arange(len(time_ns)), min(len(time_ns), _MAX_POINTS))
    highest = [window[np.argmax(resident[window])] for window in windows]
    line = {
        "mode": "lines",
        "fill": "tozeroy",
        "x": (time_ns[highest] - time_ns[0]) / 1e9,
        "y": resident[highest] / 1e6,
        "hovertemplate": "%{y:,.0f} MB at %{x:.1f} s<extra></extra>",
    }
    peak = format_cell(run.performance.peak_memory_bytes, Unit.BYTES)
    note = f"Samples of the scored pass's process. Its true peak was {peak}."
    settings = {"xaxis": axis("time (s)"), "yaxis": axis("resident memory (MB)")}
    return [Chart("Memory over time", [line], settings, note, height_px=240)]
