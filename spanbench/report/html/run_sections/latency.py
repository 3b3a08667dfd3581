"""The Latency and Tokens sections: the scored pass's times, as distributions and over time."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spanbench.analysis.statistics.scored_pass import batch_columns
from spanbench.analysis.tail.recorded import as_scheduled
from spanbench.analysis.trace.intervals import Floats
from spanbench.analysis.views.base import SCORED_PASS
from spanbench.conf.choices import Scenario
from spanbench.errors import InputError
from spanbench.report.html.charts import (
    BAD,
    CARD,
    NEUTRAL,
    SERIES,
    Chart,
    axis,
    log_axis,
    reference_line,
    time_unit,
)
from spanbench.report.html.page import Block, Paragraph, Section
from spanbench.report.units import counted, duration_ns
from spanbench.store import layout
from spanbench.store.latencies import query_times
from spanbench.store.result import Performance, has_latencies, setting
from spanbench.store.run_folder import Run
from spanbench.store.tables import read_columns

MAX_POINTS = 1500
_WINDOWS = 400
_BINS = 60
_LOG_SPREAD = 8
"""If the slowest time is over this many times the median, the axis is logarithmic."""
_VISIBLE_RATIO = 1.02
_PER_TOKEN_NOTE = "A query's figure is the mean over its tokens after the first."


@dataclass(frozen=True)
class _Timings:
    at_s: Floats
    time_ns: Floats
    quantity: str
    nouns: tuple[str, str]
    note: str
    failed_at_s: Floats

    @property
    def is_spread(self) -> bool:
        return bool(self.time_ns.max() > _LOG_SPREAD * np.median(self.time_ns))

    @property
    def unit(self) -> tuple[str, float]:
        return time_unit(float(np.quantile(self.time_ns, 0.99)))


def latency_section(run: Run) -> Section:
    if not (performance := run.performance):
        return Section("Latency", [])
    blocks: list[Block] = []
    if has_latencies(run):
        note = "These come from LoadGen's log."
        if _is_timed_by_harness(run, performance):
            note = "These are the times of the requests that succeeded."
        bound_ms = setting(run, "max_latency_ms")
        blocks.append(_percentiles("latency", performance.latency_ns, bound_ms, note))
    try:
        timings = _timings(run, performance)
        blocks = [_histogram(timings), *blocks, _over_time(run, timings)]
    except InputError as error:
        blocks.append(Paragraph(f"No timings to draw: {error}.", "warn"))
    return Section("Latency", blocks, SCORED_PASS)


def tokens_section(run: Run) -> Section:
    if not (tokens := run.performance and run.performance.tokens):
        return Section("Tokens", [])
    charts = [
        _percentiles(quantity, times_ns, setting(run, bound), note)
        for quantity, times_ns, bound, note in (
            ("time to first token", tokens.first_token_ns, "max_ttft_ms", ""),
            ("time per token", tokens.per_output_token_ns, "max_tpot_ms", _PER_TOKEN_NOTE),
        )
        if times_ns
    ]
    return Section("Tokens", charts, SCORED_PASS)


def _is_timed_by_harness(run: Run, performance: Performance) -> bool:
    return bool(performance.errors) or setting(run, "scenario") == "Concurrent"


def _timings(run: Run, performance: Performance) -> _Timings:
    issued, start, end, size = batch_columns(run, "issued_ns", "start_ns", "end_ns", "size")
    scenario, origin = Scenario(setting(run, "scenario")), issued.min()
    quantity, nouns = "latency", ("query", "queries")
    if scenario is Scenario.OFFLINE:
        issued, quantity, nouns = start, "batch time", ("batch", "batches")
        note = "Offline is one query, so these are its batches."
    elif scenario.is_queued and size.max() > 1 and not (run.folder / layout.ARRIVALS).is_file():
        nouns = ("batch", "batches")
        note = "Only each batch's slowest query is shown. The percentiles count every query."
    else:
        queries = query_times(run.folder, scenario.is_queued)
        issued, end = queries["issued_ns"], queries["end_ns"]
        if scenario is Scenario.SERVER and not performance.errors:
            issued = as_scheduled(run, issued, end, np.zeros(0, np.int64))
            origin = issued.min()
        note = _difference_from_loadgen(run, performance, float(np.mean(end - issued)))
    order = np.argsort(issued, kind="stable")
    time_ns = np.maximum(end - issued, 1).astype(np.float64)
    at_s = (issued[order] - origin) / 1e9
    return _Timings(at_s, time_ns[order], quantity, nouns, note, _failed_at_s(run, origin))


def _difference_from_loadgen(run: Run, performance: Performance, mean_ns: float) -> str:
    """Say why the distribution lies below the percentiles, if it does so visibly."""
    logged_ns = performance.latency_ns["mean"]
    if _is_timed_by_harness(run, performance) or logged_ns < _VISIBLE_RATIO * mean_ns:
        return ""
    return (
        "These times start when LoadGen hands a query over. The percentiles start when it was "
        f"due, which adds {duration_ns(logged_ns - mean_ns)} on average."
    )


def _failed_at_s(run: Run, origin_ns: int) -> Floats:
    """Return when each failed request was issued."""
    if not (run.performance and run.performance.errors):
        return np.empty(0)
    issued_ns, errors = read_columns(run.folder / layout.REQUESTS, "issued_ns", "error")
    at_s: Floats = (issued_ns[errors.astype(bool)] - origin_ns) / 1e9
    return at_s


def _histogram(timings: _Timings) -> Chart:
    unit, unit_ns = timings.unit
    values = timings.time_ns / unit_ns
    spaced = np.geomspace if timings.is_spread else np.linspace
    bins = min(_BINS, max(10, len(values) // 3))
    counts, edges = np.histogram(values, spaced(values.min(), values.max() * 1.0001, bins + 1))
    bars = {
        "type": "bar",
        "x": edges[:-1],
        "offset": 0,
        "width": np.diff(edges),
        "y": counts,
        "customdata": edges[1:],
        "marker": {"line": {"width": 0.5, "color": CARD}},
        "hovertemplate": f"%{{x:,.4~r}} to %{{customdata:,.4~r}} {unit}: %{{y:,}}<extra></extra>",
    }
    # A logarithmic axis keeps a single slow query visible beside a bar of thousands.
    count_axis = axis(timings.nouns[1], dtick=1 if counts.max() < 6 else None)
    if counts.max() > 200:
        count_axis = log_axis(
            timings.nouns[1], [1, counts.max()], range=[-0.3, np.log10(counts.max()) + 0.1]
        )
    label = f"{timings.quantity} ({unit})"
    time_axis = log_axis(label, edges) if timings.is_spread else axis(label)
    layout = {"xaxis": time_axis, "yaxis": count_axis}
    note = f"{counted(len(values), *timings.nouns)}. {timings.note}"
    title = f"{timings.quantity.capitalize()} distribution"
    return Chart(title, [bars], layout, note, height_px=280, half_width=True)


def _percentiles(quantity: str, all_ns: dict[str, int], bound_ms: float | None, note: str) -> Chart:
    known = {key: value for key, value in all_ns.items() if key != "mean"}
    times_ns = dict(sorted(known.items(), key=lambda pair: _rank(pair[0])))
    unit, unit_ns = time_unit(times_ns["p99"])
    values = [max(value, 1) / unit_ns for value in times_ns.values()]
    line = {
        "mode": "lines+markers+text",
        "line": {"color": "var(--line)"},
        "marker": {"color": SERIES[0], "size": 8},
        "x": list(times_ns),
        "y": values,
        # The labels take two lines, because on one they would overlap on a phone.
        "text": [duration_ns(each).replace(" ", "\n") for each in times_ns.values()],
        "textposition": "top center",
        "cliponaxis": False,
        "hoverinfo": "skip",
    }
    is_spread = times_ns["max"] > _LOG_SPREAD * times_ns["p50"]
    title = f"{quantity} ({unit})"
    layout = {
        "xaxis": {"type": "category", "showgrid": False},
        "yaxis": log_axis(title, values) if is_spread else axis(title, rangemode="tozero"),
        "margin": {"t": 40},
    }
    heading = f"{quantity.capitalize()} percentiles"
    chart = Chart(heading, [line], layout, note, height_px=280, half_width=True)
    return _with_bound(chart, bound_ms, times_ns["max"], unit_ns)


def _rank(key: str) -> float:
    return float({"min": "0", "max": "100"}.get(key, key[1:]))


def _over_time(run: Run, timings: _Timings) -> Chart:
    unit, unit_ns = timings.unit
    at_s, values = timings.at_s, timings.time_ns / unit_ns
    hover = f"%{{y:,.4~r}} {unit} at %{{x:.3f}} s<extra></extra>"
    dot: dict[str, Any] = {"size": 6 if len(values) < 200 else 4}
    dots = {"mode": "markers", "marker": dot, "hovertemplate": hover}
    traces, note = [dots | {"x": at_s, "y": values}], ""
    if len(values) > MAX_POINTS:
        windows = np.array_split(np.arange(len(values)), _WINDOWS)
        slowest = [window[np.argmax(values[window])] for window in windows]
        median = {
            "name": "median",
            "mode": "lines",
            "x": [at_s[window[len(window) // 2]] for window in windows],
            "y": [np.median(values[window]) for window in windows],
            "line": {"color": SERIES[0], "width": 2},
            "hovertemplate": hover,
        }
        marker = dot | {"color": NEUTRAL}
        peaks = {"name": "slowest", "x": at_s[slowest], "y": values[slowest], "marker": marker}
        traces = [dots | peaks, median]
        window = counted(len(windows[0]), *timings.nouns)
        note = f"This shows the median and the slowest of every {window}."
    if len(failed_at_s := timings.failed_at_s):
        traces[0] = {"name": "succeeded"} | traces[0]
        traces.append(_failures(failed_at_s))
    title = f"{timings.quantity} ({unit})"
    layout = {
        "xaxis": axis("time since the first query (s)"),
        "yaxis": log_axis(title, values) if timings.is_spread else axis(title, rangemode="tozero"),
        "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
    }
    heading = f"{timings.quantity.capitalize()} over time"
    chart = Chart(heading, traces, layout, note, height_px=280, half_width=not has_latencies(run))
    return _with_bound(chart, setting(run, "max_latency_ms"), timings.time_ns.max(), unit_ns)


def _failures(at_s: Floats) -> dict[str, Any]:
    """Return crosses along the time axis, because a failed request has no latency."""
    at_s = at_s[:: math.ceil(len(at_s) / _WINDOWS)]
    return {
        "name": "failed",
        "mode": "markers",
        "x": at_s,
        "y": np.zeros(len(at_s)),
        "yaxis": "y2",
        "cliponaxis": False,
        "marker": {"symbol": "x", "color": BAD},
        "hovertemplate": "failed request at %{x:.3f} s<extra></extra>",
    }


def _with_bound(chart: Chart, bound_ms: float | None, slowest_ns: float, unit_ns: float) -> Chart:
    """Add a line at the bound, unless it is so high as to flatten the data."""
    bound_ns = 1e6 * (bound_ms or 0)
    if not 0 < bound_ns < 3 * slowest_ns:
        return chart
    return replace(
        chart,
        layout={**chart.layout, "shapes": [reference_line("y", bound_ns / unit_ns, BAD)]},
        note=f"{chart.note} The dashed line is the bound of {duration_ns(bound_ns)}.".strip(),
    )
