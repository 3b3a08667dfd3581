"""One typed table, from which the terminal, JSON, CSV and HTML are all derived."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from spanbench.errors import InputError, unknown_name

Cell = str | int | float | bool | None
"""None is "not measured"."""
Row = dict[str, Any]
"""A `Cell` for each column's key."""


class Unit(StrEnum):
    TEXT = "text"
    COUNT = "count"
    NUMBER = "number"
    RATIO = "ratio"
    SHARE = "share"
    """From 0 to 1, and shown in percent."""
    NS = "ns"
    BYTES = "bytes"
    BYTES_PER_S = "bytes/s"
    FLOPS = "flop"
    FLOPS_PER_S = "flop/s"


@dataclass(frozen=True)
class Column:
    key: str
    """Its name in JSON, in CSV and for `--sort`. It ends in its unit, as `self_ns` does."""
    title: str
    unit: Unit = Unit.TEXT
    optional: bool = False
    """A terminal that is too narrow leaves these out, the last one first."""
    is_list: bool = False
    """Of words that are of no use in part, such as ids. The terminal shows those that fit."""


@dataclass(frozen=True)
class Figure:
    """A number about the whole table."""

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
    """Which pass it describes."""
    figures: Sequence[Figure] = ()
    notes: Sequence[str] = ()
    omitted: int = 0
    """Rows that `top` cut."""

    def figure(self, key: str) -> Any:
        """None if there is no such figure."""
        return next((figure.value for figure in self.figures if figure.key == key), None)

    def measured_columns(self) -> list[Column]:
        """Those worth showing to a person. JSON and CSV keep them all."""
        return [
            column
            for column in self.columns
            if not self.rows or any(row.get(column.key) is not None for row in self.rows)
        ]

    def sorted_by(self, order: str | None) -> Self:
        """By `KEY`, `KEY:asc` or `KEY:desc`. Numbers fall, text rises, and blanks come last."""
        if order is None:
            return self
        name, _, direction = order.strip().lower().partition(":")
        if direction not in ("", "asc", "desc"):
            raise InputError(f"--sort: write '{order}' as {name}, {name}:asc or {name}:desc")
        column = self._column_called(name)
        falling = direction == "desc" if direction else column.unit is not Unit.TEXT
        measured = [row for row in self.rows if row.get(column.key) is not None]
        blank = [row for row in self.rows if row.get(column.key) is None]
        measured.sort(key=lambda row: row[column.key], reverse=falling)
        return replace(self, rows=measured + blank)

    def top(self, count: int | None) -> Self:
        """The first rows. None or 0 keeps them all."""
        rows = self.rows[: count or None]
        return replace(self, rows=rows, omitted=self.omitted + len(self.rows) - len(rows))

    def _column_called(self, name: str) -> Column:
        """By its key, its key without the unit, or its title."""
        for spellings in (
            {column.key.lower(): column for column in self.columns},
            {column.key.lower().rpartition("_")[0]: column for column in self.columns[::-1]},
            {column.title.lower(): column for column in self.columns},
        ):
            if name and name in spellings:
                return spellings[name]
        keys = [column.key for column in self.columns]
        raise InputError(f"--sort: {unknown_name('column', name, keys)}")


def rows_from(**columns: Any) -> list[Row]:
    """Rows from lists or NumPy arrays of one length. NaN becomes None."""
    cells = (
        values.tolist() if hasattr(values, "tolist") else values for values in columns.values()
    )
    return [
        {key: cell if cell == cell else None for key, cell in zip(columns, row, strict=True)}
        for row in zip(*cells, strict=True)
    ]
