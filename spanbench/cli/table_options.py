"""The options of every command that prints a table. `report.tables.TableOutput` obeys them."""

from typing import Annotated

from spanbench.cli import completion
from spanbench.cli.options import option

_PANEL = "Table"

By = Annotated[
    str | None,
    option(
        _PANEL,
        "VIEW",
        "stage, block, layer, op, kernel, memory, tax, tail or gradient.",
        "--by",
        values=completion.views,
    ),
]
Group = Annotated[
    str | None,
    option(
        _PANEL,
        "KEY",
        "What makes a row: name, type, shape, layer or op.",
        "--group",
        values=completion.groups,
    ),
]
Depth = Annotated[
    int | None, option(_PANEL, "N", "Count what is nested deeper for the row above it.", "--depth")
]
Top = Annotated[
    int | None,
    option(_PANEL, "N", "Rows to show; 0 for all. Default: 20, or all in JSON and CSV.", "--top"),
]
Sort = Annotated[
    str | None, option(_PANEL, "COLUMN", "Largest first, or as `COLUMN:asc`.", "--sort")
]
Json = Annotated[bool, option(_PANEL, None, "Print JSON, and nothing else, on stdout.", "--json")]
Csv = Annotated[bool, option(_PANEL, None, "Print CSV, and nothing else, on stdout.", "--csv")]
