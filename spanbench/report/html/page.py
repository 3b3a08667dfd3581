"""A page as data, and its rendering as one HTML file that needs no network."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup

from spanbench.analysis.table import Table
from spanbench.errors import InputError
from spanbench.report.html.charts import Chart, packed_library
from spanbench.report.html.table_cells import table_cells
from spanbench.report.units import counted, format_cell
from spanbench.report.wording import Notice, Tone, without_view_flags
from spanbench.store.atomic import replacing

MAX_TABLE_ROWS = 300

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Tone = ""


@dataclass(frozen=True)
class Stat:
    label: str
    value: str
    detail: str = ""
    tone: Tone = ""


@dataclass(frozen=True)
class Stats:
    """A row of headline numbers."""

    stats: Sequence[Stat]


@dataclass(frozen=True)
class Facts:
    title: str
    pairs: Sequence[tuple[str, str]]
    half_width: bool = False


@dataclass(frozen=True)
class Tabs:
    """A set of tabs, of which the first is open. A tab with no blocks is left out."""

    panels: Mapping[str, Sequence["Block"]]


Block = Paragraph | Notice | Stats | Facts | Table | Chart | Tabs


@dataclass(frozen=True)
class Section:
    """A titled part of a page. It is left out if none of its blocks has anything to show."""

    title: str
    blocks: Sequence[Block]
    note: str = ""


@dataclass(frozen=True)
class Page:
    """A whole page. Every string in it is shown as text, so callers need not escape any."""

    title: str
    sections: Sequence[Section]
    subtitle: str = ""
    badge: str = ""
    tone: Tone = ""


def write_page(page: Page, path: Path) -> None:
    text = render_page(page)
    try:
        with replacing(path) as partial:
            # A file name that is not valid UTF-8 can be part of the text.
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def is_our_page(path: Path) -> bool:
    """Whether the file may be overwritten, because it is an earlier report or is empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1000)
    return not start or b'<meta name="generator" content="spanbench ' in start


def render_page(page: Page) -> str:
    sections = [replace(each, blocks=_with_content(each.blocks)) for each in page.sections]
    sections = [section for section in sections if section.blocks]
    has_charts = any(
        isinstance(block, Chart) for section in sections for block in _nested(section.blocks)
    )
    return _template().render(
        page=page,
        sections=sections,
        version=version("spanbench"),
        style=Markup((_HERE / "page.css").read_text(encoding="utf-8")),
        script=Markup((_HERE / "page.js").read_text(encoding="utf-8")),
        plotly=Markup(packed_library()) if has_charts else None,
    )


def _nested(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        yield block
        if isinstance(block, Tabs):
            for panel in block.panels.values():
                yield from _nested(panel)


def _with_content(blocks: Sequence[Block]) -> list[Block]:
    """Leave out the blocks that would be empty cards, and the tabs that would have no others."""
    kept: list[Block] = []
    for block in blocks:
        match block:
            case Tabs(panels):
                pruned = {label: _with_content(panel) for label, panel in panels.items()}
                if filled := {label: panel for label, panel in pruned.items() if panel}:
                    kept.append(Tabs(filled))
            case Facts(pairs=[]) | Stats(stats=[]) | Chart(traces=[]) | Paragraph(text=""):
                pass
            case Table(rows=[]) if all(figure.value is None for figure in block.figures):
                pass
            case _:
                kept.append(block)
    return kept


def _whole_flags(text: str) -> Markup:
    """Keep each flag on one line, because a browser would break it at any hyphen."""
    pieces = re.split(r"(?<!\S)(--[a-z-]{1,24})", text)
    flag = Markup('<span class="flag">{}</span>')
    return Markup().join(flag.format(each) if at % 2 else each for at, each in enumerate(pieces))


@cache
def _template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(_HERE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"without_view_flags": without_view_flags, "whole_flags": _whole_flags}
    environment.globals |= {
        "kind_of": lambda block: "Table" if isinstance(block, Table) else type(block).__name__,
        "counted": counted,
        "format_cell": format_cell,
        "max_rows": MAX_TABLE_ROWS,
        "table_cells": table_cells,
    }
    return environment.get_template("page.html")
