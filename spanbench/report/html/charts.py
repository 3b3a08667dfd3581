"""Plotly figures as plain data, because importing Plotly's Python classes would slow every run."""

import base64
import gzip
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from html import escape
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup
from numpy.typing import ArrayLike

from spanbench.report.html.labels import short_labels

SERIES = tuple(f"var(--series-{number})" for number in range(1, 9))
GOOD, BAD, NEUTRAL = "var(--good)", "var(--bad)", "var(--neutral)"
TEXT, CARD = "var(--text)", "var(--card)"

_TEMPLATES = ("hovertemplate", "texttemplate")
LABEL_CHARACTERS = 34
"""This many fit in a legend or on an axis, even on a phone."""
_WIDE_LABEL_CHARACTERS, _NARROW_LABEL_CHARACTERS = 64, 44
_BAR_PX, _AXES_PX = 22, 90
_NARROW_BAR_PX, _NARROW_LABEL_PX = 12, 22
_GZIP_LEVEL = 4
"""Level 9 would take four times as long, and save only 5%."""

Trace = Mapping[str, Any]


@dataclass(frozen=True)
class Chart:
    """A Plotly figure, in which strings are shown as plain text with their line breaks.

    The exceptions are `hovertemplate` and `texttemplate`, which hold Plotly's markup. Pass a user's
    text to them only through `customdata` or `text`.

    The page's script reads two keys of `layout["meta"]`. `narrow` has the settings that replace
    the layout's in a narrow chart. `isTimeline` writes each bar's `hovertext` on its visible part.
    """

    title: str
    traces: Sequence[Trace]
    layout: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""
    height_px: int = 320
    half_width: bool = False

    def json(self) -> Markup:
        figure = _plain({"data": self.traces, "layout": self.layout})
        return htmlsafe_json_dumps(figure, json.dumps, separators=(",", ":"), allow_nan=False)


def axis(title: str, **settings: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **settings}


def log_axis(title: str, values: ArrayLike, **settings: Any) -> dict[str, Any]:
    """Return a logarithmic axis, with fewer ticks than Plotly's own if those would collide."""
    decades = np.ptp(np.log10(values))
    ticks = {} if decades < 0.7 else {"dtick": "D2" if decades < 2.5 else 1}
    return axis(title, type="log", tickformat=",.4~r", **ticks, **settings)


def reference_line(along: Literal["x", "y"], at: float, colour: str) -> dict[str, Any]:
    """Return a dashed line across the whole plot, at one value of the x or y axis.

    Explain it in the chart's note, because a label on the line would cover the data.
    """
    across = "y" if along == "x" else "x"
    return {
        "type": "line",
        f"{along}0": at,
        f"{along}1": at,
        f"{across}ref": "paper",
        f"{across}0": 0,
        f"{across}1": 1,
        "line": {"color": colour, "width": 1, "dash": "dash"},
    }


def time_unit(largest_ns: float) -> tuple[str, float]:
    """Return the best unit for times of up to `largest_ns`, and that unit's length in ns."""
    units = (("s", 1e9), ("ms", 1e6))
    return next((unit for unit in units if largest_ns >= 2 * unit[1]), ("µs", 1e3))


def bar_chart(
    title: str,
    labels: Sequence[str],
    series: Mapping[str, Sequence[float | None]],
    unit: str,
    *,
    stacked: bool = True,
    note: str = "",
) -> Chart:
    """Return horizontal bars, with the first at the top. Labels may be long, and may repeat."""
    places = list(range(len(labels)))
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "x": values,
            "y": places,
            "customdata": [[label, name, unit] for label in labels],
            "hovertemplate": "<b>%{customdata[0]}</b><br>"
            "%{customdata[1]}: %{x:,.4~r} %{customdata[2]}<extra></extra>",
        }
        for name, values in series.items()
    ]
    bars_in_row = 1 if stacked else len(series)
    layout = {
        "meta": {"narrow": _labels_above_bars(labels, bars_in_row, _extent(series, stacked))},
        "barmode": "relative" if stacked else "group",
        "showlegend": len(series) > 1,
        "xaxis": axis(unit),
        "yaxis": {
            "tickvals": places,
            "ticktext": short_labels(labels, _WIDE_LABEL_CHARACTERS),
            "ticklabelstandoff": 6,
            "range": [len(labels) - 0.5, -0.5],
            "showgrid": False,
            "zeroline": False,
        },
    }
    height_px = _AXES_PX + _BAR_PX * max(3, len(labels) * bars_in_row)
    return Chart(title, traces, layout, note, height_px)


def _extent(series: Mapping[str, Sequence[float | None]], stacked: bool) -> list[float]:
    """Return the range of an axis that holds every bar."""
    values = np.nan_to_num(np.array(list(series.values()), dtype=float))
    if stacked:
        values = np.array([np.minimum(values, 0).sum(axis=0), np.maximum(values, 0).sum(axis=0)])
    return [1.05 * values.min(initial=0), 1.05 * values.max(initial=0)]


def _labels_above_bars(
    labels: Sequence[str], bars_in_row: int, extent: list[float]
) -> dict[str, Any]:
    """Return the layout for a phone, where a label needs the chart's whole width."""
    row_px = _NARROW_LABEL_PX + _NARROW_BAR_PX * bars_in_row
    gap = _NARROW_LABEL_PX / row_px
    return {
        "height": _AXES_PX + row_px * len(labels),
        "bargap": gap,
        # Left to itself, Plotly would widen the range until the bars start after the labels.
        "xaxis": {"range": extent, "showgrid": False, "zeroline": False},
        "yaxis": {
            "tickvals": [place - 0.5 + gap / 10 for place in range(len(labels))],
            "ticktext": short_labels(labels, _NARROW_LABEL_CHARACTERS),
            "ticklabelposition": "inside",
            "ticklabelstandoff": 0,
            "ticklabeloverflow": "allow",
            "range": [len(labels) - 0.5, -0.5 - gap / 2],
        },
    }


def shortened(label: str) -> str:
    return short_labels([label], LABEL_CHARACTERS)[0]


@cache
def packed_library() -> str:
    """Return the installed plotly.js, compressed with gzip and encoded in base 64."""
    path = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    return base64.b64encode(
        gzip.compress(Path(str(path)).read_bytes(), _GZIP_LEVEL, mtime=0)
    ).decode()


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        # Plotly interprets HTML tags and entities in every label, so escape them.
        return escape(value, quote=False).replace("\n", "<br>")
    if isinstance(value, Mapping):
        return {key: item if key in _TEMPLATES else _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.9g}") if math.isfinite(value) else None
    return value
