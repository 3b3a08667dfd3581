"""A table whose columns have units. The terminal, JSON, CSV and HTML all print the same one."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from spanbench.errors import InputError, unknown_name

Cell = str | int | float | bool | None
"""None means that the value was not measured."""
Row = dict[str, Any]
"""A row maps each column's key to a `Cell`."""


class Unit(StrEnum):
    TEXT = "text"
    COUNT = "count"
    NUMBER = "number"
    RATIO = "ratio"
    SHARE = "share"
    """A fraction from 0 to 1, which is shown as a percentage."""
    NS = "ns"
    BYTES = "bytes"
    BYTES_PER_S = "bytes/s"
    FLOPS = "flop"
    FLOPS_PER_S = "flop/s"


@dataclass(frozen=True)
class Column:
    key: str
    """The column's name in JSON, in CSV and for `--sort`. It ends in its unit, as in `self_ns`."""
    title: str
    unit: Unit = Unit.TEXT
    optional: bool = False
    """A narrow terminal leaves out optional columns, starting from the last."""
    is_list: bool = False
    """The cells are lists of words, such as ids, which the terminal shows whole or not at all."""


@dataclass(frozen=True)
class Figure:
    """A number that describes the whole table."""

    key: str
    title: str
    unit: Unit
    value: Cell


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    source: str = ""
    """A sentence that says which pass the table describes."""
    figures: Sequence[Figure] = ()
    notes: Sequence[str] = ()
    omitted: int = 0
    """The number of rows that `top` removed."""
    sortable: bool = True
    """This is false if each row has its own unit, so that a column's cells have no order."""

    def figure(self, key: str) -> Any:
        """Return a figure's value, or None if there is no such figure."""
        return next((figure.value for figure in self.figures if figure.key == key), None)

    def measured_columns(self) -> list[Column]:
        """Return the columns that have a value in any row. JSON and CSV keep the empty ones too."""
        return [
            column
            for column in self.columns
            if not self.rows or any(row.get(column.key) is not None for row in self.rows)
        ]

    def sorted_by(self, order: str | None) -> Self:
        """Sort by `KEY`, `KEY:asc` or `KEY:desc`.

        By default numbers descend and text ascends. Rows with no value always come last.
        """
        if order is None:
            return self
        name, _, direction = order.strip().lower().partition(":")
        if direction not in ("", "asc", "desc"):
            raise InputError(f"--sort: write '{order}' as {name}, {name}:asc or {name}:desc")
        column = self._column_called(name)
        descending = direction == "desc" if direction else column.unit is not Unit.TEXT
        measured = [row for row in self.rows if row.get(column.key) is not None]
        blank = [row for row in self.rows if row.get(column.key) is None]
        measured.sort(key=lambda row: sort_key(row[column.key]), reverse=descending)
        return replace(self, rows=measured + blank)

    def top(self, count: int | None) -> Self:
        """Keep the first `count` rows. None or 0 keeps them all."""
        rows = self.rows[: count or None]
        return replace(self, rows=rows, omitted=self.omitted + len(self.rows) - len(rows))

    def _column_called(self, name: str) -> Column:
        """Find a column by its key, its key without the unit, or its title."""
        for spellings in (
            {column.key.lower(): column for column in self.columns},
            {column.key.lower().rpartition("_")[0]: column for column in self.columns[::-1]},
            {column.title.lower(): column for column in self.columns},
        ):
            if name and name in spellings:
                return spellings[name]
        keys = [column.key for column in self.columns]
        raise InputError(f"--sort: {unknown_name('column', name, keys)}")


def sort_key(cell: Cell) -> tuple[float, list[str | tuple[int, str]]]:
    """Order cells by value: 0.25 before 0.5, any number before text, and `a.2` before `a.10`."""
    if isinstance(cell, int | float):
        return cell, []
    text = cell or ""
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text):
        return float(text), []
    # Text and digits alternate, so two keys have the same type at each place.
    parts = re.split("0*([0-9]+)", text.casefold())
    return math.inf, [(len(part), part) if at % 2 else part for at, part in enumerate(parts)]


def rows_from(**columns: Any) -> list[Row]:
    """Make rows from lists or NumPy arrays of equal length. NaN becomes None."""
    cells = (
        values.tolist() if hasattr(values, "tolist") else values for values in columns.values()
    )
    return [
        {key: cell if cell == cell else None for key, cell in zip(columns, row, strict=True)}
        for row in zip(*cells, strict=True)
    ]
