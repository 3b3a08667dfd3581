"""Prepare a table's cells for the page: their text, their whole names and their order."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from spanbench.analysis.table import Cell, Table, Unit, sort_key
from spanbench.report.html.labels import short_labels
from spanbench.report.units import format_cell

NAME_CHARACTERS = 64
_WHOLE_CHARACTERS = 1000
"""A C++ kernel's name can run to several kB."""
_NOT_PROSE = re.compile(r"::|\S{40}")
_LINE_BREAKS = re.compile(r"(?<=[._/<…])(?=[^\W\d])")


@dataclass(frozen=True)
class ShownCell:
    html: Markup
    is_number: bool
    rank: int | None
    """The place of the cell's value in its column, by which the page sorts. None if it is blank."""
    whole: str = ""
    """The whole text, if it is shortened."""
    share: float | None = None


def table_cells(table: Table) -> list[tuple[ShownCell, ...]]:
    """Return the rows of the columns that have any value."""
    columns = [
        _column([row.get(column.key) for row in table.rows], column.unit)
        for column in table.measured_columns()
    ]
    return list(zip(*columns, strict=True))


def _column(values: Sequence[Cell], unit: Unit) -> list[ShownCell]:
    known = {value for value in values if _has_value(value, unit)}
    ranks = {value: rank for rank, value in enumerate(sorted(known, key=sort_key))}
    texts = [format_cell(value, unit) for value in values]
    if unit is not Unit.TEXT:
        return [
            ShownCell(
                Markup.escape(text),
                is_number=True,
                rank=ranks.get(value),
                share=float(value or 0) if unit is Unit.SHARE and value in ranks else None,
            )
            for value, text in zip(values, texts, strict=True)
        ]
    # A sentence wraps instead, because it cannot be read with words missing.
    names = [t for t in texts if len(t) <= NAME_CHARACTERS or _NOT_PROSE.search(t)]
    labels = dict(zip(names, short_labels(names, NAME_CHARACTERS), strict=True))
    cells = []
    for value, text in zip(values, texts, strict=True):
        whole = text if len(text) <= _WHOLE_CHARACTERS else f"{text[:_WHOLE_CHARACTERS]}…"
        label = labels.get(text, whole)
        html = Markup("<wbr>").join(_LINE_BREAKS.split(label))
        cells.append(ShownCell(html, False, ranks.get(value), "" if label == whole else whole))
    return cells


def _has_value(cell: Cell, unit: Unit) -> bool:
    if isinstance(cell, int | float):
        return math.isfinite(cell)
    return bool(cell) and unit is Unit.TEXT
