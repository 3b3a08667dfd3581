"""Read a table from CSV, TSV, JSON Lines, Parquet or plain lines.

A cell of a text file stays text, so that "NA" and "007" are not turned into something else.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from spanbench.conf.registry import require
from spanbench.conf.text_files import MEGABYTE, read_text
from spanbench.errors import InputError, one_line

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
_LIMIT_MB = 500
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t,;|"}
_MAX_TITLE_ROWS = 20
_NO_COLUMN = ("", "none")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_SPACE = re.compile(r"\s*")

_Rows = list[tuple[int, list[str]]]
"""Each row's first line number, and its cells."""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[tuple[str, list[Any]]]
    """Each column's name and cells. A cell that the file leaves out is None."""
    numbers: Sequence[int]
    """Where each row is in the file, counted in `unit`s from 1."""
    unit: str = "line"

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.columns]

    def find(self, names: Sequence[str]) -> tuple[str, list[Any]] | None:
        """Return the first of these columns that exists, whatever the case of its name."""
        for wanted in names:
            found = [each for each in self.columns if _plain(each[0]) == _plain(wanted)]
            if len(found) > 1:
                raise InputError(f"{self.path} has two columns named {wanted}; rename one")
            if found:
                return found[0]
        return None

    def choose(
        self, asked: str | None, option: str, usual_names: Sequence[str]
    ) -> tuple[str, list[Any]] | None:
        """Return the optional column that the user named with `option`, or else a usual one."""
        found = self.find(usual_names if asked is None else (asked,)) if asked != "" else None
        if found is None and asked is not None and asked.lower() not in _NO_COLUMN:
            raise self.no_column(asked, option)
        return found

    def no_column(self, name: str, option: str) -> InputError:
        others = ", ".join(map(repr, self.names))
        return InputError(
            f"{self.path} has no column named {name}, only {others:.200}; "
            f"name one with --option {option}=NAME, or, if the file has no header, give the "
            "columns' numbers, as in --option text_column=1 --option label_column=2"
        )

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.numbers[row]}"


def read_table(path: Path, main_column: Sequence[str], bare_column: str | None = None) -> Table:
    """Read a file whose header is the first row that has one of the names in `main_column`.

    If that name is a number, the file has no header, and its columns are named 1, 2 and so on.
    A text file with no header and no table's suffix has a cell of that column on each line.
    With `bare_column`, a JSON string or list that is not in an object is a cell of that column.
    """
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return _read_parquet(path)
    text = read_text(path, limit_mb=_LIMIT_MB)
    json_start = r'\s*(\[\s*)*\{\s*"' if bare_column else r'\s*\{\s*"'
    if suffix in JSON_SUFFIXES or re.match(json_start, text):
        return _read_json(path, text, bare_column)
    csv.field_size_limit(_LIMIT_MB * MEGABYTE)
    delimiters = _DELIMITERS.get(suffix, _DELIMITERS[".tsv"])
    if main_column[0].isdecimal():
        return _read_without_header(path, text, delimiters)
    lines = text.split("\n")
    # In plain lines, a later line that happens to be a column's name is just another sample.
    for skipped, line in enumerate(lines[: _MAX_TITLE_ROWS if suffix in _DELIMITERS else 1]):
        for delimiter in delimiters:
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if {*map(_plain, header)} & {*map(_plain, main_column)}:
                rows = _parse(path, lines, skipped, delimiter, f"{delimiter} " in line)
                return _as_table(path, rows[0][1], [row for row in rows if row[1] != rows[0][1]])
    if suffix in _DELIMITERS:
        # The caller lists these names when it finds that its column is missing.
        first = next((line for line in lines if line.strip()), "")
        header = next(csv.reader([first], delimiter=max(delimiters, key=first.count)))
        return Table(path, [(name, []) for name in header], [])
    numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
    return Table(path, [(main_column[0], [lines[number - 1] for number in numbers])], numbers)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _read_without_header(path: Path, text: str, delimiters: str) -> Table:
    """Read the file with the first delimiter that splits all its rows alike."""
    lines, rows = text.split("\n"), None
    for delimiter in delimiters:
        with suppress(InputError):
            found = _parse(path, lines, 0, delimiter)
            if _is_rectangular([cells for _, cells in found]):
                rows = found
                break
    rows = rows or _parse(path, lines, 0, delimiters[0])
    return _as_table(path, [str(n + 1) for n in range(len(rows[0][1]) if rows else 0)], rows)


def _is_rectangular(rows: list[list[str]]) -> bool:
    return len({len(cells) for cells in rows}) == 1 and len(rows[0]) > 1


def _parse(
    path: Path, lines: list[str], skipped: int, delimiter: str, has_spaces: bool = False
) -> _Rows:
    """Return the rows that are not blank, from line `skipped` on."""
    is_literal = delimiter == "\t" and _has_literal_quotes(lines[skipped:])
    reader = csv.reader(
        io.StringIO("\n".join(islice(lines, skipped, None))),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
        skipinitialspace=has_spaces,
        strict=True,
    )
    rows, number = [], skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append((number, cells))
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: a quote is misplaced or not closed ({error}); put the "
            'whole cell in quotes, and write each quote inside it as ""'
        ) from None
    return rows


def _has_literal_quotes(lines: list[str]) -> bool:
    """Return whether a TSV file's quotes are part of its text, as they are in GLUE's files.

    Read as quoting, one such quote would silently join all the lines up to the next one.
    """
    rows = [line.split("\t") for line in lines if line.strip()]
    return _is_rectangular(rows) and any(
        cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for row in rows for cell in row
    )


def _as_table(path: Path, header: list[str], rows: _Rows) -> Table:
    # Spreadsheets add empty columns at the end.
    width = max((number for number, name in enumerate(header, 1) if name.strip()), default=0)
    for number, cells in rows:
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise InputError(
                f"{path}, line {number} has {len(cells)} cells, but the first row has {width}; "
                "give every row all its cells, and put quotes around a cell that holds the "
                "delimiter or a line break"
            )
    columns = [(header[n].strip(), [cells[n] for _, cells in rows]) for n in range(width)]
    return Table(path, columns, [number for number, _ in rows])


def _read_json(path: Path, text: str, bare_column: str | None) -> Table:
    records, unit = list(_json_values(path, text)), "line"
    if len(records) == 1 and isinstance(items := records[0][1], list):
        is_one_chat = bare_column and any(isinstance(i, dict) and "role" in i for i in items)
        if not is_one_chat:
            records, unit = list(enumerate(items, 1)), "item"
    if bare_column:
        records = [(n, {bare_column: r} if isinstance(r, str | list) else r) for n, r in records]
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, {unit} {number} is {record!r:.40}; write each sample as a JSON object"
            )
    names = dict.fromkeys(name for _, record in records for name in record)
    columns = [(name, [record.get(name) for _, record in records]) for name in names]
    return Table(path, columns, [number for number, _ in records], unit)


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in the text, with the number of the line on which it starts."""
    decode, line, start, end = json.JSONDecoder(strict=False).raw_decode, 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, line {line} is not valid JSON ({one_line(error, 100)}); "
                "write one JSON object on each line"
            ) from None
        yield line, value


def _read_parquet(path: Path) -> Table:
    require(["pyarrow"], extra=None, needed_by=str(path))
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read(use_threads=False)
        columns = [(name, table[n].to_pylist()) for n, name in enumerate(table.column_names)]
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"{path} is damaged or is not a Parquet file ({one_line(error, 100)}); save it again"
        ) from None
    return Table(path, columns, range(1, table.num_rows + 1), "row")
